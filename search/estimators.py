"""scikit-learn estimators that run a study's inner search in the calling process."""

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from threadpoolctl import threadpool_limits

from search.config.messages import StudyError
from search.config.space import SpaceConfig
from search.planning.custom_estimators import probe_custom_estimators
from search.planning.grids import (
    describe_candidate,
)
from search.planning.inner_problem import build_inner_problem, find_text_columns, identify_subjects
from search.planning.layout import FeatureLayout
from search.prediction.prevalence import Prevalence, resolve_prevalence
from search.storage.models import LinearCoefficients, ModelPart
from trials.dataset import Dataset, FeatureData, FloatArray, IntArray
from trials.inference.metrics import compute_prevalence, compute_probabilities, predict_classes
from trials.model_selection.inner_cv import evaluate_units
from trials.model_selection.refit import ModelRefitter, SelectedModel
from trials.model_selection.results import SplitResults
from trials.model_selection.selection import (
    ENSEMBLE,
    Method,
    ModelSelector,
    SelectionResult,
    list_methods,
)
from trials.pipeline import NoveltyThresholds
from trials.problem import SearchProblem, WorkUnit
from trials.targets import ClassificationTarget, RegressionTarget, Target


class _BaseSearch(BaseEstimator):
    """The search, fitting and input validation that both estimators share."""

    # Requested by default, as in GroupKFold: without groups, a subject's rows would be split.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __init__(
        self,
        space: SpaceConfig | dict[str, Any] | None = None,
        *,
        inner: str | int = "auto",
        model: str = ENSEMBLE,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.space = space
        self.inner = inner
        self.model = model
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "pipeline_")

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Score every candidate by cross-validation, then fit the selected ones to all rows.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The features. NaN is a missing value, and a DataFrame may have text columns.
        y : array-like of shape (n_samples,)
            The target.
        groups : array-like of shape (n_samples,), default=None
            Each row's subject id. The rows of one subject stay in one inner fold. If None,
            duplicate and near-duplicate rows count as one subject.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        self.__dict__.pop("pipeline_", None)  # a failed refit must not leave the old model
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        feature_data, y = self._validate_features(X, reset=True), column_or_1d(y, warn=True)
        check_consistent_length(feature_data.features.values, y, groups)
        subjects = identify_subjects(groups, feature_data.features.values)
        dataset = Dataset.from_target(feature_data, self._build_target(y, subjects), subjects)
        problem = build_inner_problem(
            dataset, self._layout, self.space, self.inner, self.model, self.random_state
        )
        probe_custom_estimators(problem, timed=False)
        with threadpool_limits(1):  # rounding errors must not depend on the thread count
            unit = WorkUnit(0, 0, 0, tuple(range(len(problem.blocks))))
            split_results = SplitResults.from_blocks(evaluate_units([problem], [unit])[0])
            selection = self._select_model(problem, split_results)
            margins, self._link = selection.inner_scores + selection.balancing_shift, selection.link
            calibration = problem.target.fit_calibration(margins)
            members, weights = tuple(selection.members.tolist()), tuple(selection.weights.tolist())
            spec = SelectedModel(
                0, 0, members, weights, selection.offset, calibration, selection.intercepts
            )
            refitter = ModelRefitter(problem, spec)
            self.pipeline_ = refitter.build_pipeline()
        thresholds = NoveltyThresholds.from_rows(refitter.fold.train_rows)
        part = ModelPart("", self._layout, self.pipeline_, thresholds, 1.0)
        self._coefficients = LinearCoefficients.from_parts([part])
        shares = {
            name: float(part.share) for name, part in selection.components.items() if part.share
        }
        self.weights_ = shares or {problem.candidates[members[0]].family: 1.0}
        self.candidates_ = _build_candidates_table(problem, split_results, selection)
        return self

    def terms(self, X: Any) -> pd.DataFrame:
        """Return the values that a linear model's `coef_` multiplies, shape (n_samples, n_terms).

        They are the imputed features in their original units, and an indicator for each level of
        a category.
        """
        linear, index = self._linear_model, X.index if isinstance(X, pd.DataFrame) else None
        rows = self.pipeline_.preprocessor.transform(self._validate_features(X, reset=False))
        return pd.DataFrame(linear.compute_terms([rows]), index, self.term_names_)

    @property
    def term_names_(self) -> np.ndarray:
        """The name of each coefficient: `FEATURE` or `FEATURE=LEVEL`."""
        return self._linear_model.term_names.to_numpy(object)

    @property
    def _linear_model(self) -> LinearCoefficients:
        check_is_fitted(self)
        if self._coefficients is None:
            raise AttributeError(
                f"Only a linear model has coefficients, and this one has weights {self.weights_}. "
                "Search only the embeddings `none` and `pca`, with linear classifiers, to get one."
            )
        return self._coefficients

    def _build_target(self, y: np.ndarray, subjects: IntArray) -> Target:
        raise NotImplementedError

    def _select_model(self, problem: SearchProblem, split_results: SplitResults) -> SelectionResult:
        method = Method(blended=self.model == ENSEMBLE)
        selector = ModelSelector(problem, problem.splits[0], split_results, problem.target)
        selection = selector.select(method, list_methods(problem)[method])
        if len(selection.members) == 0:
            raise StudyError(
                "No candidate could be fitted. Request fewer `dimensions`, or stronger penalties."
            )
        return selection

    def _validate_features(self, X: Any, reset: bool) -> FeatureData:
        """Encode `X`. Columns are matched by index, after scikit-learn checks their names."""
        if isinstance(X, pd.DataFrame) and X.size:
            validate_data(self, X, reset=reset, skip_check_array=True)
            table = X.infer_objects().reset_index(drop=True)
        else:
            array = validate_data(self, X, reset=reset, ensure_all_finite="allow-nan")
            table = pd.DataFrame(array)
        text_indices = find_text_columns(table)
        default_names = (f"x{index}" for index in range(table.shape[1]))
        table.columns = names = list(getattr(self, "feature_names_in_", default_names))
        text_columns = [names[index] for index in text_indices]
        table = table.astype(dict.fromkeys(text_columns, "string"))
        if reset:
            levels = {name: tuple(sorted(table[name].dropna().unique())) for name in text_columns}
            self._layout = FeatureLayout(tuple(names), levels)
        feature_data = self._layout.extract_features(table)
        check_array(feature_data.features.values, ensure_all_finite="allow-nan", input_name="X")
        return feature_data

    def _compute_margins(self, X: Any) -> FloatArray:
        check_is_fitted(self)
        return self.pipeline_.score(self._validate_features(X, reset=False)) + self.pipeline_.offset


class SearchClassifier(ClassifierMixin, _BaseSearch):
    """Search embeddings and classifiers, and blend them by their inner AUC.

    `predict` weights the classes equally, and `predict_proba` is for `prevalence`. With unequal
    classes, the predicted class therefore need not be the most probable one.

    Parameters
    ----------
    space : dict, default=None
        The `space` section of a study file. None searches the default space.
    inner : {"auto", "loo"} or int, default="auto"
        The folds of subjects that score the candidates. "auto" is leave-one-subject-out for up to
        500 subjects, and 10 folds for more.
    model : {"ensemble", "search"}, default="ensemble"
        Whether to keep the weighted ensemble or the single best candidate.
    random_state : int, RandomState instance or None, default=0
        The equivalent of a study's `seed`.
    prevalence : float or dict, default=None
        The population that `predict_proba` is for: the fraction of `classes_[1]` of two, or of
        each class by label. None uses `class_prior_`. Changing it needs no refit.

    Attributes
    ----------
    class_prior_ : ndarray of shape (n_classes,)
        Each class's fraction of the training subjects.
    weights_ : dict of str to float
        Each embedding family's share of the model.
    candidates_ : DataFrame
        Each candidate's hyperparameters, share and inner AUC. That AUC selected the model,
        so it is not an estimate of performance.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Of two, the second is positive.
    coef_ : ndarray of shape (1, n_terms) or (n_classes, n_terms)
        The coefficients of `terms(X)`. Only for a linear model.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts of the decision function. Only for a linear model.
    term_names_ : ndarray of shape (n_terms,)
        The name of each term. Only for a linear model.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if `X` had string column names.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from search import SearchClassifier
    >>> X, y = make_blobs(n_samples=40, n_features=5, centers=2, random_state=0)
    >>> model = SearchClassifier({"embeddings": ["none"], "classifiers": ["lda"]}).fit(X, y)
    >>> model.score(X, y)
    1.0
    >>> model.predict_proba(X[:3]).shape
    (3, 2)
    """

    def __init__(
        self,
        space: SpaceConfig | dict[str, Any] | None = None,
        *,
        inner: str | int = "auto",
        model: str = ENSEMBLE,
        random_state: int | np.random.RandomState | None = 0,
        prevalence: Prevalence | None = None,
    ) -> None:
        super().__init__(space, inner=inner, model=model, random_state=random_state)
        self.prevalence = prevalence

    @property
    def coef_(self) -> FloatArray:
        """The slopes: `terms(X) @ coef_.T + intercept_` equals `decision_function(X)`."""
        return self._linear_model.slopes.T.copy()

    @property
    def intercept_(self) -> FloatArray:
        return self._linear_model.intercepts + self.pipeline_.offset

    def decision_function(self, X: Any) -> FloatArray:
        """Return scores, shape (n_samples,) for two classes, or else (n_samples, n_classes)."""
        margins = self._compute_margins(X)
        return margins[:, 0] if margins.shape[1] == 1 else margins

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted class labels, shape (n_samples,)."""
        indices = predict_classes(self._compute_margins(X), 0.0)
        return self.classes_[indices]

    def predict_proba(self, X: Any) -> FloatArray:
        """Return probabilities, shape (n_samples, n_classes), calibrated on the inner scores.

        If a custom estimator with `predict_proba` is the only classifier, they are its own.
        """
        margins, prevalence = self._compute_margins(X), self._resolve_prevalence()
        slope = self.pipeline_.calibration
        if self._link is None:
            return compute_probabilities(margins, slope, prevalence)
        scores = margins - self.pipeline_.offset
        return self._link.compute_probabilities(scores, slope, self.class_prior_, prevalence)

    def _resolve_prevalence(self) -> FloatArray:
        if self.prevalence is None:
            return self.class_prior_
        return resolve_prevalence(self.prevalence, self.classes_.tolist())

    def _build_target(self, y: np.ndarray, subjects: IntArray) -> Target:
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise StudyError(f"y has only one class ({self.classes_[0]}); expected at least two.")
        self.class_prior_ = compute_prevalence(labels, subjects)
        self._resolve_prevalence()  # rejects an invalid `prevalence` before the search
        return ClassificationTarget(labels, len(self.classes_))


class SearchRegressor(RegressorMixin, _BaseSearch):
    """Search embeddings and regressors, and blend them by their inner R².

    Parameters
    ----------
    space : dict, default=None
        The `space` section of a study file. None searches the default space.
    inner : {"auto", "loo"} or int, default="auto"
        The folds of subjects that score the candidates. "auto" is leave-one-subject-out for up to
        500 subjects, and 10 folds for more.
    model : {"ensemble", "search"}, default="ensemble"
        Whether to keep the weighted ensemble or the single best candidate.
    random_state : int, RandomState instance or None, default=0
        The equivalent of a study's `seed`.

    Attributes
    ----------
    weights_ : dict of str to float
        Each embedding family's share of the model.
    candidates_ : DataFrame
        Each candidate's hyperparameters, share and inner R². That R² selected the model,
        so it is not an estimate of performance.
    coef_ : ndarray of shape (n_terms,)
        The coefficients of `terms(X)`. Only for a linear model.
    intercept_ : float
        The intercept of the prediction. Only for a linear model.
    term_names_ : ndarray of shape (n_terms,)
        The name of each term. Only for a linear model.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if `X` had string column names.

    Examples
    --------
    >>> from sklearn.datasets import make_regression
    >>> from search import SearchRegressor
    >>> X, y = make_regression(n_samples=40, n_features=5, noise=1.0, random_state=0)
    >>> model = SearchRegressor({"embeddings": ["none"], "classifiers": ["ridge"]}).fit(X, y)
    >>> model.score(X, y) > 0.95
    True
    >>> model.predict_range(X[:3]).shape
    (3, 2)
    """

    @property
    def coef_(self) -> FloatArray:
        """The slopes: `terms(X) @ coef_ + intercept_` equals `predict(X)`."""
        return self._linear_model.slopes[:, 0].copy()

    @property
    def intercept_(self) -> float:
        return float(self._linear_model.intercepts[0] + self.pipeline_.offset)

    def predict(self, X: Any) -> FloatArray:
        """Return the predicted target values, shape (n_samples,)."""
        return self._compute_margins(X)[:, 0]

    def predict_range(self, X: Any) -> FloatArray:
        """Return intervals that cover 90% of the inner errors, shape (n_samples, 2)."""
        return self._compute_margins(X) + np.array([-1, 1]) * self.pipeline_.calibration

    def _build_target(self, y: np.ndarray, subjects: IntArray) -> Target:
        values = check_array(y, dtype=np.float64, ensure_2d=False, copy=True, input_name="y")
        return RegressionTarget(values)


def _build_candidates_table(
    problem: SearchProblem, split_results: SplitResults, selection: SelectionResult
) -> pd.DataFrame:
    table = pd.DataFrame(
        {"family": candidate.family, "classifier": candidate.learner.name}
        | describe_candidate(candidate)
        for candidate in problem.candidates
    )
    table[f"inner_{problem.target.metric}"] = split_results.inner_metric
    table["share"] = np.bincount(selection.members, selection.shares, len(table))
    return table
