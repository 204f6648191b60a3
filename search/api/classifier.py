"""Load a final model as a scikit-learn estimator, from a study directory or for MLflow."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from search.cohort import read_frame_columns, resolve_spelling
from search.config.messages import StudyError
from search.prediction import (
    PartInput,
    SiteAlignment,
    check_new_sites_option,
    preprocess_in_chunks,
    read_final_model,
    score_chunk,
    score_table,
)
from search.prediction.prevalence import Prevalence
from search.prediction.targets import ClassificationPredictor, create_predictor
from search.storage.models import FinalModel, LinearCoefficients
from search.storage.results import read_finished_study
from search.storage.serialization import TRUST_VARIABLE
from trials.dataset import FloatArray, NewSitePolicy


class StudyModel(BaseEstimator):
    """A study's final model as a fitted scikit-learn estimator, as `load_model` returns it.

    `X` is a DataFrame, whose columns are matched by name, or an array of `feature_names_in_`.

    Parameters
    ----------
    model : FinalModel
        The stored model.
    new_sites : {"controls", "all", "as_is"}, optional
        How a harmonised model aligns a site that it was not trained on. By default it raises.
    prevalence : float or dict of str to float, optional
        The population that the probabilities are for: the fraction of the positive class of two,
        or of each class by name. By default, the training cohort's. It changes no predicted class.
    """

    def __init__(
        self,
        model: FinalModel,
        new_sites: NewSitePolicy | None = None,
        prevalence: Prevalence | None = None,
    ) -> None:
        self.model = model
        self.new_sites = new_sites
        self.prevalence = prevalence

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The input columns: the features, and any head size, confounds and site."""
        return np.array(self.model.card.layout.columns, dtype=object)

    @property
    def n_features_in_(self) -> int:
        """The number of input columns."""
        return len(self.model.card.layout.columns)

    @property
    def term_names_(self) -> np.ndarray:
        """The names of `coef_`: `FEATURE` or `FEATURE=LEVEL`, after `SET: ` in a combined model."""
        names = self._coefficients.term_names
        if self.model.card.layout.parts:
            names = self._coefficients.names["features"] + ": " + names
        return names.to_numpy(object)

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        card = self.model.card
        return f"{type(self).__name__}({card.task!r}, {card.description})"

    def fit(self, X: Any, y: Any = None) -> NoReturn:
        """Raise StudyError: a no-op would let cross-validation score the training subjects."""
        raise StudyError("This model is final. To train on other subjects, run another study.")

    def score_table(self, X: Any) -> pd.DataFrame:
        """Return the prediction, its uncertainty and any warning for each row.

        Parameters
        ----------
        X : pandas.DataFrame or array-like of shape (n_rows, n_features_in_)
            The rows to score.

        Returns
        -------
        pandas.DataFrame
            The model's output columns of `neurofold predict`, with the index of `X`.

        Examples
        --------
        >>> load_model("demo").score_table(table)[["predicted", "warning"]]  # doctest: +SKIP
        """
        frame = self._check_input(X)
        labels = create_predictor(self.model).read_labels(frame)
        table, alignment = self._read_columns(frame), self._read_alignment(frame)
        return score_table(self.model, table, alignment, labels, self.prevalence)

    def terms(self, X: Any) -> pd.DataFrame:
        """Return the values that a linear model's `coef_` multiplies.

        Parameters
        ----------
        X : pandas.DataFrame or array-like of shape (n_rows, n_features_in_)
            The rows to transform.

        Returns
        -------
        pandas.DataFrame of shape (n_rows, n_terms)
            The features in their own units, after imputation and correction, with an indicator
            column for each level of a categorical feature.

        Examples
        --------
        >>> model.terms(table) @ model.coef_.T + model.intercept_  # doctest: +SKIP
        """
        frame, coefficients = self._check_input(X), self._coefficients
        chunks = [
            coefficients.compute_terms([part_input.rows for part_input in chunk])
            for chunk in self._preprocess(frame)
        ]
        return pd.DataFrame(np.concatenate(chunks), frame.index, self.term_names_)

    @property
    def _coefficients(self) -> LinearCoefficients:
        if self.model.coefficients is None:
            raise AttributeError(
                f"Only a linear model has coefficients, and this is {self.model.card.description}. "
                "Search only the embeddings `none` and `pca`, with linear classifiers, to get one."
            )
        return self.model.coefficients

    def _compute_scores(self, X: Any) -> FloatArray:
        chunks = self._preprocess(self._check_input(X))
        return np.concatenate([score_chunk(self.model, chunk) for chunk in chunks])

    def _preprocess(self, frame: pd.DataFrame) -> Iterator[list[PartInput]]:
        # The whole frame is read before chunking, so that an error names the right row.
        table = self._read_columns(frame)
        return preprocess_in_chunks(self.model, table, self._read_alignment(frame))

    def _check_input(self, X: Any) -> pd.DataFrame:
        check_new_sites_option(self.new_sites, self.model)  # `set_params` does not validate it
        if not isinstance(X, pd.DataFrame):
            if np.ndim(X) != 2 or np.shape(X)[1] != self.n_features_in_:
                raise StudyError(
                    f"X has shape {np.shape(X)}; expected a DataFrame, or an array of the "
                    f"{self.n_features_in_} columns in `feature_names_in_`."
                )
            X = pd.DataFrame(X, columns=self.feature_names_in_)
        if len(X) == 0:
            raise StudyError("The table has no rows.")
        return X

    def _read_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        layout, missing = self.model.card.layout, self.model.card.missing
        if prefix := self.model.card.prefix:
            absent = set(layout.columns) - set(frame.columns)
            frame = frame.rename(columns={name.removeprefix(prefix): name for name in absent})
        return read_frame_columns(frame, layout.columns, layout.levels, layout.head_size, missing)

    def _read_alignment(self, frame: pd.DataFrame) -> SiteAlignment:
        layout = self.model.card.layout
        subjects, controls = np.arange(len(frame)), np.zeros(len(frame), dtype=bool)
        if layout.site is None:
            return SiteAlignment(self.new_sites, subjects, controls)
        if self.new_sites in ("controls", "all") and layout.subject in frame:
            codes = pd.factorize(frame[layout.subject])[0]
            subjects = np.where(codes < 0, len(frame) + subjects, codes)
        if self.new_sites == "controls" and (label := layout.label) and label in frame:
            control_class = str(create_predictor(self.model).control_class)
            values = layout.label_values.get(control_class, (control_class,))
            labels = read_frame_columns(frame, [label], {label: values}, None, ())[label]
            present = set(labels.dropna())
            spellings = [resolve_spelling(value, present) for value in values]
            controls = labels.isin(spellings).to_numpy()
        return SiteAlignment(self.new_sites, subjects, controls)


class StudyClassifier(ClassifierMixin, StudyModel):
    """A final model for classification. See `StudyModel` for the parameters.

    As in scikit-learn, `classes_` is sorted and a single decision value refers to `classes_[1]`.
    The `score` column of `score_table` refers to the study's positive class instead.
    `predict` weights the classes equally, so its class need not be the most probable one.

    Examples
    --------
    >>> model = load_model("demo")  # doctest: +SKIP
    >>> pd.DataFrame(model.predict_proba(table), columns=model.classes_)  # doctest: +SKIP
    """

    @property
    def classes_(self) -> np.ndarray:
        """The sorted class names."""
        return np.array(sorted(self.model.card.classes), dtype=object)

    @property
    def coef_(self) -> FloatArray:
        """A linear model's slopes of `decision_function` on `terms`, shape (n_scores, n_terms)."""
        return self._reorder_scores(self._coefficients.slopes).T.copy()

    @property
    def intercept_(self) -> FloatArray:
        """A linear model's intercepts, shape (n_scores,)."""
        return self._reorder_scores(self._coefficients.intercepts + self.model.fitted.offset)

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted class names, shape (n_rows,)."""
        return ClassificationPredictor(self.model).predict_class_names(self._compute_scores(X))

    def predict_proba(self, X: Any) -> FloatArray:
        """Return the probabilities of `classes_` at `prevalence`, shape (n_rows, n_classes)."""
        predictor = ClassificationPredictor(self.model, self.prevalence)
        return predictor.compute_probabilities(self._compute_scores(X))[:, self._class_order]

    def decision_function(self, X: Any) -> FloatArray:
        """Return the margins, shape (n_rows,) for two classes and else (n_rows, n_classes)."""
        margins = self._reorder_scores(self._compute_scores(X) + self.model.fitted.offset)
        return margins if margins.shape[1] > 1 else margins[:, 0]

    def _reorder_scores(self, values: FloatArray) -> FloatArray:
        """Convert the last axis from the study's class order to that of `classes_`."""
        if values.shape[-1] > 1:
            return values[..., self._class_order]
        return values if self._class_order[1] == 1 else -values

    @property
    def _class_order(self) -> list[int]:
        return [self.model.card.classes.index(name) for name in self.classes_]


class StudyRegressor(RegressorMixin, StudyModel):
    """A final model for regression. See `StudyModel` for the parameters.

    `score_table` adds a prediction interval and, if `X` has the true values, the gap.

    Examples
    --------
    >>> load_model("brain-age").score_table(table)[["predicted", "gap"]]  # doctest: +SKIP
    """

    @property
    def coef_(self) -> FloatArray:
        """A linear model's slopes of `predict` on `terms`, shape (n_terms,)."""
        return self._coefficients.slopes[:, 0].copy()

    @property
    def intercept_(self) -> float:
        """A linear model's intercept."""
        return float(self._coefficients.intercepts[0] + self.model.fitted.offset)

    def predict(self, X: Any) -> FloatArray:
        """Return the predicted values in the target's units, shape (n_rows,)."""
        return self._compute_scores(X)[:, 0] + self.model.fitted.offset


ESTIMATOR_TYPES: dict[str, type[StudyModel]] = {
    "classification": StudyClassifier,
    "regression": StudyRegressor,
}


def create_estimator(
    model: FinalModel, new_sites: NewSitePolicy | None, prevalence: Prevalence | None = None
) -> StudyModel:
    """Return the estimator for the model's target type."""
    check_new_sites_option(new_sites, model)
    create_predictor(model, prevalence)  # rejects an invalid `prevalence` before any scoring
    return ESTIMATOR_TYPES[model.card.target_type](model, new_sites, prevalence)


def load_model(
    folder: str | Path,
    task: str | None = None,
    features: str | None = None,
    *,
    new_sites: NewSitePolicy | None = None,
    prevalence: Prevalence | None = None,
    trust: Sequence[str] = (),
) -> StudyModel:
    """Load a final model from a study directory, without running any code from it.

    Parameters
    ----------
    folder : str or pathlib.Path
        A finished study directory.
    task : str, optional
        The task's name, such as "CN vs AD". Required if the study has several.
    features : str, optional
        The feature set's name. By default, the first.
    new_sites : {"controls", "all", "as_is"}, optional
        How a harmonised model aligns a site that it was not trained on. By default it raises.
    prevalence : float or dict of str to float, optional
        The population that the probabilities are for: the fraction of the positive class of two,
        or of each class by name. By default, the training cohort's. It changes no predicted class.
    trust : sequence of str, default ()
        The qualified names of the custom estimator types whose code may run.

    Returns
    -------
    StudyClassifier or StudyRegressor
        A fitted scikit-learn estimator. A UserWarning is issued if it has no skill.

    Examples
    --------
    >>> model = load_model("demo")  # doctest: +SKIP
    >>> model.predict(pd.read_csv("new_subjects.csv"))  # doctest: +SKIP
    """
    manifest, _ = read_finished_study(Path(folder))
    model = read_final_model(Path(folder), manifest, task, features, trust)
    _issue_load_warnings(model)
    return create_estimator(model, new_sites, prevalence)


def _issue_load_warnings(model: FinalModel) -> None:
    for message in create_predictor(model).iter_load_warnings():
        warnings.warn(message, stacklevel=3)


class _PyfuncModel:
    """The interface that `mlflow.pyfunc` expects."""

    def __init__(self, estimator: StudyModel) -> None:
        self._estimator = estimator

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        model, options = self._estimator.model, self._estimator.get_params(deep=False)
        # MLflow fills in the signature's defaults, which must not override `set_params`.
        for name, default in model.card.default_params.items():
            if (value := (params or {}).get(name, default)) != default:
                options[name] = value
        return create_estimator(**options).score_table(model_input)

    def get_raw_model(self) -> StudyModel:
        return self._estimator


def _load_pyfunc(path: str) -> _PyfuncModel:
    """Load a logged model. MLflow fixes this function's name, and stored models this module's."""
    # Trust is not read from MLflow's `model_config`, because a model can supply its own.
    trust = os.environ.get(TRUST_VARIABLE, "").replace(",", " ").split()
    model = FinalModel.read(Path(path), trust)
    _issue_load_warnings(model)
    return _PyfuncModel(create_estimator(model, None))
