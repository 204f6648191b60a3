"""Isomap under a metric that PGDM learns from the labels."""

from collections.abc import Hashable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from embeddings.isomap import IsomapProjection
from embeddings.landmarks import count_landmarks, draw_landmarks, needs_landmarks
from embeddings.neighbors import compute_squared_euclidean
from embeddings.pgdm import (
    PairConstraints,
    build_all_constraints,
    build_anchored_constraints,
    build_local_constraints,
    build_random_constraints,
    build_sampled_constraints,
    compute_shrinkage_factors,
    learn_weights,
)
from trials.dataset import FloatArray
from trials.families.base import (
    EmbeddingData,
    EmbeddingFamily,
    EmbeddingFit,
    cap_dimension_counts,
    scale_neighbor_counts,
)
from trials.families.manifold import (
    Geometry,
    NeighborHyperparameters,
    embed_by_isomap,
    estimate_distance_runtime,
    estimate_extension_runtime,
    estimate_isomap_runtime,
    get_euclidean_geometry,
    get_landmark_geometry,
    get_max_isomap_dimensions,
)
from trials.hyperparameters import Hyperparameters, ParameterGrid

# Similar pairs, and as many dissimilar ones, that replace all pairs in a landmark cohort.
N_SAMPLED_PAIRS = 500_000


class AllPairs(Hyperparameters):
    kind: Literal["all"] = Field("all", description="Learn from every pair of subjects.")

    def get_complexity(self) -> tuple[float, ...]:
        return (0, 0)

    def build_constraints(self, data: EmbeddingData) -> PairConstraints:
        if needs_landmarks(len(data.rows)):
            return RandomPairs(pairs=N_SAMPLED_PAIRS).build_constraints(data)
        return build_all_constraints(data.labels, data.subjects)

    def count_pairs(self, n_rows: int) -> int:
        return N_SAMPLED_PAIRS if needs_landmarks(n_rows) else n_rows**2 // 4


class RandomPairs(Hyperparameters):
    kind: Literal["random"] = Field("random", description="Learn from pairs drawn at random.")
    pairs: int = Field(
        500, ge=1, description="How many pairs to draw within classes, and as many between them."
    )

    def get_complexity(self) -> tuple[float, ...]:
        return (1, -self.pairs)

    def build_constraints(self, data: EmbeddingData) -> PairConstraints:
        rng = np.random.default_rng(data.seed)
        is_large = needs_landmarks(len(data.rows))
        build = build_sampled_constraints if is_large else build_random_constraints
        return build(data.labels, data.subjects, self.pairs, rng)

    def count_pairs(self, n_rows: int) -> int:
        return min(self.pairs, n_rows**2 // 4)


class LocalPairs(Hyperparameters):
    kind: Literal["local"] = Field("local", description="Learn from pairs of nearby subjects.")
    neighbors: int = Field(
        10,
        ge=1,
        description="Pair each subject with this many of the nearest in its own class, "
        "and as many in other classes.",
    )

    def get_complexity(self) -> tuple[float, ...]:
        return (2, -self.neighbors)

    def build_constraints(self, data: EmbeddingData) -> PairConstraints:
        arguments = data.labels, data.subjects, self.neighbors
        if needs_landmarks(len(data.rows)):
            anchors = draw_landmarks(len(data.rows), data.seed)
            return build_anchored_constraints(*arguments, data.rows, anchors)
        return build_local_constraints(*arguments, get_euclidean_geometry(data).squared_distances)

    def count_pairs(self, n_rows: int) -> int:
        return min(self.neighbors * count_landmarks(n_rows), n_rows**2 // 4)


class PGDMHyperparameters(Hyperparameters):
    constraints: Annotated[AllPairs | RandomPairs | LocalPairs, Field(discriminator="kind")] = (
        Field(
            AllPairs(),
            description="The pairs of subjects from which the metric learns which features "
            "separate the classes: all of them, a random draw, or local ones.",
        )
    )
    shrinkage: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The fraction of plain Euclidean distance in the metric. At 0 only the few "
        "features that PGDM selects count; at 1 all count equally, as in plain Isomap.",
    )
    neighbors: Annotated[int, NeighborHyperparameters.model_fields["neighbors"]] = 10

    def get_complexity(self) -> tuple[float, ...]:
        # Sets with one metric sort adjacently, so that they can share its distances.
        return (*self.constraints.get_complexity(), -self.shrinkage, -self.neighbors)


class PGDMIsomapFamily(EmbeddingFamily[PGDMHyperparameters]):
    name = "pgdm_isomap"
    title = "PGDM with Isomap"
    hyperparameters_type = PGDMHyperparameters
    projection_type = IsomapProjection
    uses_labels = learns_metric = has_graph = True

    def get_default_grid(self, n_rows: int) -> ParameterGrid:
        (n_local,) = scale_neighbor_counts([10], n_rows // 2)
        return {
            "constraints": [
                {"kind": "all"},
                {"kind": "random", "pairs": max(1, min(500, n_rows**2 // 16))},
                {"kind": "local", "neighbors": n_local},
            ],
            "shrinkage": [0.0, 0.5],
            "neighbors": scale_neighbor_counts([10, 30], n_rows),
            "dimensions": cap_dimension_counts([2, 5, 10], n_rows),
        }

    def get_max_dimensions(self, params: PGDMHyperparameters, n_rows: int, n_features: int) -> int:
        return get_max_isomap_dimensions(params.neighbors, n_rows)

    def learn_metric(self, data: EmbeddingData, params: PGDMHyperparameters) -> FloatArray:
        learned, uniform = _learn_shrunk_metric(data, params)
        return learned + uniform

    def get_metric_key(self, params: PGDMHyperparameters) -> Hashable:
        return params.constraints, params.shrinkage

    def fit(
        self, data: EmbeddingData, params: PGDMHyperparameters, n_dimensions: int
    ) -> EmbeddingFit:
        # Cache only the latest metric, since each holds an (n_rows, n_rows) matrix.
        cache: dict[object, Geometry] = data.get_or_compute("learned geometry", dict)
        metric = data.labels.tobytes(), self.get_metric_key(params)
        if metric not in cache:
            cache.clear()
            cache[metric] = _compute_learned_geometry(data, params)
        return embed_by_isomap(data, cache[metric], params.neighbors, n_dimensions)

    def estimate_runtime(
        self, params: PGDMHyperparameters, n_rows: int, n_features: int, n_dimensions: int
    ) -> float:
        n_nodes, n_used = count_landmarks(n_rows), n_features if params.shrinkage else 20
        metric = estimate_distance_runtime(n_nodes, n_features) / 12
        metric += estimate_distance_runtime(n_nodes, 20) / 2
        extension = estimate_extension_runtime(params.neighbors, n_rows, n_used)
        return metric + extension + estimate_isomap_runtime(params.neighbors, n_rows, n_dimensions)

    def estimate_metric_runtime(
        self, params: PGDMHyperparameters, n_rows: int, n_features: int
    ) -> float:
        per_cell = 1e-9 + 1e-12 * min(n_rows, 8000)  # more rows exceed the CPU cache
        pairs = params.constraints.count_pairs(n_rows) * (2e-7 + n_features * per_cell)
        return (1e-3 + n_rows * (5e-9 * count_landmarks(n_rows) + 1e-8 * n_features) + pairs) / 4


def _learn_shrunk_metric(
    data: EmbeddingData, params: PGDMHyperparameters
) -> tuple[FloatArray, float]:
    """Return the scaled PGDM weights (n_features,), and the uniform weight that shrinkage adds."""
    learned = data.get_or_compute(
        ("pgdm", params.constraints),
        lambda: learn_weights(data.rows, params.constraints.build_constraints(data)),
        by_labels=True,
    )
    variances = data.get_or_compute(
        "variances", lambda: _compute_labelled_variances(data), by_labels=True
    )
    factor, uniform = compute_shrinkage_factors(learned, variances, params.shrinkage)
    return factor * learned, uniform


def _compute_learned_geometry(data: EmbeddingData, params: PGDMHyperparameters) -> Geometry:
    (learned, uniform), euclidean = _learn_shrunk_metric(data, params), get_landmark_geometry(data)
    # Squared distances are additive, so compute only those of features with a learned weight.
    support = np.flatnonzero(learned)
    squared = compute_squared_euclidean(
        euclidean.reference.rows[:, support] * np.sqrt(learned[support])
    )
    if uniform:
        squared += uniform * euclidean.squared_distances
    return Geometry(euclidean.reference.with_weights(learned + uniform), squared)


def _compute_labelled_variances(data: EmbeddingData) -> FloatArray:
    is_labelled = data.labels >= 0
    if not is_labelled.any():
        return np.zeros(data.rows.shape[1])
    return data.rows[is_labelled].var(axis=0)
