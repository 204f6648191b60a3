"""The contract of every embedding family, on synthetic rows."""

import tracemalloc
from dataclasses import fields, is_dataclass
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition, manifold

from embeddings import PGDM, neighbors
from trials.families import FAMILIES, pgdm_isomap
from trials.families.base import EmbeddingData

pytestmark = pytest.mark.filterwarnings("error")
EMBEDDINGS = [family for family in FAMILIES.values() if family.has_dimensions]
parametrize_embeddings = pytest.mark.parametrize(
    "family", EMBEDDINGS, ids=lambda family: family.name
)
PGDM_ISOMAP = FAMILIES["pgdm_isomap"]


def make_noise(n_rows, n_features, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_features))


def make_embedding_data(rows, labels=None, seed=0):
    subjects = np.arange(len(rows)) // 2
    return EmbeddingData(rows, subjects % 2 if labels is None else labels, subjects, seed)


def list_default_params(family, n_rows):
    grid = family.get_default_grid(n_rows)
    grid.pop("dimensions", None)
    options = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
    return sorted(
        map(family.hyperparameters_type.model_validate, options), key=lambda s: s.get_complexity()
    )


def is_serializable(value):
    if is_dataclass(value):
        parts = (getattr(value, field.name) for field in fields(value))
        return value.__dataclass_params__.frozen and all(map(is_serializable, parts))
    return np.asarray(value).dtype.kind in "bif"


@pytest.mark.parametrize("n_features", [20, 300])
@pytest.mark.parametrize(
    ("name", "options", "peer"),
    [
        ("pca", {}, decomposition.PCA(5, svd_solver="full")),
        ("lle", {"neighbors": 9}, manifold.LocallyLinearEmbedding(n_neighbors=9, n_components=5)),
        ("isomap", {"neighbors": 9}, manifold.Isomap(n_neighbors=9, n_components=5)),
        ("pgdm_isomap", {"shrinkage": 0}, manifold.Isomap(n_neighbors=10, n_components=5)),
        ("pgdm_isomap", {"shrinkage": 0.4}, manifold.Isomap(n_neighbors=10, n_components=5)),
    ],
)
def test_embedding_matches_scikit_learn(name, options, peer, n_features):
    family, data = FAMILIES[name], make_embedding_data(make_noise(100, n_features) + 1)
    new_rows, scales = make_noise(30, n_features, seed=1) + 1, 1
    embedded = family.fit(data, family.hyperparameters_type(**options), 5)
    if family.uses_labels:
        metric = PGDM(**options).fit(data.rows, data.labels, data.subjects)
        assert_allclose(
            family.learn_metric(data, family.hyperparameters_type(**options)), metric.weights_
        )
        scales = np.sqrt(metric.weights_)
    expected = np.vstack(
        [peer.fit_transform(data.rows * scales), peer.transform(new_rows * scales)]
    )
    actual = np.vstack([embedded.coordinates, embedded.projection.transform(new_rows)])
    assert_allclose(actual * np.sign((actual * expected).sum(axis=0)), expected, atol=1e-6, rtol=0)


def test_fit_is_independent_of_cache_state():
    rows = np.round(make_noise(110, 130))
    requests = [(f, params) for f in EMBEDDINGS for params in list_default_params(f, len(rows))]
    shared = make_embedding_data(rows)
    for index in np.random.default_rng(0).permutation(2 * len(requests)) // 2:
        family, params = requests[index]
        after, alone = (family.fit(item, params, 4) for item in (shared, make_embedding_data(rows)))
        assert_array_equal(after.coordinates, alone.coordinates)
        assert_array_equal(*(item.projection.transform(rows[:3] + 1) for item in (after, alone)))


@parametrize_embeddings
@pytest.mark.parametrize(
    "rows",
    [
        make_noise(130, 40),
        make_noise(130, 40) + 20 * make_noise(4, 40, seed=1)[np.arange(130) % 4],
        np.random.default_rng(0).standard_cauchy(size=(30, 400)),
        np.eye(40)[np.arange(120) % 40],
        np.round(make_noise(130, 40) / 3),
    ],
    ids=["plain", "clusters", "hubs", "categories", "ties"],
)
def test_fewer_dimensions_or_rows_give_a_slice_of_the_full_result(family, rows):
    data = make_embedding_data(rows)
    for params in list_default_params(family, len(rows))[::2]:
        small, large = (family.fit(data, params, d) for d in (2, 25))
        tolerance = 1e-6 * small.coordinates.std()
        assert_allclose(small.coordinates, large.coordinates[:, :2], atol=tolerance, rtol=0)
        row_by_row = np.vstack([small.projection.transform(row[None]) for row in rows[:10]])
        assert_allclose(
            row_by_row, large.projection.transform(rows)[:10, :2], atol=tolerance, rtol=0
        )


@pytest.mark.parametrize("n_features", [10, 200])
def test_pca_dimensions_are_limited_by_the_rank(n_features):
    family, rows = FAMILIES["pca"], make_noise(50, 3) @ make_noise(3, n_features, seed=1)
    assert family.fit(
        make_embedding_data(rows), family.hyperparameters_type(), 8
    ).coordinates.shape == (
        50,
        3,
    )


@parametrize_embeddings
@pytest.mark.parametrize("shape", [(20, 1), (20, 50), (120, 3)])
def test_constant_rows_have_no_dimensions(family, shape):
    embedded = family.fit(
        make_embedding_data(np.full(shape, 0.1)), family.hyperparameters_type(), 2
    )
    assert embedded.coordinates.shape == (shape[0], 0)
    assert embedded.projection.transform(make_noise(3, shape[1])).shape == (3, 0)


def test_rows_with_hidden_labels_do_not_affect_the_metric():
    rows, labels = make_noise(60, 12), np.arange(60) // 2 % 2
    labels[10:22] = -1
    perturbed = np.where(labels[:, None] < 0, 5 * make_noise(60, 12, seed=1), rows)
    for params in list_default_params(PGDM_ISOMAP, 60):
        one, other = (
            PGDM_ISOMAP.fit(make_embedding_data(x, labels), params, 2) for x in (rows, perturbed)
        )
        assert_array_equal(one.projection.reference.weights, other.projection.reference.weights)
        assert one.coordinates.shape == (60, 2)


@pytest.mark.parametrize("label", [-1, 0])
def test_metric_is_euclidean_without_two_classes(label):
    data = make_embedding_data(make_noise(30, 4), np.full(30, label))
    for params in list_default_params(PGDM_ISOMAP, 30):
        assert_array_equal(PGDM_ISOMAP.learn_metric(data, params), 1)


def test_random_pairs_are_determined_by_the_seed():
    params = PGDM_ISOMAP.hyperparameters_type(constraints={"kind": "random", "pairs": 40})
    first, repeated, other = (
        PGDM_ISOMAP.learn_metric(make_embedding_data(make_noise(60, 12), seed=seed), params)
        for seed in (1, 1, 2**63)
    )
    assert_array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_default_grids_reuse_cached_results(monkeypatch):
    calls = []

    def count_calls(module, name):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(name) or original(*args))

    count_calls(neighbors, "compute_squared_euclidean")
    count_calls(pgdm_isomap, "learn_weights")
    count_calls(pgdm_isomap, "_compute_learned_geometry")
    data = make_embedding_data(make_noise(90, 100))
    for family in EMBEDDINGS:
        for params in list_default_params(family, 90):
            family.fit(data, params, 2)
    assert calls.count("compute_squared_euclidean") == 1
    assert calls.count("learn_weights") == 3
    assert calls.count("_compute_learned_geometry") == 6


@pytest.mark.parametrize(("n_rows", "n_features"), [(500, 10), (40, 50_000)])
def test_peak_memory_is_bounded_by_the_table_and_square_matrices(n_rows, n_features):
    param_sets = list_default_params(PGDM_ISOMAP, n_rows)
    data = make_embedding_data(make_noise(n_rows, n_features))
    PGDM_ISOMAP.fit(
        make_embedding_data(data.rows), param_sets[0], 2
    )  # exclude compilation from the peak
    tracemalloc.start()
    for params in param_sets:
        PGDM_ISOMAP.fit(data, params, 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * (3 * n_rows * n_features + 6 * n_rows**2)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("n_rows", [8, 12, 40])
def test_every_default_candidate_can_be_fitted_and_saved(family, n_rows):
    data = make_embedding_data(make_noise(n_rows, 50))
    n_dimensions = max(family.get_default_grid(n_rows).get("dimensions", [50]))
    for params in list_default_params(family, n_rows):
        assert family.get_max_dimensions(params, n_rows, 50) >= n_dimensions
        embedded = family.fit(data, params, n_dimensions)
        assert len(embedded.coordinates) == n_rows
        assert (embedded.coordinates.std(axis=0) > 1e-6).all()
        assert type(embedded.projection) is family.projection_type
        assert is_serializable(embedded.projection)
        assert family.estimate_runtime(params, n_rows, 50, n_dimensions) > 0
        assert all(field.description for field in type(params).model_fields.values())


@pytest.mark.parametrize("n_rows", [40, 60, 190, 4000])
def test_default_grids_have_at_least_45_configurations(n_rows):
    grids = (family.get_default_grid(n_rows).values() for family in FAMILIES.values())
    assert sum(len(list(product(*grid))) for grid in grids) >= 45


@pytest.mark.parametrize("name", ["lle", "isomap", "pgdm_isomap"])
def test_too_many_neighbors_give_no_dimensions(name):
    family = FAMILIES[name]
    assert family.get_max_dimensions(family.hyperparameters_type(neighbors=12), 12, 5) == 0
    assert family.get_max_dimensions(family.hyperparameters_type(neighbors=11), 12, 5) > 0
