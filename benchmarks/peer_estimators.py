"""Every embedding and learner in scikit-learn, with the optimisations of a careful user.

One embedding is reused for all dimension counts, and one kernel matrix for all folds and penalties.
Each penalty is warm-started from the previous one.
"""

import warnings
from contextlib import contextmanager
from functools import partial
from itertools import groupby

import numpy as np
from scipy.special import ndtri
from sklearn import config_context
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.manifold import Isomap, LocallyLinearEmbedding
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import RepeatedKFold, RepeatedStratifiedKFold
from sklearn.preprocessing import KernelCenterer, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import ExtraTreeRegressor
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import threadpool_limits

MAX_DENSE_SOLVER_ROWS = 500  # above this, ARPACK is faster
MAX_GRAM_ROWS_PER_COLUMN = 50  # above this, copying a linear kernel costs more than it saves
# For logistic regression with an L1 penalty. "auto" is Newton coordinate descent, which is faster
# on large tables; "saga" is faster on small ones. Timings use the faster of the two.
L1_SOLVERS = ("auto", "saga")


@contextmanager
def disable_validation():
    """Use one thread, skip scikit-learn's optional validation, and ignore ConvergenceWarning."""
    with (
        threadpool_limits(1),
        config_context(assume_finite=True, skip_parameter_validation=True),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        yield


def get_test_indices(split):
    """Return `split.test`, or one placeholder row if it is empty, which scikit-learn rejects."""
    return split.test if len(split.test) else split.train[:1]


def build_transformer(embedding, n_rows):
    """Return the unfitted scikit-learn equivalent of `embedding`, with its maximum dimensions."""
    family, n_dimensions = embedding.family.name, embedding.dimensions[-1]
    if family == "pca":
        return PCA(n_dimensions)
    transformer_types = {"lle": LocallyLinearEmbedding, "isomap": Isomap, "pgdm_isomap": Isomap}
    return transformer_types[family](
        n_neighbors=embedding.hyperparameters.neighbors,
        n_components=n_dimensions,
        eigen_solver="dense" if n_rows <= MAX_DENSE_SOLVER_ROWS else "arpack",
    )


def compute_coordinates(embedding, train, test):
    """Return the standardised coordinates, (n_train + n_test, n_dimensions)."""
    family = embedding.family.name
    if family in ("none", "trees"):
        return np.vstack([train, test])
    if family in ("normal_scores", "kernel"):
        coordinates = _compute_normal_scores(train, np.vstack([train, test]))
    else:
        model = build_transformer(embedding, len(train))
        coordinates = np.vstack([model.fit_transform(train), model.transform(test)])
    return StandardScaler().fit(coordinates[: len(train)]).transform(coordinates)


def _compute_normal_scores(train, rows):
    # QuantileTransformer is slower, and maps the extremes to ±5.2.
    ranks = [
        sorted_column.searchsorted(column, "left") + sorted_column.searchsorted(column, "right")
        for sorted_column, column in zip(np.sort(train.T), rows.T, strict=True)
    ]
    return ndtri((np.transpose(ranks) + 1) / (2 * len(train) + 2))


class PeerLearner:
    """Fits a learner's grid to fixed `coordinates`, whose first len(y) rows have the targets `y`.

    With `exact`, fits are tightly converged, and the SVM's intercept is the midpoint of its optimal
    interval, as in a study.
    """

    def __init__(self, learner_grid, coordinates, y, exact=False):
        self.name, self.param_sets = learner_grid.learner.name, learner_grid.hyperparameters
        self.X, self.y, self.exact = np.ascontiguousarray(coordinates), y, exact
        self.is_regression = y.dtype.kind == "f"
        n_rows, n_columns = coordinates.shape
        gammas = {getattr(params, "gamma", None) for params in self.param_sets}
        self.kernels = {
            gamma: rbf_kernel(self.X, gamma=gamma / n_columns) for gamma in gammas if gamma
        }
        if self.name == "svm" and n_rows <= MAX_GRAM_ROWS_PER_COLUMN * n_columns:
            self.kernels = {None: self.X @ self.X.T}

    @property
    def uses_l1_solver(self):
        """Whether `compute_scores` depends on its `l1_solver`."""
        is_logistic = self.name == "elastic_net" and not self.is_regression
        return is_logistic and any(params.l1_ratio for params in self.param_sets)

    def compute_scores(self, train, test, l1_solver="auto"):
        """Fit the rows `train` and return scores, (n_param_sets, n_test, n_scores)."""
        y = self.y[train]
        if self.is_regression:
            score = {
                "ridge": self._score_ridge,
                "kernel_ridge": self._score_kernel_ridge,
                "elastic_net": self._score_elastic_net,
            }[self.name]
            outputs = [score(train, y - y.mean(), test)]
        elif self.name == "lda":
            outputs = [self._score_lda(train, y, test)]
        else:
            score = {
                "elastic_net": partial(self._score_logistic, l1_solver=l1_solver),
                "svm": self._score_svm,
                "gaussian_svm": self._score_svm,
            }[self.name]
            positive_classes = [1] if y.max() == 1 else np.unique(y)
            outputs = [score(train, y == label, test) for label in positive_classes]
        return np.array(
            [np.column_stack([scores[params] for scores in outputs]) for params in self.param_sets]
        )

    def compute_forest_scores(self, seed=0):
        """Return scores, (n_param_sets, n_rows, n_scores), out-of-bag for the training rows.

        A study's bags are 80% of the rows without replacement, which scikit-learn's forests cannot
        draw, so the trees are fitted one by one.
        """
        X, n_train, rng = self.X.astype(np.float32), len(self.y), np.random.RandomState(seed)
        max_features = min(1.0, np.ceil(2 * X.shape[1] ** 0.5) / X.shape[1] + 1e-9)
        tree = ExtraTreeRegressor(max_features=max_features, random_state=rng)
        if self.is_regression:
            tree.set_params(min_samples_split=5)
            splitter_type, y, weights = RepeatedKFold, self.y, np.ones(n_train)
        else:  # on 0/1 indicators, squared error gives the same splits as Gini impurity
            splitter_type = RepeatedStratifiedKFold
            y = self.y[:, None] == np.arange(1, self.y.max() + 1)
            weights = compute_sample_weight("balanced", self.y)
        y = y.reshape(n_train, -1).astype(float)
        scores = np.zeros((len(self.param_sets), len(X), y.shape[1]))
        for params, total in zip(self.param_sets, scores, strict=True):
            splitter = splitter_type(n_repeats=params.trees // 5, random_state=rng)
            n_votes = np.zeros(len(X))
            for bag, out_of_bag in splitter.split(self.y, self.y):
                tree.fit(X[bag], y[bag], weights[bag], check_input=False)
                rows = np.r_[out_of_bag, n_train : len(X)]
                predicted = tree.predict(X[rows], check_input=False).reshape(len(rows), -1)
                total[rows] += predicted - y[bag].mean(axis=0)
                n_votes[rows] += 1
            total /= n_votes[:, None]
        return scores

    def _group_paths(self, option, sort_key):
        """Return (value of `option`, its parameter sets sorted by `sort_key`) for each value."""
        ordered = sorted(self.param_sets, key=lambda p: (getattr(p, option, 0), sort_key(p)))
        groups = groupby(ordered, lambda params: getattr(params, option, None))
        return [(value, list(path)) for value, path in groups]

    def _score_lda(self, train, y, test):
        priors, rows = np.full(y.max() + 1, 1 / (y.max() + 1)), self.X[train]
        return {
            params: LinearDiscriminantAnalysis("lsqr", params.shrinkage, priors)
            .fit(rows, y)
            .decision_function(self.X[test])
            for params in self.param_sets
        }

    def _score_logistic(self, train, y, test, l1_solver):
        scores, rows, weights = {}, self.X[train], compute_sample_weight("balanced", y)
        for l1_ratio, path in self._group_paths("l1_ratio", lambda params: params.C):
            solver = l1_solver if l1_ratio else "newton-cholesky" if self.exact else "lbfgs"
            model = LogisticRegression(
                l1_ratio=l1_ratio, solver=solver, warm_start=True, random_state=0
            )
            if self.exact:
                model.set_params(tol=1e-8, max_iter=5000)
            for params in path:
                model.alpha = 1 / params.C
                model.fit(rows, y, weights)
                scores[params] = self.X[test] @ model.coef_[0] + model.intercept_
                scores[params] *= model.coef_.any()  # as in a study, an all-zero model scores 0
        return scores

    def _score_svm(self, train, y, test):
        scores, weights = {}, compute_sample_weight("balanced", y)
        for gamma, path in self._group_paths("gamma", lambda params: params.C):
            kernel, X_train, X_test = "linear", self.X[train], self.X[test]
            if gamma in self.kernels:
                kernel, (X_train, X_test) = "precomputed", self._slice_kernel(gamma, train, test)
            for params in path:
                model = SVC(C=params.C, kernel=kernel, tol=1e-9 if self.exact else 1e-3)
                scores[params] = model.fit(X_train, y, weights).decision_function(X_test)
                if self.exact:
                    train_scores = model.decision_function(X_train)
                    scores[params] += _compute_midpoint_shift(train_scores, y, weights)
        return scores

    def _score_ridge(self, train, y, test):
        # One multi-output fit solves the whole grid, with one alpha per copy of `y`.
        model = Ridge(np.array([params.alpha for params in self.param_sets]))
        model.fit(self.X[train], np.tile(y[:, None], len(self.param_sets)))
        predicted = model.predict(self.X[test]).reshape(len(test), -1)
        return dict(zip(self.param_sets, predicted.T, strict=True))

    def _score_kernel_ridge(self, train, y, test):
        scores = {}
        for gamma, path in self._group_paths("gamma", lambda params: params.alpha):
            train_kernel, test_kernel = self._slice_kernel(gamma, train, test)
            centerer = KernelCenterer().fit(train_kernel)  # equivalent to fitting an intercept
            model = KernelRidge(np.array([params.alpha for params in path]), kernel="precomputed")
            model.fit(centerer.transform(train_kernel), np.tile(y[:, None], len(path)))
            scores |= zip(path, model.predict(centerer.transform(test_kernel)).T, strict=True)
        return scores

    def _score_elastic_net(self, train, y, test):
        scores, rows, y_std = {}, self.X[train], self.y.std()
        for l1_ratio, path in self._group_paths("l1_ratio", lambda params: -params.alpha):
            model = ElasticNet(l1_ratio=l1_ratio, warm_start=True)
            if self.exact:
                model.set_params(tol=1e-12, max_iter=100_000)
            for params in path:
                model.alpha = params.alpha
                model.fit(rows, y / y_std)
                scores[params] = y_std * (self.X[test] @ model.coef_ + model.intercept_)
        return scores

    def _slice_kernel(self, gamma, train, test):
        return (self.kernels[gamma].take(rows, 0).take(train, 1) for rows in (train, test))


def _compute_midpoint_shift(scores, y, weights):
    """Return the shift to the midpoint of the intercepts that minimise the hinge loss.

    libsvm may return any point of that interval.
    """
    breakpoints = np.where(y, 1, -1) - scores
    order = breakpoints.argsort()
    slopes = weights[order].cumsum() - weights[y].sum()
    return breakpoints[order[slopes.searchsorted([-1e-9, 1e-9])]].mean()
