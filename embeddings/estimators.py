"""The embeddings as scikit-learn transformers."""

import warnings
from abc import abstractmethod
from numbers import Integral, Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    OneToOneFeatureMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_consistent_length, check_random_state, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from embeddings.arrays import FloatArray, IntArray
from embeddings.isomap import IsomapProjection, fit_isomap
from embeddings.lle import DEFAULT_REG, LLEProjection, fit_lle
from embeddings.neighbors import Neighbors, ReferenceRows, find_neighbors
from embeddings.pgdm import (
    PairConstraints,
    build_all_constraints,
    build_local_constraints,
    build_random_constraints,
    compute_shrinkage_factors,
    learn_weights,
)


class _NeighborEmbedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    n_neighbors: int
    n_components: int
    projection_: LLEProjection | IsomapProjection

    @abstractmethod
    def _embed(self, reference: ReferenceRows, neighbors: Neighbors) -> FloatArray:
        """Set `projection_` and return the training coordinates."""

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Fit the embedding to `X`, of shape (n_samples, n_features), and return self."""
        check_scalar(self.n_neighbors, "n_neighbors", Integral, min_val=1)
        check_scalar(self.n_components, "n_components", Integral, min_val=1)
        rows = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        if self.n_neighbors >= len(rows):
            raise ValueError(
                f"n_neighbors = {self.n_neighbors} must be less than n_samples = {len(rows)}. "
                f"Use at most {len(rows) - 1} neighbours."
            )
        reference = ReferenceRows.from_rows(rows)
        neighbors = find_neighbors(reference.squared_euclidean, self.n_neighbors, exclude_self=True)
        coordinates = self._embed(reference, neighbors)
        if coordinates.shape[1] < self.n_components:
            warnings.warn(
                f"Only {coordinates.shape[1]} of n_components = {self.n_components} exist in "
                "these data. The other columns are zero.",
                stacklevel=2,
            )
        self._n_features_out = self.n_components
        self.embedding_ = self._pad_columns(coordinates)
        return self

    def fit_transform(self, X: ArrayLike, y: None = None) -> FloatArray:
        """Fit to `X` and return a copy of `embedding_`, shape (n_samples, n_components)."""
        return self.fit(X).embedding_.copy()

    def transform(self, X: ArrayLike) -> FloatArray:
        """Embed each row of `X` independently, and return shape (n_samples, n_components)."""
        check_is_fitted(self)
        rows = validate_data(self, X, dtype=np.float64, reset=False)
        return self._pad_columns(self.projection_.transform(rows))

    def _pad_columns(self, coordinates: FloatArray) -> FloatArray:
        padded = np.zeros((len(coordinates), self._n_features_out))
        padded[:, : coordinates.shape[1]] = coordinates
        return padded


class LLE(_NeighborEmbedding):
    """Locally linear embedding, equal to scikit-learn's standard method up to sign.

    Parameters
    ----------
    n_neighbors : int, default=5
        Number of neighbours from which each sample is reconstructed.
    n_components : int, default=2
        Number of output coordinates.
    reg : float, default=1e-3
        Ridge on each local Gram matrix, relative to its trace. Without it the matrix is
        singular when neighbours outnumber features or coincide.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components)
        Training coordinates. Each column sums to zero and has unit norm.
    projection_ : LLEProjection
        The out-of-sample map, as plain arrays.

    References
    ----------
    .. [1] Roweis, S. T. and Saul, L. K. (2000). Nonlinear dimensionality reduction by locally
       linear embedding. Science 290, 2323-2326.

    Examples
    --------
    >>> import numpy as np
    >>> from embeddings import LLE
    >>> X = np.random.default_rng(0).normal(size=(40, 6))
    >>> LLE(n_neighbors=8, n_components=2).fit(X[:30]).transform(X[30:]).shape
    (10, 2)
    """

    def __init__(
        self, *, n_neighbors: int = 5, n_components: int = 2, reg: float = DEFAULT_REG
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.reg = reg

    def _embed(self, reference: ReferenceRows, neighbors: Neighbors) -> FloatArray:
        if not 0 < check_scalar(self.reg, "reg", Real) < np.inf:
            raise ValueError(f"reg must be positive and finite, got {self.reg}.")
        projection = fit_lle(reference, neighbors, self.n_components, float(self.reg))
        self.projection_ = projection
        return projection.coordinates


class Isomap(_NeighborEmbedding):
    """Isomap embedding, equal to scikit-learn's up to sign.

    Parameters
    ----------
    n_neighbors : int, default=5
        Number of neighbours of each sample in the graph.
    n_components : int, default=2
        Number of output coordinates. Those without a positive eigenvalue are zero.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components)
        Training coordinates.
    dist_matrix_ : ndarray of shape (n_samples, n_samples)
        Shortest-path distances in the neighbour graph.
    n_bridges_ : int
        Number of edges added to a disconnected graph: the shortest between every two components.
    projection_ : IsomapProjection
        The out-of-sample map, as plain arrays.

    References
    ----------
    .. [1] Tenenbaum, J. B., de Silva, V. and Langford, J. C. (2000). A global geometric
       framework for nonlinear dimensionality reduction. Science 290, 2319-2323.

    Examples
    --------
    >>> from embeddings import Isomap
    >>> X = [[0, 0], [3, 0], [3, 4], [9, 4]]  # a path with edges of length 3, 4 and 6
    >>> Isomap(n_neighbors=1, n_components=1).fit_transform(X).round(2).ravel().tolist()
    [-5.75, -2.75, 1.25, 7.25]
    """

    def __init__(self, *, n_neighbors: int = 5, n_components: int = 2) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components

    def _embed(self, reference: ReferenceRows, neighbors: Neighbors) -> FloatArray:
        fit = fit_isomap(reference, reference.squared_euclidean, neighbors, self.n_components)
        if fit.n_bridges:
            warnings.warn(
                f"The neighbour graph is disconnected and was joined by {fit.n_bridges} "
                f"bridge(s). Raise n_neighbors above {self.n_neighbors} to avoid this.",
                stacklevel=3,
            )
        self.projection_ = fit.projection
        self.dist_matrix_ = fit.projection.geodesics
        self.n_bridges_ = fit.n_bridges
        return fit.coordinates


class PGDM(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Supervised feature scaling, after which Euclidean distance is a learned diagonal metric.

    The weights w ≥ 0 minimise Σ_similar d² − log Σ_dissimilar d, where d² = Σ w (x − y)².

    Parameters
    ----------
    constraints : {"all", "random", "local"}, default="all"
        The pairs to learn from: all, `n_pairs` of each kind at random, or each sample with its
        `n_neighbors` nearest in its own class and as many in other classes.
    n_pairs : int, default=500
        Number of similar pairs, and of dissimilar pairs, if `constraints` is "random".
    n_neighbors : int, default=10
        Number of neighbours of each kind, if `constraints` is "local".
    shrinkage : float in [0, 1], default=0.0
        Euclidean fraction of the metric. At 0, few features have a nonzero weight.
    random_state : int, RandomState or None, default=None
        Seed for drawing pairs, if `constraints` is "random".

    Attributes
    ----------
    learned_weights_ : ndarray of shape (n_features,)
        The minimiser w.
    weights_ : ndarray of shape (n_features,)
        The minimiser, scaled to keep the total variance and shrunk toward 1 by `shrinkage`.

    References
    ----------
    .. [1] Xing, E. P., Ng, A. Y., Jordan, M. I. and Russell, S. (2002). Distance metric learning,
       with application to clustering with side-information. NIPS 15.

    Examples
    --------
    >>> import numpy as np
    >>> from embeddings import PGDM
    >>> X, y = np.random.default_rng(0).normal(size=(40, 5)), np.arange(40) % 2
    >>> X[:, 3] += 4 * y  # only feature 3 separates the classes
    >>> int(PGDM().fit(X, y).weights_.argmax())
    3
    """

    def __init__(
        self,
        *,
        constraints: str = "all",
        n_pairs: int = 500,
        n_neighbors: int = 10,
        shrinkage: float = 0.0,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.constraints = constraints
        self.n_pairs = n_pairs
        self.n_neighbors = n_neighbors
        self.shrinkage = shrinkage
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Learn the weights. Samples with the same subject id in `groups` are never paired."""
        check_scalar(self.n_pairs, "n_pairs", Integral, min_val=1)
        check_scalar(self.n_neighbors, "n_neighbors", Integral, min_val=1)
        if not 0 <= check_scalar(self.shrinkage, "shrinkage", Real) <= 1:
            raise ValueError(f"shrinkage must lie between 0 and 1, got {self.shrinkage}.")
        rows, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        subjects = np.arange(len(rows)) if groups is None else column_or_1d(groups)
        check_consistent_length(rows, subjects)
        pairs = self._build_constraints(rows, labels, np.unique(subjects, return_inverse=True)[1])
        if not len(pairs.similar) or not len(pairs.dissimilar):
            raise ValueError(
                "PGDM needs pairs of different subjects both within and between classes; y has "
                f"{len(classes)} class(es), with {len(pairs.similar)} similar and "
                f"{len(pairs.dissimilar)} dissimilar pairs."
            )
        self.learned_weights_ = learn_weights(rows, pairs)
        factor, offset = compute_shrinkage_factors(
            self.learned_weights_, rows.var(axis=0), self.shrinkage
        )
        self.weights_ = factor * self.learned_weights_ + offset
        return self

    def transform(self, X: ArrayLike) -> FloatArray:
        """Return `X` with each feature multiplied by the square root of its weight."""
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False) * np.sqrt(self.weights_)

    def _build_constraints(
        self, rows: FloatArray, labels: IntArray, subjects: IntArray
    ) -> PairConstraints:
        if self.constraints == "all":
            return build_all_constraints(labels, subjects)
        if self.constraints == "random":
            seed = check_random_state(self.random_state).randint(2**31 - 1)
            return build_random_constraints(
                labels, subjects, self.n_pairs, np.random.default_rng(seed)
            )
        if self.constraints == "local":
            squared = ReferenceRows.from_rows(rows).squared_euclidean
            return build_local_constraints(labels, subjects, self.n_neighbors, squared)
        raise ValueError(
            f"constraints must be 'all', 'random' or 'local', got {self.constraints!r}."
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
