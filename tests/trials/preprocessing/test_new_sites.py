"""Alignment of held-out sites, on synthetic features with a large shift at each site."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC

from search.planning.grids import list_blocks, list_embeddings
from tests.problems import replace_labels
from trials.dataset import ColumnData, Dataset, FeatureData
from trials.model_selection.fold import Fold
from trials.model_selection.inner_cv import evaluate_units
from trials.model_selection.splits import make_outer_splits
from trials.problem import EvaluationProtocol, SearchProblem, WorkUnit
from trials.targets import ClassificationTarget


def make_dataset(new_sites, seed=0, effect=0.0, size=20, n_features=30):
    """Return four sites, in which one fifth to four fifths of the subjects are patients."""
    rng = np.random.default_rng(seed)
    sites = np.arange(4).repeat(size)
    labels = (np.arange(4 * size) % 5 <= sites).astype(int)
    values = rng.normal(size=(4 * size, n_features)) + effect * labels[:, None]
    values += rng.normal(size=(4, n_features))[sites]
    features = ColumnData(values, np.zeros(n_features, dtype=bool))
    return Dataset.from_target(
        FeatureData(features, sites=sites, new_sites=new_sites),
        ClassificationTarget(labels, 2),
        np.arange(4 * size),
    )


def hold_out_site(dataset, site=0):
    is_test = dataset.feature_data.sites == site
    return Fold(dataset, np.flatnonzero(~is_test), np.flatnonzero(is_test), 0)


def test_policy_all_centers_the_site_and_as_is_does_not_shift_it():
    assert_allclose(hold_out_site(make_dataset("all")).test_rows.mean(axis=0), 0, atol=1e-12)
    dataset = make_dataset("as_is")
    fold = hold_out_site(dataset)
    assert_allclose(fold.test_rows, fold.preprocessor.transform(dataset.feature_data)[:20])


def test_controls_align_to_training_controls_at_any_class_ratio():
    dataset = make_dataset("controls", effect=1.0, size=500)
    fold, controls = hold_out_site(dataset), dataset.target.values == 0
    expected = fold.train_rows[controls[500:]].mean(axis=0)
    assert_allclose(fold.test_rows[controls[:500]].mean(axis=0), expected, atol=0.01)


def test_subject_label_does_not_affect_its_own_aligned_rows():
    dataset = replace(make_dataset("controls"), subjects=np.arange(80) // 2)
    flipped = np.where(dataset.subjects == 1, 1 - dataset.target.values, dataset.target.values)
    before, after = (
        hold_out_site(dataset).test_rows,
        hold_out_site(replace_labels(dataset, flipped)).test_rows,
    )
    assert_allclose(after[2:4], before[2:4], atol=1e-12)
    assert not np.allclose(after[4:], before[4:])


def test_relabel_matches_a_fold_of_the_permuted_dataset():
    dataset = make_dataset("controls", effect=1.0)
    shuffled, fold = (
        np.random.default_rng(0).permutation(dataset.target.values),
        hold_out_site(dataset),
    )
    fold.relabel(shuffled)
    assert_allclose(fold.test_rows, hold_out_site(replace_labels(dataset, shuffled)).test_rows)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_aligned_noise_scores_at_chance(kernel):
    aucs = []
    for seed in range(40):
        dataset, scores = make_dataset("controls", seed), []
        for site in range(4):
            fold, labels = (
                hold_out_site(dataset, site),
                dataset.target.values[dataset.feature_data.sites != site],
            )
            model = SVC(kernel=kernel, class_weight="balanced").fit(fold.train_rows, labels)
            scores.append(model.decision_function(fold.test_rows))
        aucs.append(roc_auc_score(dataset.target.values, np.concatenate(scores)))
    assert 0.35 < np.mean(aucs) < 0.53


def test_permutation_matches_a_search_on_permuted_labels():
    dataset = make_dataset("controls", effect=1.0)
    sites = dataset.feature_data.sites
    embeddings, _ = list_embeddings({"none": {}}, 60, 30)
    blocks = list_blocks(embeddings, {"lda": {"shrinkage": [0.5]}}, "classification")
    splits = tuple(make_outer_splits(sites))
    problem = SearchProblem(dataset, splits, blocks, EvaluationProtocol(), sites)
    shuffled = replace(problem, dataset=replace_labels(dataset, problem.permute_target(1).values))
    _, permuted = evaluate_units([problem], [WorkUnit(0, 0, 0, (0,)), WorkUnit(0, 0, 1, (0,))])
    (direct,) = evaluate_units([shuffled], [WorkUnit(0, 0, 0, (0,))])
    assert_allclose(permuted[0].candidates, direct[0].candidates)
