"""Noise must score at chance, even if the left-out class could leak through an intercept."""

import numpy as np
import pytest

from tests.problems import (
    evaluate_split,
    make_classification_dataset,
    make_problem,
    make_regression_dataset,
)
from trials.inference.association import compute_association_p_value
from trials.inference.estimates import HELPS, GainEstimate, estimate_metrics
from trials.model_selection.selection import (
    CandidatePool,
    HeldOutScores,
    Method,
    ModelSelector,
    list_methods,
)

N_SEEDS = 200
SPACE = {
    "embeddings": {"none": {}, "lle": {"neighbors": [10], "dimensions": [3]}},
    "classifiers": {
        "lda": {"shrinkage": [0.2, 1.0]},
        "elastic_net": {"C": [1e-4, 0.3], "l1_ratio": [0.0, 0.5]},
        "svm": {"C": [1e-4, 0.1]},
    },
}


BLENDS = [Method(blended=True), Method("none", blended=True), Method("lle", blended=True)]


def run_nested_search(problem, methods):
    selectors = [
        ModelSelector(problem, split, evaluate_split(problem, index), problem.target)
        for index, split in enumerate(problem.splits)
    ]
    return [
        HeldOutScores(problem.splits, [selector.select(*method) for selector in selectors])
        for method in methods
    ]


def list_test_methods(problem):
    """Return the blends, the best candidate, and each learner at its strongest penalty."""
    single_candidates = [
        (Method(), CandidatePool(np.array([index]), problem.block_indices[[index]]))
        for index, candidate in enumerate(problem.candidates)
        if candidate.family == "none"
        and (
            getattr(candidate.hyperparameters, "C", 0) == 1e-4
            or getattr(candidate.hyperparameters, "shrinkage", 0) == 1
        )
    ]
    assert len(single_candidates) == 4
    pools = list_methods(problem)
    return [(method, pools[method]) for method in (*BLENDS, Method())] + single_candidates


@pytest.mark.parametrize(("sizes", "visits"), [((30, 30), 1), ((36, 24), 1), ((24, 16), 2)])
def test_classification_noise_scores_at_chance(sizes, visits):
    aucs, lower_bounds, rejections, helps = [], [], [], []
    for seed in range(N_SEEDS):
        dataset = make_classification_dataset(
            sizes, n_features=5, effect=0, visits=visits, seed=seed
        )
        problem = make_problem(dataset, SPACE)
        results = run_nested_search(problem, list_test_methods(problem))
        aucs.append(
            [held_out.compute_pooled_metrics(problem.target)["auc"] for held_out in results]
        )
        estimates = [
            estimate_metrics(result, problem.target, dataset.subjects)["auc"]
            for result in results[:4]
        ]
        lower_bounds.append([result.compute_interval()[0] for result in estimates])
        rejections.append(compute_association_p_value(problem) <= 0.05)
        helps.append(
            GainEstimate.from_difference(estimates[2] - estimates[1], min(sizes)).get_verdict(0.02)
            == HELPS
        )

    aucs = np.array(aucs)
    np.testing.assert_array_less(abs(aucs.mean(axis=0) - 0.5), 0.05)
    np.testing.assert_array_less((aucs > 0.95).mean(axis=0), 0.01)
    np.testing.assert_array_less((aucs < 0.05).mean(axis=0), 0.04)
    assert (np.array(lower_bounds) > 0.5).mean(axis=0).max() <= 0.07
    assert np.mean(rejections) <= 0.08  # 5%, within sampling error: the test is exact
    assert np.mean(helps) <= 0.07


def test_regression_noise_scores_at_chance():
    """Predictions that included the training mean would give a correlation near −1."""
    classifiers = {
        "ridge": {"alpha": [10, 1e6]},
        "elastic_net": {"alpha": [0.1, 9], "l1_ratio": [1]},
    }
    metrics = []
    for seed in range(60):
        problem = make_problem(
            make_regression_dataset(effect=0, seed=seed), SPACE | {"classifiers": classifiers}
        )
        pools = list_methods(problem)
        strongest_penalty = CandidatePool(np.array([1]), np.array([0]))
        methods = [
            (BLENDS[0], pools[BLENDS[0]]),
            (Method(), pools[Method()]),
            (Method(), strongest_penalty),
        ]
        pooled = [
            result.compute_pooled_metrics(problem.target)
            for result in run_nested_search(problem, methods)
        ]
        metrics.append([[result["r"], result["r2"]] for result in pooled])
    r, r2 = np.transpose(metrics)
    assert abs(r[2].mean()) < 0.1
    assert (np.median(r, axis=1) > -0.3).all()
    assert (r.mean(axis=1) < 0.05).all()
    assert ((r2.mean(axis=1) > -0.2) & (r2.mean(axis=1) < 0)).all()
