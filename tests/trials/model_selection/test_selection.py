import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from tests.problems import (
    compute_held_out_scores,
    evaluate_split,
    make_classification_dataset,
    make_problem,
)
from trials.model_selection.results import SplitResults, summarise_block
from trials.model_selection.selection import (
    PRIOR_SUBJECTS,
    ModelSelector,
    compute_ensemble_weights,
    list_methods,
    solve_stacking_weights,
)
from trials.targets import ClassificationTarget
from trials.targets.classification import compute_otsu_thresholds


def test_tie_selects_the_simplest_candidate():
    problem = make_problem(make_classification_dataset())
    tied = evaluate_split(problem, 0)
    tied.inner_metric[:] = 0.8
    selector = ModelSelector(problem, problem.splits[0], tied, problem.target)
    best = {
        method.name: problem.candidates[selector.select(method, pool).members[0]]
        for method, pool in list_methods(problem).items()
    }
    assert (best["search"].family, best["search"].learner.name) == ("none", "lda")
    assert best["lle+elastic_net"].dimensions == 2
    assert best["lle+elastic_net"].hyperparameters.C == 0.1


def test_family_blend_is_a_softmax_of_inner_aucs():
    problem = make_problem(make_classification_dataset())
    results = evaluate_split(problem, 0)
    selection = compute_held_out_scores(problem)["lle_ensemble"].selections[0]
    lle = np.array([candidate.family == "lle" for candidate in problem.candidates]) & (
        results.scale > 0
    )
    shares = softmax(results.inner_metric[lle] / (0.25 / np.sqrt(25)))
    expected = np.tensordot(shares, results.scores[lle], 1)
    assert selection.scores * selection.shares[0] == pytest.approx(
        expected * selection.weights[0] / results.scale[selection.members[0]], rel=0.01
    )
    assert selection.inner_scores.std() == pytest.approx(1)


def test_ensemble_score_is_the_weighted_sum_of_raw_member_scores():
    problem = make_problem(make_classification_dataset((20, 20), seed=2))
    results = evaluate_split(problem, 0)
    selection = compute_held_out_scores(problem)["ensemble"].selections[0]
    raw = results.scores[selection.members] / results.scale[selection.members, None, None]
    assert len({problem.candidates[index].family for index in selection.members}) > 1
    np.testing.assert_allclose(np.tensordot(selection.weights, raw, 1), selection.scores)
    assert sum(part.share for part in selection.components.values()) == pytest.approx(1)


def test_block_digests_merge_to_leave_one_subject_out_inner_scores():
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    scores = rng.normal(size=(6, 60, 1)) + np.linspace(0.4, 0.8, 6)[:, None, None] * labels[:, None]
    blocks = [
        summarise_block(part, part[:, :0], ClassificationTarget(labels, 2), np.arange(60), 0, False)
        for part in (scores[:2], scores[2:])
    ]
    scaled = scores[:, :, 0] / scores.std(axis=1)
    loo_values = np.array(
        [
            [roc_auc_score(np.delete(labels, j), np.delete(row, j)) for j in range(60)]
            for row in scaled
        ]
    )
    results, both = SplitResults.from_blocks(blocks), np.arange(2)
    blend = (softmax(loo_values / (0.25 / np.sqrt(60)), axis=0) * scaled).sum(axis=0)
    np.testing.assert_allclose(results.blend_inner_scores(both)[:, 0], blend, atol=0.02)
    is_unambiguous = np.diff(np.sort(loo_values, axis=0)[-2:], axis=0)[0] > 1e-3
    best = scaled[loo_values.argmax(axis=0), np.arange(60)]
    assert is_unambiguous.sum() > 40
    np.testing.assert_allclose(
        results.get_best_inner_scores(both)[is_unambiguous, 0], best[is_unambiguous], atol=1e-6
    )


def test_stacking_solves_non_negative_least_squares():
    rng, labels = np.random.default_rng(1), (np.arange(90) % 3 == 0).astype(int)
    inner = (
        rng.normal(size=(3, 90, 1)) + np.array([1.5, 0.8, -0.5])[:, None, None] * labels[:, None]
    )
    factors, loo_values = solve_stacking_weights(
        inner, ClassificationTarget(labels, 2), np.arange(90), np.ones(3)
    )
    loo_scores = np.einsum("mr,mrs->rs", loo_values, inner)
    weights = np.where(labels, 1 / 60, 1 / 120)
    centred = inner[:, :, 0] - (inner[:, :, 0] @ weights)[:, None]

    def compute_loss(beta, weights):
        ridge = PRIOR_SUBJECTS / 90 * (centred**2 @ np.where(labels, 1 / 60, 1 / 120)) @ beta**2
        return weights @ (2 * labels - 1 - beta @ centred) ** 2 + ridge

    def solve(weights):
        return minimize(compute_loss, np.ones(3), (weights,), bounds=[(0, None)] * 3, tol=1e-14).x

    np.testing.assert_allclose(factors, solve(weights), atol=1e-5)
    assert factors[2] == 0
    refits = [solve(weights * (np.arange(90) != j)) @ inner[:, j, 0] for j in range(90)]
    fixed = factors @ inner[:, :, 0]
    assert abs(loo_scores[:, 0] - refits).mean() < 0.15 * abs(fixed - refits).mean()


@pytest.mark.parametrize("seed", range(5))
def test_otsu_minimises_within_group_variance(seed):
    rng = np.random.default_rng(seed)
    scores = np.append(rng.normal(-1, 1, 30), rng.normal(2, 0.5, 12)).round(1)

    def compute_within_variance(cut):
        return sum(len(side) * side.var() for side in (scores[scores <= cut], scores[scores > cut]))

    best = min(map(compute_within_variance, np.unique(scores)[:-1]))
    assert compute_within_variance(compute_otsu_thresholds(scores[None])[0]) == pytest.approx(best)


def test_ensemble_weights_follow_the_metric_and_ties_follow_the_prior():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    noise, target = rng.normal(size=(2, 200, 1)), ClassificationTarget(labels, 2)

    def compute_first_share(inner):
        factors, _ = compute_ensemble_weights(inner, target, np.arange(200), np.array([2.0, 1.0]))
        return factors[0] / factors.sum()

    assert compute_first_share(noise + np.array([0.5, 2])[:, None, None] * labels[:, None]) < 0.02
    assert compute_first_share(noise[[0, 0]] + labels[:, None]) == pytest.approx(2 / 3)
