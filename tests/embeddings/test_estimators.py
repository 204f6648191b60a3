"""The transformers against scikit-learn, on synthetic rows."""

import doctest
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets, manifold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from embeddings import LLE, PGDM, Isomap, estimators

REFERENCES = {LLE: manifold.LocallyLinearEmbedding, Isomap: manifold.Isomap}
for_each_embedding = pytest.mark.parametrize("estimator_class", [LLE, Isomap])


def draw_noise(n_rows, n_features, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_features))


def assert_matches_reference(estimator_class, table, n_rows, **options):
    actual = estimator_class(**options).fit(table[:n_rows])
    expected = REFERENCES[estimator_class](eigen_solver="dense", **options).fit(table[:n_rows])
    signs = np.sign((actual.embedding_ * expected.embedding_).sum(axis=0))
    assert_allclose(actual.embedding_ * signs, expected.embedding_, atol=1e-6, rtol=0)
    new_rows = table[n_rows:]
    assert_allclose(
        actual.transform(new_rows) * signs, expected.transform(new_rows), atol=1e-6, rtol=0
    )
    return actual


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [LLE(), Isomap(), PGDM(), PGDM(constraints="random", shrinkage=0.5), PGDM(constraints="local")],
    ids=repr,
)
def test_passes_the_estimator_checks(estimator):
    check_estimator(estimator)


@for_each_embedding
@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_neighbors", "n_components"),
    [(14, 6, 13, 3), (40, 900, 7, 12), (190, 162, 48, 30), (200, 162, 10, 10), (520, 30, 9, 20)],
)
def test_matches_scikit_learn(estimator_class, n_rows, n_features, n_neighbors, n_components):
    table = draw_noise(n_rows + 300, n_features) + 100
    assert_matches_reference(
        estimator_class, table, n_rows, n_neighbors=n_neighbors, n_components=n_components
    )


@for_each_embedding
def test_matches_scikit_learn_on_a_thin_manifold(estimator_class):
    table, _ = datasets.make_swiss_roll(750, noise=0.1, random_state=0)
    assert_matches_reference(estimator_class, table, 700, n_neighbors=12, n_components=3)


@pytest.mark.filterwarnings("ignore:The number of connected", "ignore:Changing the sparsity")
def test_isomap_bridges_a_disconnected_graph_as_scikit_learn_does():
    table = draw_noise(100, 4) + 30 * draw_noise(4, 4, seed=1)[np.arange(100) % 4]
    with pytest.warns(UserWarning, match="6 bridge"):
        actual = assert_matches_reference(Isomap, table, 80, n_neighbors=5, n_components=3)
    assert actual.n_bridges_ == 6


def test_first_lle_columns_separate_the_components_of_a_disconnected_graph():
    components = np.arange(150) % 3
    rows = draw_noise(150, 6) + 50 * np.eye(6)[components]
    embedding = LLE(n_neighbors=8, n_components=4).fit_transform(rows)
    assert_allclose(embedding.T @ embedding, np.eye(4), atol=1e-9)
    assert_allclose(embedding.sum(axis=0), 0, atol=1e-9)
    assert_allclose(embedding[:, :2], embedding[components, :2], atol=1e-7)
    first = LLE(n_neighbors=8, n_components=1).fit_transform(rows)
    assert_allclose(first, embedding[:, :1], atol=1e-7)


@for_each_embedding
def test_a_ring_keeps_both_copies_of_its_repeated_eigenvalue(estimator_class):
    angles = np.linspace(0, 2 * np.pi, 150, endpoint=False)
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    embedding = estimator_class(n_neighbors=4, n_components=2).fit_transform(ring)
    radii = np.hypot(*embedding.T)
    assert_allclose(radii, radii[0], rtol=1e-5)


@for_each_embedding
@pytest.mark.filterwarnings("ignore:The neighbour graph")
def test_duplicates_that_outnumber_neighbors_get_close_coordinates(estimator_class):
    rows = np.vstack([np.zeros((9, 5)), draw_noise(60, 5)])
    model = estimator_class(n_neighbors=6).fit(rows)
    std = model.embedding_.std(axis=0)
    assert (np.ptp(model.embedding_[:9], axis=0) < 0.05 * std).all()
    assert (np.abs(model.transform(rows[:1]) - model.embedding_[0]) < 0.05 * std).all()


@for_each_embedding
def test_identical_rows_have_no_coordinates(estimator_class):
    with pytest.warns(UserWarning, match="Only 0 of"):
        model = estimator_class().fit(np.full((100, 3), 0.1))
    assert not model.embedding_.any()
    assert not model.transform(draw_noise(2, 3)).any()


def test_isomap_keeps_positive_eigenvalues_only():
    line = np.linspace(0, 1, 200) ** 2
    with pytest.warns(UserWarning, match="Only 1 of"):
        embedding = Isomap(n_components=3).fit_transform(np.outer(line, [3, 4]))
    assert_allclose(embedding[:, 0], 5 * (line - line.mean()), atol=1e-9)
    assert not embedding[:, 1:].any()


@for_each_embedding
def test_signs_and_coordinates_do_not_depend_on_the_order_of_rows(estimator_class):
    rows, order = draw_noise(120, 8), np.random.default_rng(1).permutation(120)
    model = estimator_class(n_neighbors=9, n_components=4)
    assert_allclose(model.fit_transform(rows)[order], model.fit_transform(rows[order]), atol=1e-8)


def test_pgdm_before_isomap_finds_the_feature_that_separates():
    rows, labels = draw_noise(120, 30), np.array(["CN", "AD"] * 60)
    rows[:, 7] += 4 * (labels == "AD")
    pipeline = make_pipeline(PGDM(), Isomap(n_neighbors=30, n_components=1))
    first = pipeline.fit_transform(rows, labels)[:, 0]
    assert abs(np.corrcoef(first, rows[:, 7])[0, 1]) > 0.99


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (LLE(n_neighbors=10), "at most 9"),
        (LLE(reg=0), "reg"),
        (Isomap(n_components=0), "n_components"),
        (PGDM(constraints="near"), "'near'"),
        (PGDM(shrinkage=float("nan")), "shrinkage"),
    ],
    ids=repr,
)
def test_error_names_the_invalid_parameter(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(draw_noise(10, 3), np.arange(10) % 2)


def test_pgdm_raises_if_each_class_has_one_subject():
    labels = np.arange(10) % 2
    with pytest.raises(ValueError, match="different subjects"):
        PGDM().fit(draw_noise(10, 3), labels, groups=np.array(["a", "b"])[labels])


def test_numerical_modules_do_not_import_scikit_learn():
    code = "import sys, embeddings.lle, embeddings.isomap; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_docstring_examples_pass():
    results = doctest.testmod(estimators)
    assert results.attempted
    assert not results.failed
