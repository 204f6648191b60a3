"""The landmark path for large cohorts, tested on a few hundred rows by lowering its limit."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, manifold
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.svm import SVC

from embeddings import landmarks
from trials.families import FAMILIES, pgdm_isomap
from trials.families.base import EmbeddingData
from trials.learners import CLASSIFIERS, REGRESSORS
from trials.learners.base import TrainingData
from trials.targets import ClassificationTarget, RegressionTarget

LIMIT = 200
GRAPH_CONFIGS = [
    ("lle", {}),
    ("isomap", {}),
    *(
        ("pgdm_isomap", {"constraints": {"kind": kind}, "shrinkage": 0.5})
        for kind in ("all", "random", "local")
    ),
]

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def lower_landmark_limit(monkeypatch):
    monkeypatch.setattr(landmarks, "MAX_EXACT_ROWS", LIMIT)
    monkeypatch.setattr(pgdm_isomap, "N_SAMPLED_PAIRS", 5000)


def make_embedding_data(n_rows, seed=0):
    rows = np.random.default_rng(0).normal(size=(n_rows, 6))
    labels = np.arange(n_rows) % 2
    rows[:, 2] += 2 * labels
    return EmbeddingData(rows, labels, np.arange(n_rows), seed)


def fit_family(name, options, embedding_data, n_dimensions=3):
    return FAMILIES[name].fit(
        embedding_data, FAMILIES[name].hyperparameters_type(**options), n_dimensions
    )


def test_lle_matches_scikit_learn_fitted_to_the_landmarks():
    embedding_data = make_embedding_data(700)
    peer = manifold.LocallyLinearEmbedding(n_neighbors=10, n_components=3, eigen_solver="dense")
    expected = peer.fit(embedding_data.rows[landmarks.draw_landmarks(700, 0)]).transform(
        embedding_data.rows
    )
    actual = fit_family("lle", {}, embedding_data).coordinates
    assert_allclose(actual * np.sign((actual * expected).sum(axis=0)), expected, atol=1e-6)


def test_isomap_approximates_scikit_learn_fitted_to_all_rows():
    rows = datasets.make_s_curve(700, random_state=0)[0]
    actual = fit_family(
        "isomap", {}, EmbeddingData(rows, np.full(700, -1), np.arange(700), 0), 2
    ).coordinates
    expected = manifold.Isomap(n_neighbors=10, n_components=2).fit_transform(rows)
    assert (np.abs(np.corrcoef(actual.T, expected.T).diagonal(2)) > [0.99, 0.9]).all()


@pytest.mark.parametrize(("name", "options"), GRAPH_CONFIGS)
def test_training_rows_use_the_out_of_sample_map_of_seeded_landmarks(name, options):
    first, repeated, other = (
        fit_family(name, options, make_embedding_data(500, seed)) for seed in (1, 1, 2)
    )
    assert_array_equal(first.coordinates, repeated.coordinates)
    assert not np.allclose(first.coordinates, other.coordinates)
    transformed = first.projection.transform(make_embedding_data(500).rows[-3:])
    assert_allclose(transformed, first.coordinates[-3:], atol=1e-9)
    assert len(first.projection.reference.rows) == LIMIT
    smaller = fit_family(name, options, make_embedding_data(500, 1), 2).coordinates
    assert_allclose(smaller, first.coordinates[:, :2], atol=1e-6)


@pytest.mark.parametrize(("name", "options"), GRAPH_CONFIGS[2:])
def test_sampled_pairs_find_the_informative_feature_and_ignore_hidden_rows(name, options):
    embedding_data = make_embedding_data(500)
    embedding_data.labels[:100] = -1
    perturbed = EmbeddingData(
        embedding_data.rows.copy(), embedding_data.labels, embedding_data.subjects, 0
    )
    perturbed.rows[:100] *= -3
    weights, others = (
        fit_family(name, options, inputs).projection.reference.weights
        for inputs in (embedding_data, perturbed)
    )
    assert weights.argmax() == 2
    assert_array_equal(weights, others)


@pytest.mark.parametrize(("name", "options"), GRAPH_CONFIGS)
def test_peak_memory_is_subquadratic_in_rows(name, options):
    fit_family(name, options, make_embedding_data(300))  # exclude compilation from the peak
    embedding_data = make_embedding_data(8000)
    tracemalloc.start()
    fit_family(name, options, embedding_data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8000**2


@pytest.mark.parametrize(("name", "options"), GRAPH_CONFIGS)
def test_constant_rows_have_no_dimensions(name, options):
    embedding_data = EmbeddingData(np.full((300, 3), 0.1), np.arange(300) % 2, np.arange(300), 0)
    assert fit_family(name, options, embedding_data).coordinates.shape == (300, 0)


def test_neighbor_count_must_be_below_the_landmark_count():
    for name, _ in GRAPH_CONFIGS:
        family = FAMILIES[name]
        assert family.get_max_dimensions(family.hyperparameters_type(neighbors=LIMIT), 900, 5) == 0


@pytest.mark.parametrize("target_type", ["classification", "regression"])
def test_gaussian_kernel_matches_scikit_learn_on_nystroem_features(target_type):
    embedding_data, folds = make_embedding_data(600), np.arange(600) // 200
    rows, values = embedding_data.rows, np.abs(embedding_data.rows[:, 0]) + embedding_data.labels
    if target_type == "regression":
        learner, peer = REGRESSORS["kernel_ridge"], Ridge()
        data = TrainingData(rows, RegressionTarget(values))
    else:
        learner, peer = CLASSIFIERS["gaussian_svm"], SVC(kernel="linear", tol=1e-7)
        data = TrainingData(rows, ClassificationTarget(embedding_data.labels, 2))
    result = learner.cross_validate(
        data, folds, [learner.hyperparameters_type(gamma=g) for g in (2, 1)]
    )
    for gamma, scorer, left_out in zip((2, 1), result.scorers, result.scores, strict=True):
        assert len(scorer.support_vectors) == LIMIT // 2
        features = Nystroem(gamma=gamma / 6).fit(scorer.support_vectors).transform(rows)
        for train, actual in ((folds >= 0, scorer.score(rows)), (folds > 0, left_out)):
            if target_type == "regression":
                peer.fit(features[train], values[train] - values[train].mean())
                expected = peer.predict(features)
            else:
                expected = peer.fit(features[train], data.target.values[train]).decision_function(
                    features
                )
            assert_allclose(actual[:200, 0], expected[:200], atol=1e-3)
