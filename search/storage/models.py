"""Final models, stored as `model.json`, `arrays.npz` and, if linear, `coefficients.csv`."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from search.config.messages import StudyError
from search.planning.layout import FeatureLayout
from search.storage import migrations, schema, serialization
from search.storage.directory import TargetType
from search.storage.files import get_probability_columns, get_score_columns, write_file, write_table
from trials.dataset import FloatArray, IntArray
from trials.families.featurewise import Identity
from trials.families.pca import PCAProjection
from trials.inference.output_link import OutputLink
from trials.learners.custom import CustomScorer
from trials.learners.lda import LdaScorer
from trials.learners.scorers import LinearScorer
from trials.model_selection.selection import ENSEMBLE
from trials.pipeline import NoveltyThresholds, Pipeline

CARD_FILE, ARRAYS_FILE, COEFFICIENTS_FILE = "model.json", "arrays.npz", "coefficients.csv"
INTERCEPT = "(intercept)"
_STEPS_WITHOUT_SUBJECT_DATA = {Identity, PCAProjection, LinearScorer, LdaScorer}

type OutputColumns = dict[str, Literal["string", "double"]]


class ModelCard(BaseModel, frozen=True):
    """The content of `model.json`: what a model predicts, from which columns, and how well."""

    format_version: int = schema.FORMAT_VERSION
    task: str
    features: str
    target_type: TargetType
    classes: tuple[str, ...]  # empty except in classification; the last of two is positive
    method: str  # `ensemble` or `search`
    weights: dict[str, float]  # each family's share; in a combined set, each feature set's
    family: str  # these three describe the candidate with the largest weight
    classifier: str
    settings: dict[str, int | float | str]
    metric: str
    nested: float  # the nested estimate of `method`, which is the model's stated performance
    nested_low: float
    nested_high: float
    synthetic: bool
    layout: FeatureLayout
    missing: tuple[str, ...]  # the study's codes for a missing value
    prefix: str | None = None  # the column prefix of the study's only table
    # For regression: the intercept and slope of the error against the true value, and whether
    # the model predicts the training mean for every row.
    bias_line: tuple[float, float] | None = None
    only_mean: bool = False
    # For classification: each class's fraction of the training subjects. Formats 1 and 2 have
    # none, and their probabilities are for equally common classes.
    prevalence: tuple[float, ...] | None = None

    @property
    def output_columns(self) -> OutputColumns:
        """The columns of a score table, in order, with their MLflow types."""
        outputs = TARGET_FORMATS[self.target_type].get_output_columns(self)
        return outputs | {"warning": "string"}

    @property
    def default_params(self) -> dict[str, str | float]:
        """The options of a prediction, with the defaults that MLflow's signature states."""
        return {"new_sites": ""} | TARGET_FORMATS[self.target_type].get_default_params(self)

    @property
    def description(self) -> str:
        if self.method != ENSEMBLE:
            return f"{self.family}+{self.classifier}"
        shares = rank_notable_shares(self.weights)
        return "a blend of " + ", ".join(f"{name} {share:.0%}" for name, share in shares)


def rank_notable_shares(weights: Mapping[str, float]) -> list[tuple[str, float]]:
    """Return (name, share) in descending order, without shares that round to 0%."""
    notable = (item for item in weights.items() if item[1] > 0.005)
    return sorted(notable, key=lambda item: -item[1])


class TargetFormat(ABC):
    """The parts of the stored files that depend on the target type."""

    prediction_dtypes: ClassVar[dict[str, type]] = {}  # numeric `TEXT_COLUMNS` of predictions.csv

    def get_default_params(self, card: ModelCard) -> dict[str, str | float]:
        """Return the prediction options that only this type has, with their defaults."""
        return {}

    @abstractmethod
    def get_output_columns(self, card: ModelCard) -> OutputColumns:
        """Return the columns of a score table that precede `warning`."""

    @abstractmethod
    def get_linear_outputs(self, model: FinalModel) -> tuple[list[str], float]:
        """Return each score's output column, and the constant that turns a score into it."""

    @abstractmethod
    def is_valid_card(self, card: ModelCard) -> bool:
        """Return whether `card` has what this type needs for prediction."""


class ClassificationFormat(TargetFormat):
    def get_default_params(self, card: ModelCard) -> dict[str, str | float]:
        if len(card.classes) > 2:
            return {"prevalence": ""}  # MLflow has no mapping type, so this takes the flag's text
        return {"prevalence": card.prevalence[1] if card.prevalence else 0.5}

    def get_output_columns(self, card: ModelCard) -> OutputColumns:
        numeric = get_probability_columns(card.classes) + get_score_columns(card.classes)
        return {"predicted": "string", **dict.fromkeys(numeric, "double")}

    def get_linear_outputs(self, model: FinalModel) -> tuple[list[str], float]:
        return get_score_columns(model.card.classes), 0.0

    def is_valid_card(self, card: ModelCard) -> bool:
        if (fractions := card.prevalence) is None:
            return len(card.classes) > 1
        is_distribution = min(fractions) > 0 and math.isclose(sum(fractions), 1)
        return is_distribution and len(fractions) == len(card.classes) > 1


class RegressionFormat(TargetFormat):
    prediction_dtypes: ClassVar[dict[str, type]] = {"label": float, "predicted": float}

    def get_output_columns(self, card: ModelCard) -> OutputColumns:
        return dict.fromkeys(["predicted", "predicted_low", "predicted_high", "gap"], "double")

    def get_linear_outputs(self, model: FinalModel) -> tuple[list[str], float]:
        return ["predicted"], model.fitted.offset

    def is_valid_card(self, card: ModelCard) -> bool:
        line = card.bias_line
        return not card.classes and line is not None and bool(np.isfinite(line).all())


TARGET_FORMATS: dict[str, TargetFormat] = {
    "classification": ClassificationFormat(),
    "regression": RegressionFormat(),
}


@dataclass(frozen=True)
class FittedPart:
    """The arrays of one feature set's model."""

    pipeline: Pipeline
    novelty_thresholds: NoveltyThresholds
    factor: float


@dataclass(frozen=True)
class FittedModel:
    """The content of `arrays.npz`. The score is the sum of each part's score times its factor."""

    parts: tuple[FittedPart, ...]  # one, unless the feature set is combined
    offset: float  # added to the score to give the margin
    calibration: float  # of that margin
    link: OutputLink | None = None  # set if the score is a custom classifier's own output


class ModelPart(NamedTuple):
    """A `FittedPart` with the name and the layout of its feature set."""

    features: str
    layout: FeatureLayout
    pipeline: Pipeline
    novelty_thresholds: NoveltyThresholds
    factor: float


@dataclass(frozen=True, eq=False)
class LinearCoefficients:
    """A linear model whose scores are `terms @ slopes + intercepts`.

    A term is a numeric feature or one level of a categorical one. It is in its column's own
    units, after imputation, outlier clipping and nuisance correction.
    """

    names: pd.DataFrame  # the `features`, `feature` and `level` of each term
    slopes: FloatArray  # (n_terms, n_scores)
    intercepts: FloatArray  # (n_scores,)
    means: FloatArray  # (n_terms,) in training; this and `stds` are 0 for a constant term
    stds: FloatArray
    term_indices: IntArray  # the term of each preprocessed column, with the parts concatenated
    n_columns_by_part: tuple[int, ...]

    @classmethod
    def from_parts(cls, parts: Sequence[ModelPart]) -> Self | None:
        """Return the coefficients, or None unless every part is linear."""
        names: list[tuple[str, str, str]] = []
        columns_by_part, scores_at_means = [], []
        for part in parts:
            if (scorer := part.pipeline.linear_scorer) is None:
                return None
            terms, indices = _list_terms(part)
            preprocessor = part.pipeline.preprocessor
            per_std = part.factor * scorer.coefficients[: len(indices)]
            columns_by_part.append(
                (len(names) + indices, per_std, preprocessor.means, preprocessor.stds)
            )
            scores_at_means.append(part.factor * scorer.intercepts)
            names += [(part.features, *term) for term in terms]
        indices, per_std, *moments = map(np.concatenate, zip(*columns_by_part, strict=True))
        means, stds = np.zeros((2, len(names)))
        means[indices], stds[indices] = moments
        slopes = np.zeros((len(names), per_std.shape[1]))
        slopes[indices] = per_std / stds[indices, None]
        intercepts = sum(scores_at_means) - means @ slopes
        table = pd.DataFrame(names, columns=["features", "feature", "level"])
        n_columns = tuple(len(columns[0]) for columns in columns_by_part)
        return cls(table, slopes, intercepts, means, stds, indices, n_columns)

    @property
    def term_names(self) -> pd.Series:
        """`FEATURE` or `FEATURE=LEVEL` for each term."""
        levels = self.names["level"]
        return self.names["feature"] + ("=" + levels).where(levels != "", "")

    def compute_terms(self, preprocessed: Sequence[FloatArray]) -> FloatArray:
        """Return the terms, shape (n_rows, n_terms), from each part's standardised rows."""
        by_part = zip(preprocessed, self.n_columns_by_part, strict=True)
        columns = np.hstack([rows[:, :n_columns] for rows, n_columns in by_part])
        terms = np.zeros((len(columns), len(self.names)))
        terms[:, self.term_indices] = columns
        return terms * self.stds + self.means

    def build_table(self, outputs: Sequence[str], offset: float) -> pd.DataFrame:
        """Return `coefficients.csv`: for each output, its intercept plus `offset`, then terms."""
        tables = []
        for output, slopes, intercept in zip(outputs, self.slopes.T, self.intercepts, strict=True):
            first_row = pd.DataFrame({"feature": [INTERCEPT], "coefficient": [intercept + offset]})
            terms = self.names.assign(
                coefficient=slopes,
                coefficient_per_sd=slopes * self.stds,
                mean=self.means,
                sd=self.stds,
            )
            tables.append(pd.concat([first_row, terms]).assign(output=output)[["output", *terms]])
        return pd.concat(tables, ignore_index=True)


def _list_terms(part: ModelPart) -> tuple[list[tuple[str, str]], IntArray]:
    """Return the (feature, level) of every term, and each preprocessed column's index in that."""
    features, levels = part.layout.features, part.layout.levels
    preprocessor = part.pipeline.preprocessor
    encoder = preprocessor.encoder
    encoded = [(features[column], "") for column in encoder.numeric_columns] + [
        (features[column], levels[features[column]][int(code)])
        for column, code in zip(encoder.category_columns, encoder.categories, strict=True)
    ]
    terms = [(name, level) for name in features for level in levels.get(name, ("",))]
    term_index = {term: index for index, term in enumerate(terms)}
    indices = [term_index[encoded[column]] for column in preprocessor.kept_columns]
    return terms, np.array(indices, dtype=np.int64)


@dataclass(frozen=True)
class FinalModel:
    """A study's model for one task and feature set. Reading one runs no untrusted code."""

    card: ModelCard
    fitted: FittedModel
    requirements: tuple[str, ...] = ()  # the custom estimators' pins; set only by `read`

    @cached_property
    def parts(self) -> tuple[ModelPart, ...]:
        layouts = self.card.layout.parts or {self.card.features: self.card.layout}
        return tuple(
            ModelPart(name, layout, part.pipeline, part.novelty_thresholds, part.factor)
            for (name, layout), part in zip(layouts.items(), self.fitted.parts, strict=True)
        )

    @cached_property
    def coefficients(self) -> LinearCoefficients | None:
        return LinearCoefficients.from_parts(self.parts)

    @property
    def contains_subject_data(self) -> bool:
        """Whether the arrays may hold training subjects' features, as any unlisted step may."""
        return any(
            type(step) not in _STEPS_WITHOUT_SUBJECT_DATA
            for part in self.parts
            for branch in part.pipeline.branches
            for step in (branch.embedding.projection, *(head.scorer for head in branch.heads))
        )

    @property
    def has_shifted_estimator(self) -> bool:
        """Whether a custom learner's outputs are centred on synthetic rows, as in format 2."""
        return self.card.format_version < 3 and any(
            isinstance(head.scorer, CustomScorer)
            for part in self.parts
            for branch in part.pipeline.branches
            for head in branch.heads
        )

    def write(self, directory: Path) -> list[str]:
        """Write the files in the current format. Return a notice if an estimator is unsaved."""
        buffer, arrays = io.BytesIO(), dict(serialization.flatten_fitted(self.fitted))
        np.savez(buffer, allow_pickle=False, **arrays)
        write_file(directory / ARRAYS_FILE, buffer.getvalue())
        card = self.card.model_copy(update={"format_version": schema.FORMAT_VERSION})
        write_file(directory / CARD_FILE, schema.dump_record(card))
        if self.coefficients is None:
            (directory / COEFFICIENTS_FILE).unlink(missing_ok=True)  # left by a replaced model
        else:
            outputs = TARGET_FORMATS[card.target_type].get_linear_outputs(self)
            write_table(directory / COEFFICIENTS_FILE, self.coefficients.build_table(*outputs))
        estimators = serialization.find_serialized_estimators(arrays).values()
        return [estimator.describe_failure() for estimator in estimators if estimator.failure][:1]

    @classmethod
    def read(cls, directory: Path, trust: Collection[str] | None = None) -> Self:
        """Return the model in `directory`, of any format. Raise StudyError if it is damaged.

        If `trust` is None, custom estimators stay serialized, and such a model cannot score.
        """
        try:
            document, arrays = migrations.upgrade_model(
                migrations.read_document(directory / CARD_FILE),
                serialization.read_arrays(directory / ARRAYS_FILE),
            )
            card = ModelCard.model_validate(schema.to_field_names(ModelCard, document))
            serialized = serialization.find_serialized_estimators(arrays)
            pins = {pin for item in serialized.values() for pin in item.list_pins()}
            estimators = {}
            if serialized and trust is not None:
                estimators = serialization.deserialize_estimators(serialized, trust)
            fitted = serialization.rebuild_fitted(FittedModel, arrays | serialized | estimators)
            model = cls(card, fitted, tuple(sorted(pins)))
            with np.errstate(all="ignore"):
                if len(estimators) == len(serialized) and not _is_valid_model(model):
                    raise ValueError(f"{ARRAYS_FILE} and {CARD_FILE} are inconsistent.")
        except StudyError:
            raise
        except Exception as error:  # zipfile, NumPy and numba raise various types for bad content
            raise StudyError(
                f"The model in {directory} is missing or damaged. Run its study again to repair it."
            ) from error
        return model


def _is_valid_model(model: FinalModel) -> bool:
    """Return whether the model can score a row. Mismatched shapes may raise instead."""
    card, fitted, target_format = model.card, model.fitted, TARGET_FORMATS[model.card.target_type]
    n_scores = len(target_format.get_linear_outputs(model)[0])
    return (
        target_format.is_valid_card(card)
        and bool(np.isfinite([fitted.offset, fitted.calibration]).all())
        and fitted.calibration >= 0
        and (fitted.link is None or np.isfinite(fitted.link.center).sum() == n_scores)
        and len(model.parts) > 0
        and all(_is_valid_part(part, n_scores) for part in model.parts)
    )


def _is_valid_part(part: ModelPart, n_scores: int) -> bool:
    layout, pipeline = part.layout, part.pipeline
    # A row of missing values and a row of outliers exercise every preprocessing step.
    table = pd.DataFrame(dict.fromkeys(layout.columns, (np.nan, 1e12)))
    rows = pipeline.preprocessor.transform(layout.extract_features(table))[:1]
    part.novelty_thresholds.flag_rows(rows)  # raises if its shape does not match
    if serialization.contains_nan((pipeline.branches, part.novelty_thresholds)):
        return False
    if not all(serialization.is_valid_branch(item, rows.shape[1]) for item in pipeline.branches):
        return False
    scores = pipeline.score_preprocessed(rows) * part.factor
    return scores.shape == (1, n_scores) and bool(np.isfinite(scores).all())
