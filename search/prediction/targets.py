"""The parts of prediction and external validation that depend on the target type."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np
import pandas as pd

from search.cohort import Cohort, read_frame_columns, resolve_spelling
from search.config.messages import StudyError
from search.prediction.prevalence import Prevalence, resolve_prevalence
from search.storage.files import get_score_columns
from search.storage.migrations import SHIFTED_ESTIMATOR_NOTICE
from search.storage.models import FinalModel
from search.storage.results import compute_roc_rows
from trials.dataset import BoolArray, FloatArray, IntArray
from trials.inference.intervals import MIN_REGRESSION_SUBJECTS, MIN_SUBJECTS_PER_CLASS
from trials.inference.metrics import (
    compute_confusion_matrix,
    compute_probabilities,
    predict_classes,
)
from trials.preprocessing import CONTROL_LABEL
from trials.targets import ClassificationTarget, RegressionTarget
from trials.targets.regression import PREDICTION_INTERVAL_COVERAGE


class TargetPredictor(ABC):
    """Turns one model's scores into outputs, and validates those against true labels.

    `labels` are encoded as `encode_labels` returns them. `scored` is a table of `predict`.
    """

    output_header: ClassVar[str]  # how a CSV file of predictions starts
    output_pattern: ClassVar[str]  # a regular expression for this type's output columns
    label_outputs: ClassVar[tuple[str, ...]] = ()  # the output columns that need true labels
    no_skill_warning: str
    no_skill_row_warning: ClassVar[str]
    min_subjects: ClassVar[int]  # for a validation, in each group of `count_subjects`
    validation_requirement: ClassVar[str]

    def __init__(self, model: FinalModel, prevalence: Prevalence | None = None) -> None:
        self.card, self.fitted = model.card, model.fitted
        self._is_shifted = model.has_shifted_estimator
        if prevalence is not None:
            raise StudyError(
                f"`prevalence` (--prevalence) applies to classes, but {self.card.task} is a "
                f"{self.card.target_type} target. Omit it."
            )

    @property
    @abstractmethod
    def has_skill(self) -> bool:
        """Whether the outputs depend on the row."""

    @property
    def control_class(self) -> str | None:
        """The class by which `new_sites="controls"` aligns a site, if there is one."""
        return None

    def iter_skill_notices(self) -> Iterator[str]:
        """Yield what a user must know about a model that predicts poorly."""
        yield from self.iter_load_warnings()

    def iter_load_warnings(self) -> Iterator[str]:
        """Yield the notices that are also warnings whenever the model is loaded."""
        if not self.has_skill:
            yield self.no_skill_warning
        if self._is_shifted:
            yield SHIFTED_ESTIMATOR_NOTICE

    def find_controls(self, labels: np.ndarray) -> BoolArray:
        """Return a mask of the rows of `control_class`."""
        return np.zeros(len(labels), dtype=bool)

    def read_labels(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the labels that `compute_outputs` needs from a raw table; NaN where missing."""
        return np.full(len(frame), np.nan)

    def compute_roc_rows(self, scored: pd.DataFrame) -> list[tuple[str, float, float]]:
        """Return the points of the ROC curves, if this type has any."""
        return []

    def build_artifacts(self, scored: pd.DataFrame, synthetic: bool) -> tuple[pd.DataFrame, bytes]:
        """Return the confusion table and the ROC image for MLflow, if this type has them."""
        return pd.DataFrame(), b""

    @abstractmethod
    def describe_outputs(self) -> str:
        """Return an explanation of how to interpret the outputs."""

    @abstractmethod
    def describe_site_policies(self) -> str:
        """Return an explanation of the `new_sites` values that estimate a shift."""

    @abstractmethod
    def compute_outputs(self, scores: FloatArray, labels: np.ndarray) -> list[np.ndarray]:
        """Return the values of each of `ModelCard.output_columns` except `warning`."""

    @abstractmethod
    def encode_labels(self, cohort: Cohort) -> tuple[np.ndarray, BoolArray]:
        """Return the labels of new subjects, and a mask of those that can be validated."""

    @abstractmethod
    def add_labels(self, scored: pd.DataFrame, cohort: Cohort, labels: np.ndarray) -> None:
        """Add the true labels to `scored`, in place."""

    @abstractmethod
    def count_subjects(self, labels: np.ndarray, subjects: np.ndarray) -> dict[str, int]:
        """Return the number of subjects in each group that a validation needs, by its noun."""

    @abstractmethod
    def extract_labels_and_scores(self, scored: pd.DataFrame) -> tuple[np.ndarray, FloatArray]:
        """Return the encoded labels and the numeric outputs that determine a validation."""

    @abstractmethod
    def compute_metrics(self, scored: pd.DataFrame, subjects: IntArray) -> Mapping[str, float]:
        """Return this type's columns of a validation's `metrics.csv`."""


class ClassificationPredictor(TargetPredictor):
    """Labels are indices into the model's classes, or -1."""

    output_header = "id,predicted,probability_"
    output_pattern = r"predicted|probability_.*|score(_.*)?"
    no_skill_warning = (
        "The model showed no skill on held-out subjects, or gives every row the same score, so "
        "each probability is its class's prevalence and `predicted` is a guess."
    )
    no_skill_row_warning = "the model only guesses"
    min_subjects = MIN_SUBJECTS_PER_CLASS
    validation_requirement = "new subjects of each class"

    def __init__(self, model: FinalModel, prevalence: Prevalence | None = None) -> None:
        super().__init__(model)
        self._is_default_prevalence = prevalence is None
        classes = self.card.classes
        if prevalence is None:
            self._prevalence = np.array(self.card.prevalence or [1 / len(classes)] * len(classes))
        else:
            self._prevalence = resolve_prevalence(prevalence, classes)
        if self.fitted.link and self.fitted.link.is_probability:
            self.no_skill_warning = "The model showed no skill on held-out subjects."

    @property
    def has_skill(self) -> bool:
        return self.fitted.calibration != 0

    @property
    def control_class(self) -> str:
        return self.card.classes[CONTROL_LABEL]

    def find_controls(self, labels: np.ndarray) -> BoolArray:
        return labels == CONTROL_LABEL

    def describe_outputs(self) -> str:
        classes, percentages = self.card.classes, [f"{100 * p:.3g}%" for p in self._prevalence]
        listed = ", ".join(map(": ".join, zip(classes, percentages, strict=True)))
        if not self._is_default_prevalence:
            population = f"the requested prevalence ({listed})"
        elif self.card.prevalence is None:
            population = "equally common classes, as this model stores no prevalence"
        else:
            population = f"the training cohort's prevalence ({listed})"
        rule = "the class with the highest ratio of probability to prevalence"
        if len(classes) == 2:
            rule = f"{classes[1]} where its probability is above {percentages[1]}"
        advice = "; --prevalence sets another" if self._is_default_prevalence else ""
        if link := self.fitted.link:
            source = ""
            if link.is_probability:
                relation = "taken to be" if self._is_default_prevalence else "adjusted"
                source = f"the custom estimator's own, {relation} "
            return (
                f"Probabilities are {source}for {population}{advice}. `predicted` follows the "
                "custom estimator's own output, with only the class weights that it sets."
            )
        return (
            f"Probabilities are for {population}{advice}. `predicted` keeps the balanced "
            f"operating point, which weights the classes equally: it is {rule}."
        )

    def describe_site_policies(self) -> str:
        return (
            f"`controls` uses the site's rows of class {self.control_class}; `all` uses all of its "
            "rows, and assumes the class proportions of training"
        )

    def predict_class_names(self, scores: FloatArray) -> np.ndarray:
        """Return each row's predicted class, shape (n_rows,)."""
        return np.array(self.card.classes, object)[predict_classes(scores, self.fitted.offset)]

    def compute_probabilities(self, scores: FloatArray) -> FloatArray:
        """Return the probabilities at this predictor's prevalence, shape (n_rows, n_classes)."""
        slope = self.fitted.calibration
        if link := self.fitted.link:
            cohort = np.array(self.card.prevalence, float)
            return link.compute_probabilities(scores, slope, cohort, self._prevalence)
        return compute_probabilities(scores + self.fitted.offset, slope, self._prevalence)

    def compute_outputs(self, scores: FloatArray, labels: np.ndarray) -> list[np.ndarray]:
        return [self.predict_class_names(scores), *self.compute_probabilities(scores).T, *scores.T]

    def encode_labels(self, cohort: Cohort) -> tuple[np.ndarray, BoolArray]:
        labels = np.full(len(cohort.ids), -1)
        for index, name in enumerate(self.card.classes):
            labels[cohort.classes.get(resolve_spelling(name, cohort.classes), [])] = index
        return labels, labels >= 0

    def add_labels(self, scored: pd.DataFrame, cohort: Cohort, labels: np.ndarray) -> None:
        class_names = np.array(self.card.classes, object)[labels]
        scored["label"] = np.where(labels >= 0, class_names, cohort.labels)

    def count_subjects(self, labels: np.ndarray, subjects: np.ndarray) -> dict[str, int]:
        classes = enumerate(self.card.classes)
        return {name: len(set(subjects[labels == index])) for index, name in classes}

    def extract_labels_and_scores(self, scored: pd.DataFrame) -> tuple[np.ndarray, FloatArray]:
        scores = scored[get_score_columns(self.card.classes)].to_numpy()
        return self._encode_classes(scored["label"]), scores

    def compute_metrics(self, scored: pd.DataFrame, subjects: IntArray) -> Mapping[str, float]:
        labels, scores = self.extract_labels_and_scores(scored)
        counts = self.count_subjects(labels, subjects)
        predicted = self._encode_classes(scored["predicted"])
        target = ClassificationTarget(labels, len(self.card.classes))
        metrics = target.validate_predictions(subjects, predicted, scores)
        return {f"subjects_{name}": count for name, count in counts.items()} | metrics

    def compute_roc_rows(self, scored: pd.DataFrame) -> list[tuple[str, float, float]]:
        return compute_roc_rows(self.card.classes, *self.extract_labels_and_scores(scored))

    def build_artifacts(self, scored: pd.DataFrame, synthetic: bool) -> tuple[pd.DataFrame, bytes]:
        from search.report import render_roc_png  # slow to import, and seldom needed

        classes, (labels, scores) = self.card.classes, self.extract_labels_and_scores(scored)
        predicted = self._encode_classes(scored["predicted"])
        confusion = {
            "label": np.repeat(classes, len(classes)),
            "predicted": np.tile(classes, len(classes)),
            "rows": compute_confusion_matrix(labels, predicted, len(classes)).ravel(),
        }
        title = f"{self.card.task}, external"
        image = render_roc_png(labels, scores, classes, title, synthetic=synthetic)
        return pd.DataFrame(confusion), image

    def _encode_classes(self, names: pd.Series) -> IntArray:
        return pd.Index(self.card.classes).get_indexer(names)


class RegressionPredictor(TargetPredictor):
    """Labels are the true values, or NaN. The calibration is the interval's half-width."""

    output_header = "id,predicted,predicted_low,"
    output_pattern = r"predicted(_low|_high)?|gap"
    label_outputs = ("gap",)
    no_skill_warning = (
        "The model found no predictive feature, so it only predicts the mean of its training "
        "subjects, for every row."
    )
    no_skill_row_warning = "the model only predicts the mean"
    min_subjects = MIN_REGRESSION_SUBJECTS
    validation_requirement = f"{MIN_REGRESSION_SUBJECTS} new subjects"

    @property
    def has_skill(self) -> bool:
        return not self.card.only_mean

    def iter_skill_notices(self) -> Iterator[str]:
        yield from super().iter_skill_notices()
        if self.has_skill and self.card.nested <= 0:
            yield "On held-out subjects, the model did no better than their mean would have."

    def describe_outputs(self) -> str:
        return (
            f"The prediction interval covers {PREDICTION_INTERVAL_COVERAGE:.0%} of subjects like "
            "the study's."
        )

    def describe_site_policies(self) -> str:
        return (
            f"`all` uses all of the site's rows, and assumes the training mean of {self.card.task}"
        )

    def read_labels(self, frame: pd.DataFrame) -> np.ndarray:
        label = str(self.card.layout.label)
        matches = [name for name in frame if str(name).casefold() == label.casefold()]
        if not matches:
            return super().read_labels(frame)
        name = label if label in matches else matches[0]
        column = read_frame_columns(frame, [name], {}, None, self.card.missing)[name]
        return column.to_numpy(np.float64)

    def compute_outputs(self, scores: FloatArray, labels: np.ndarray) -> list[np.ndarray]:
        assert self.card.bias_line is not None
        (intercept, slope), half_width = self.card.bias_line, self.fitted.calibration
        predicted = scores[:, 0] + self.fitted.offset
        gaps = predicted - labels - intercept - slope * labels
        return [predicted, predicted - half_width, predicted + half_width, gaps]

    def encode_labels(self, cohort: Cohort) -> tuple[np.ndarray, BoolArray]:
        values = np.array([label or "nan" for label in cohort.labels], float)
        return values, ~np.isnan(values)

    def add_labels(self, scored: pd.DataFrame, cohort: Cohort, labels: np.ndarray) -> None:
        scored["label"] = labels

    def count_subjects(self, labels: np.ndarray, subjects: np.ndarray) -> dict[str, int]:
        n_subjects = len(set(subjects))
        return {"subject" if n_subjects == 1 else "subjects": n_subjects}

    def extract_labels_and_scores(self, scored: pd.DataFrame) -> tuple[np.ndarray, FloatArray]:
        values, predicted = scored[["label", "predicted"]].to_numpy().T
        return values, predicted

    def compute_metrics(self, scored: pd.DataFrame, subjects: IntArray) -> Mapping[str, float]:
        values, predicted = self.extract_labels_and_scores(scored)
        bounds = scored[["predicted_low", "predicted_high"]].to_numpy()
        return RegressionTarget(values).validate_predictions(subjects, predicted, bounds)


PREDICTOR_TYPES: dict[str, type[TargetPredictor]] = {
    "classification": ClassificationPredictor,
    "regression": RegressionPredictor,
}


def create_predictor(model: FinalModel, prevalence: Prevalence | None = None) -> TargetPredictor:
    """Return the predictor for the model's target type. Raise StudyError for a bad `prevalence`."""
    return PREDICTOR_TYPES[model.card.target_type](model, prevalence)
