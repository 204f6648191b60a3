from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import Isomap, LocallyLinearEmbedding
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.problems import (
    compute_held_out_scores,
    evaluate_split,
    make_classification_dataset,
    make_problem,
    replace_labels,
)
from tests.studies import SMALL_SPACE
from trials.dataset import ColumnData
from trials.model_selection.inner_cv import evaluate_units
from trials.model_selection.splits import assign_folds, make_outer_splits
from trials.problem import WorkUnit

ORACLE_SPACE = {
    "embeddings": {
        "pca": {"dimensions": [2]},
        "lle": {"neighbors": [7], "dimensions": [2, 3]},
        "isomap": {"neighbors": [7], "dimensions": [2]},
    },
    "classifiers": {"lda": {"shrinkage": [0.3]}, "elastic_net": {"C": [0.5], "l1_ratio": [0.0]}},
}


def build_scikit_learn_steps(candidate):
    d = candidate.dimensions
    embedding = {
        "pca": PCA(d),
        "lle": LocallyLinearEmbedding(n_neighbors=7, n_components=d, eigen_solver="dense"),
        "isomap": Isomap(n_neighbors=7, n_components=d, eigen_solver="dense"),
    }[candidate.family]
    classifier = {
        "lda": LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3, priors=[0.5, 0.5]),
        "elastic_net": LogisticRegression(
            alpha=2.0, class_weight="balanced", solver="newton-cholesky", tol=1e-10
        ),
    }[candidate.learner.name]
    steps = [SimpleImputer(strategy="median"), StandardScaler(), embedding, StandardScaler()]
    return steps, classifier


@pytest.mark.parametrize(("refit_all", "sizes", "visits"), [(True, (7, 6), 1), (False, (5, 4), 2)])
def test_nested_search_matches_scikit_learn(refit_all, sizes, visits):
    dataset = make_classification_dataset(sizes, visits=visits, seed=3)
    X, y = dataset.feature_data.features.values, dataset.target.values
    X[2, 1] = X[9, 4] = np.nan
    problem = make_problem(dataset, ORACLE_SPACE, refit_all=refit_all)
    actual = compute_held_out_scores(problem)["search"]
    simplicity = [
        (["pca", "lle", "isomap"].index(c.family), c.dimensions, c.learner.name != "lda")
        for c in problem.candidates
    ]
    for index, split in enumerate(problem.splits):
        train, labels, groups = X[split.train], y[split.train], dataset.subjects[split.train]
        aucs, scores = [], []
        for candidate in problem.candidates:
            steps, classifier = build_scikit_learn_steps(candidate)
            pipeline = make_pipeline(*steps, classifier)
            inner = cross_val_predict(
                pipeline if refit_all else classifier,
                train if refit_all else make_pipeline(*steps).fit_transform(train),
                labels,
                groups=groups,
                cv=LeaveOneGroupOut(),
                method="decision_function",
            )
            aucs.append(round(roc_auc_score(labels, inner), 12))
            scores.append(
                pipeline.fit(train, labels).decision_function(X[split.test]) / inner.std()
            )
        results = evaluate_split(problem, index)
        np.testing.assert_allclose(results.inner_metric, aucs, atol=1e-9)
        np.testing.assert_allclose(results.scores[:, :, 0], scores, atol=1e-4)
        simplest_best = min(range(len(aucs)), key=lambda c: (-aucs[c], simplicity[c]))
        np.testing.assert_allclose(
            actual.selections[index].scores[:, 0], scores[simplest_best], atol=1e-4
        )


def add_corrections(dataset):
    rng, feature_data = np.random.default_rng(1), dataset.feature_data
    values = np.column_stack(
        [feature_data.features.values, rng.integers(3, size=len(dataset.target.values))]
    )
    values[rng.random(values.shape) < 0.05] = np.nan
    is_category = np.arange(values.shape[1]) == values.shape[1] - 1
    confounds = np.column_stack([rng.normal(70, 5, len(values)), rng.integers(2, size=len(values))])
    corrected = replace(
        feature_data,
        features=ColumnData(values, is_category),
        head_size=rng.normal(1500, 100, len(values)),
        scales_with_head=np.arange(values.shape[1]) < 3,
        confounds=ColumnData(confounds, np.array([False, True])),
        sites=np.arange(len(values)) % 2,
    )
    return replace(dataset, feature_data=corrected)


FIXED_LEARNER_FAMILIES = {"normal_scores": {}, "kernel": {}, "trees": {}}
EVERY_FAMILY = SMALL_SPACE | {"embeddings": SMALL_SPACE["embeddings"] | FIXED_LEARNER_FAMILIES}
PROTOCOLS = [{}, {"otsu": True, "n_inner_folds": 4}, {"refit_all": True, "n_inner_folds": 3}]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("prepare", [lambda dataset: dataset, add_corrections])
@pytest.mark.parametrize(("sizes", "visits"), [((14, 12), 1), ((7, 6, 6), 2)])
def test_held_out_subject_does_not_affect_the_fit(protocol, prepare, sizes, visits):
    dataset = prepare(make_classification_dataset(sizes, visits=visits))
    split = make_outer_splits(assign_folds(dataset.subjects, dataset.target.values, 4, seed=0))[0]
    build_problem = partial(make_problem, space=EVERY_FAMILY, splits=[split], **protocol)
    before = evaluate_split(build_problem(dataset), 0)
    assert np.isfinite(before.candidates).all()
    is_subject = dataset.subjects == dataset.subjects[split.test[0]]

    relabelled = replace_labels(
        dataset, np.where(is_subject, (dataset.target.values + 1) % 2, dataset.target.values)
    )
    after = evaluate_split(build_problem(relabelled), 0)
    np.testing.assert_array_equal(after.candidates, before.candidates)
    np.testing.assert_equal(after.digests, before.digests)

    feature_data = dataset.feature_data
    feature_data.features.values[is_subject] = 7
    if feature_data.sites is not None:
        feature_data.sites[is_subject], feature_data.head_size[is_subject] = 5, 900
        feature_data.confounds.values[is_subject] = 3
    after = evaluate_split(build_problem(dataset), 0)
    for fitted in ("inner_metric", "scale", "offset"):
        np.testing.assert_array_equal(getattr(after, fitted), getattr(before, fitted))
    np.testing.assert_equal(after.digests, before.digests)
    changed = is_subject[split.test]
    np.testing.assert_allclose(after.scores[:, ~changed], before.scores[:, ~changed], atol=1e-12)
    assert not np.allclose(after.scores[:, changed], before.scores[:, changed])


@pytest.mark.parametrize("screen", [False, True])
def test_block_result_is_independent_of_batching(screen):
    problem = make_problem(make_classification_dataset(), EVERY_FAMILY, screen=screen)
    blocks = range(len(problem.blocks))
    units = [WorkUnit(0, s, p, (block,)) for s in (0, 1) for p in (0, 1) for block in blocks]
    for unit, batched in zip(units, evaluate_units([problem], units), strict=True):
        np.testing.assert_equal(evaluate_units([problem], [unit])[0], batched)


def test_numerical_failure_is_recorded_and_isolated():
    dataset = make_classification_dataset(effect=3)

    def build_problem(penalties):
        classifiers = {"elastic_net": {"C": penalties, "l1_ratio": [0.5]}}
        return make_problem(dataset, {"embeddings": {"none": {}}, "classifiers": classifiers})

    stable, mixed = build_problem([0.1]), build_problem([0.1, 1e300])
    results = evaluate_split(mixed, 0)
    assert results.failed.tolist() == [False, True]
    assert np.isnan(results.inner_metric[1])
    for method in ("search", "ensemble"):
        expected = compute_held_out_scores(stable)[method].scores
        np.testing.assert_allclose(
            compute_held_out_scores(mixed)[method].scores, expected, atol=1e-4
        )


def test_learned_metric_has_unbiased_inner_scores_on_noise():
    # Without cross-fitting, a metric that picks from 300 noise features scores far above 0.5.
    grid = {"constraints": [{"kind": "all"}], "shrinkage": [0], "neighbors": [8], "dimensions": [3]}
    space = {"embeddings": {"pgdm_isomap": grid}, "classifiers": {"lda": {"shrinkage": [0.1]}}}
    aucs = [
        evaluate_split(
            make_problem(make_classification_dataset((20, 20), 300, 0, seed=seed), space), 0
        ).inner_metric
        for seed in range(120)
    ]
    assert abs(np.mean(aucs) - 0.5) < 0.06


def test_empty_model_does_not_change_the_selected_scores():
    dataset = make_classification_dataset((20, 16), effect=1.2)

    def run_search(penalties):
        classifiers = {"elastic_net": {"C": penalties, "l1_ratio": [1.0]}}
        problem = make_problem(dataset, {"embeddings": {"none": {}}, "classifiers": classifiers})
        return problem, compute_held_out_scores(problem)

    (_, real), (problem, with_empty) = run_search([1.0]), run_search([1e-4, 1.0])
    assert real["search"].compute_pooled_metrics(problem.target)["auc"] > 0.8
    for method in ("search", "ensemble"):
        np.testing.assert_allclose(with_empty[method].scores, real[method].scores, atol=1e-4)
    empty = evaluate_split(problem, 0)
    assert empty.inner_metric[0] == 0.5
    assert not empty.scores[0].any()


def test_duplicate_rows_constant_columns_and_disconnected_clusters_are_handled():
    dataset = make_classification_dataset((14, 12), effect=40)
    values = dataset.feature_data.features.values
    values[1:4], values[:, 2:] = values[0], 3.0
    problem = make_problem(dataset)
    assert (
        evaluate_split(problem, 0)
        .n_bridges[[c.family == "isomap" for c in problem.candidates]]
        .any()
    )
    for held_out in compute_held_out_scores(problem).values():
        assert np.isfinite(held_out.scores).all()
    assert (
        compute_held_out_scores(problem)["search"].compute_pooled_metrics(problem.target)["auc"]
        == 1
    )


def test_candidate_with_too_many_dimensions_is_not_selected():
    dataset = make_classification_dataset()
    values = dataset.feature_data.features.values
    values[:, 2:] = values[:, :1]
    problem = make_problem(dataset)
    impossible = np.isnan(evaluate_split(problem, 0).inner_metric)
    in_pca = np.array([candidate.family == "pca" for candidate in problem.candidates])
    requests_four = np.array([candidate.dimensions == 4 for candidate in problem.candidates])
    np.testing.assert_array_equal(impossible[in_pca], requests_four[in_pca])
    assert not impossible[compute_held_out_scores(problem)["ensemble"].selections[0].members].any()
