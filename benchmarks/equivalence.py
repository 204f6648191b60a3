"""Check that small studies give the same results as a reference script in scikit-learn.

Usage: equivalence.py [classification] [regression] (default: both).

Every candidate's inner metric and held-out scores are compared in every split, then each method's
best candidates and nested metric. The reference takes only the folds, the grid and the tie-breaking
order from the study. It learns PGDM's metric with SciPy's L-BFGS-B; random pair constraints are
excluded, because only neurofold can draw them. Trees are randomised, so their tolerance comes from
the variation between scikit-learn's seeds.
"""

import sys
import time
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from harness import (
    CORES,
    GENERATED,
    MISSED,
    create_temporary_directory,
    generate_table,
    select_cases,
    time_study,
    write_study,
)
from joblib import Parallel, delayed
from peer_estimators import PeerLearner, compute_coordinates, disable_validation, get_test_indices
from peer_runtime import load_run_results
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.preprocessing import StandardScaler

from trials.model_selection.splits import assign_folds

GRID = {"neighbors": [7, 12], "dimensions": [2, 4]}
EMBEDDINGS = {
    "none": {},
    "pca": {"dimensions": [2, 4]},
    "lle": GRID,
    "isomap": GRID,
    "pgdm_isomap": {
        "constraints": [{"kind": "all"}, {"kind": "local", "neighbors": 4}],
        "shrinkage": [0.2],
        "neighbors": [9],
        "dimensions": [2, 4],
    },
    "normal_scores": {},
    "kernel": {},
}
LEARNER_GRIDS = {
    "classification": {
        "lda": {"shrinkage": [0.1, 0.9]},
        "elastic_net": {"C": [0.3, 1], "l1_ratio": [0, 0.5]},
        "svm": {"C": [0.01, 1]},
    },
    "regression": {"ridge": {"alpha": [1, 30]}, "elastic_net": {"alpha": [0.03, 0.3]}},
}
# For an AUC or R², and for a score in standard deviations. One swapped pair moves an AUC by 0.004.
METRIC_TOLERANCE, SCORE_TOLERANCE = 1e-4, 1e-3
N_FOREST_SEEDS = 3
N_CROSS_FITS = 5
NO_FOLD = -1  # the `hidden_fold` of an embedding that uses every label


class ReferenceResults(NamedTuple):
    inner_metrics: np.ndarray  # (n_splits, n_candidates), NaN if screened out
    scores: tuple[np.ndarray, ...]  # for each split, (n_candidates, n_test)


def is_regression(y) -> bool:
    return y.dtype.kind == "f"


def learn_pgdm_weights(rows, labels, params):
    """Return the feature weights that minimise Σ_similar d² − log Σ_dissimilar d, after shrinkage.

    Rows with the label −1 are ignored.
    """
    rows, labels = rows[labels >= 0], labels[labels >= 0]
    squared_differences, is_same_class = (rows[:, None] - rows) ** 2, labels[:, None] == labels

    def select_pairs(mask):
        if params.constraints.kind == "local":
            distances = np.where(mask, squared_differences.sum(axis=2), np.inf)
            is_neighbor = distances.argsort().argsort() < params.constraints.neighbors
            mask = mask & (is_neighbor | is_neighbor.T)
        return squared_differences[np.triu(mask, 1)]

    within = select_pairs(is_same_class & ~np.eye(len(rows), dtype=bool)).sum(axis=0)
    between = select_pairs(~is_same_class) / within

    def compute_loss_and_gradient(u):
        distances = np.sqrt(between @ u + 1e-18)
        return u.sum() - np.log(distances.sum()), 1 - 0.5 / distances @ between / distances.sum()

    solution = minimize(
        compute_loss_and_gradient,
        np.full(len(within), 0.5 / len(within)),
        jac=True,
        bounds=[(0, None)] * len(within),
        options={"ftol": 0, "gtol": 1e-10},
    )
    weights, variances = solution.x / within, rows.var(axis=0)
    weights *= variances.sum() / (weights @ variances)
    return (1 - params.shrinkage) * weights + params.shrinkage


def get_supervision_labels(y, is_hidden):
    """Return the classes, or 0 and 1 for the outer tertiles of a regression target; else −1."""
    if is_regression(y):
        low, high = np.quantile(y[~is_hidden], [1 / 3, 2 / 3])
        y = np.select([y <= low, y >= high], [0, 1], -1)
    return np.where(is_hidden, -1, y)


def evaluate_split(problem, split, X, seed):
    """Return (inner metrics, held-out scores) of all candidates, before and after PGDM's vote."""
    scaler, target = StandardScaler().fit(X[split.train]), problem.target.take(split.train)
    train, test = scaler.transform(X[split.train]), scaler.transform(X[get_test_indices(split)])
    y, rows, subjects = target.values, np.arange(len(train)), problem.dataset.subjects[split.train]
    cross_fit_folds = assign_folds(subjects, target.strata, N_CROSS_FITS, problem.protocol.seed)

    @cache
    def get_coordinates(embedding, hidden_fold):
        if not embedding.family.uses_labels:
            return compute_coordinates(embedding, train, test)
        labels = get_supervision_labels(y, cross_fit_folds == hidden_fold)
        feature_scales = np.sqrt(learn_pgdm_weights(train, labels, embedding.hyperparameters))
        return compute_coordinates(embedding, train * feature_scales, test * feature_scales)

    def compute_block_scores(block, n_dimensions):
        @cache
        def get_peer(hidden_fold):
            coordinates = get_coordinates(block.embedding, hidden_fold)[:, :n_dimensions]
            return PeerLearner(block.learner_grid, coordinates, y, exact=True)

        if block.learner_grid.learner.name == "extra_trees":
            return get_peer(NO_FOLD).compute_forest_scores(seed)
        folds = cross_fit_folds if block.embedding.family.uses_labels else np.full(len(y), NO_FOLD)
        inner = [get_peer(folds[row]).compute_scores(np.delete(rows, row), [row]) for row in rows]
        held_out = get_peer(NO_FOLD).compute_scores(rows, len(y) + np.arange(len(test)))
        return np.hstack([*inner, held_out])

    scores = [
        compute_block_scores(block, n_dimensions)
        for block in problem.blocks
        for n_dimensions in block.embedding.dimensions
    ]
    inner, held_out = np.hsplit(np.vstack(scores)[:, :, 0], [len(y)])
    held_out = held_out[:, : len(split.test)]
    voted = apply_metric_vote(problem.candidates, inner, train, y, cross_fit_folds)
    return score_candidates(inner, held_out, y), score_candidates(voted, held_out, y)


def apply_metric_vote(candidates, inner, train, y, cross_fit_folds):
    """Return `inner`, with NaN for the PGDM metrics that a nearest-neighbour vote screens out.

    In each fold, the best metric takes the scores of the metric that is best without that fold,
    according to a first-order approximation.
    """
    indices_by_metric = {}
    for index, candidate in enumerate(candidates):
        if candidate.embedding.family.learns_metric:
            indices_by_metric.setdefault(candidate.embedding.hyperparameters, []).append(index)
    if not indices_by_metric:
        return inner
    test_masks = cross_fit_folds == np.arange(N_CROSS_FITS)[:, None]
    votes = np.zeros((len(indices_by_metric), len(y)))
    for (params, vote), is_test in product(zip(indices_by_metric, votes, strict=True), test_masks):
        labels, y_train = get_supervision_labels(y, is_test), y[~is_test]
        rows = train * np.sqrt(learn_pgdm_weights(train, labels, params))
        squared_distances = cdist(rows[is_test], rows[~is_test], "sqeuclidean")
        weights = (squared_distances.mean(axis=1, keepdims=True) - squared_distances).clip(0)
        weights /= 1 if is_regression(y) else np.bincount(y_train)[y_train]
        center = y_train.mean() if is_regression(y) else 0.5
        vote[is_test] = weights @ (y_train - center) / weights.sum(axis=1)
    if is_regression(y):
        row_metrics = -((votes - y + y.mean()) ** 2) / len(y)
        metrics = row_metrics.mean(axis=1)
        influence = (row_metrics - metrics[:, None]) / len(y)
    else:
        concordance = np.sign(votes[:, :, None] - votes[:, None]) * (y[:, None] - y) / 2 + 0.5
        is_mixed_pair = np.broadcast_to(y[:, None] != y, concordance.shape)
        row_metrics = np.average(concordance, axis=2, weights=is_mixed_pair)
        metrics = row_metrics[:, y == 1].mean(axis=1)
        influence = (row_metrics - metrics[:, None]) / np.bincount(y)[y]
    voted, groups = inner.copy(), list(indices_by_metric.values())
    for group in groups:
        voted[group] = np.nan
    best_group = groups[metrics.round(12).argmax()]
    for is_test in test_masks:
        fold_group = groups[(metrics - influence[:, is_test].sum(axis=1)).round(12).argmax()]
        voted[np.ix_(best_group, is_test)] = inner[np.ix_(fold_group, is_test)]
    return voted


def score_candidates(inner, held_out, y):
    """Return the inner metrics, (n_candidates,), and `held_out` scaled as in a study."""
    is_skipped, inner = np.isnan(inner).any(axis=1), np.nan_to_num(inner)
    if is_regression(y):
        metrics = [r2_score(y - y.mean(), scores) for scores in inner]
    else:
        metrics = [roc_auc_score(y, scores) for scores in inner]
        std = inner.std(axis=1, keepdims=True)
        held_out = held_out / np.where(std > 1e-8, std, np.inf)
    return np.where(is_skipped, np.nan, metrics), held_out


def run_reference(problem, X, seed=0) -> list[ReferenceResults]:
    """Return the reference results of all splits, before and after PGDM's vote."""

    def evaluate(split):
        with disable_validation():
            return evaluate_split(problem, split, X, seed)

    by_split = Parallel(CORES)(map(delayed(evaluate), problem.splits))
    variants = (zip(*variant, strict=True) for variant in zip(*by_split, strict=True))
    return [ReferenceResults(np.array(metrics), scores) for metrics, scores in variants]


def apply_screening(candidates, metrics):
    """Return `metrics`, (n_splits, n_candidates), with NaN for the candidates that are not solved.

    In a family with dimensions, later learners run only at the first learner's best embedding and
    dimension count. In other families, C is increased until the metric has decreased.
    """
    metrics, paths = metrics.copy(), {}
    for index, candidate in enumerate(candidates):
        params = dict(candidate.hyperparameters)
        if "C" in params and not candidate.embedding.family.has_dimensions:
            C = params.pop("C")
            paths.setdefault((candidate.family, candidate.learner, *params.values()), {})[C] = index
    for path in paths.values():
        indices = [path[C] for C in sorted(path)]
        has_decreased = (np.diff(metrics[:, indices].round(12)) < 0).cumsum(axis=1)[:, :-1] > 0
        metrics[:, indices[2:]] = np.where(has_decreased, np.nan, metrics[:, indices[2:]])
    for family in {c.family for c in candidates if c.embedding.family.has_dimensions}:
        members = [index for index, c in enumerate(candidates) if c.family == family]
        first_learner = candidates[members[0]].learner
        first_stage = [index for index in members if candidates[index].learner is first_learner]
        for row in metrics:
            solved = (index for index in first_stage if not np.isnan(row[index]))
            best = candidates[
                min(solved, key=lambda i: (-row[i].round(12), candidates[i].dimensions))
            ]
            for index in set(members) - set(first_stage):
                candidate = candidates[index]
                if (candidate.embedding, candidate.dimensions) != (best.embedding, best.dimensions):
                    row[index] = np.nan
    return metrics


def compute_nested_metric(results, scores, best_candidates):
    """Return the pooled AUC or R² of each nested split's best candidate."""
    y, y_true, y_predicted = results.target.values, [], []
    for index in results.search.get_split_indices("nested"):
        split = results.problem.splits[index]
        offset = y[split.train].mean() if is_regression(y) else 0
        y_true += list(y[split.test])
        y_predicted += list(scores[index][best_candidates[index]] + offset)
    return (r2_score if is_regression(y) else roc_auc_score)(y_true, y_predicted)


def report_errors(label, errors, tolerance):
    n_failed = np.count_nonzero(~(np.abs(errors) <= tolerance))  # NaN counts as a failure
    verdict = f"{MISSED} by {n_failed}" if n_failed else "met"
    print(
        f"  {np.size(errors):,} {label}: maximum error {np.abs(errors).max():.2g} "
        f"(target ≤ {tolerance:.2g}: {verdict})"
    )


def compare_results(results, reference: ReferenceResults) -> None:
    candidates, (expected, scores) = results.problem.candidates, reference
    splits = range(len(expected))
    actual = np.array([results.get_split_results(split).inner_metric for split in splits])
    is_solved = ~(np.isnan(actual) & np.isnan(expected))
    report_errors("inner metrics", (actual - expected)[is_solved], METRIC_TOLERANCE)
    score_errors = np.concatenate(
        [
            (results.get_split_results(split).scores[..., 0] - scores[split])[
                is_solved[split]
            ].ravel()
            for split in splits
        ]
    )
    report_errors("held-out scores", score_errors / results.target.score_unit, SCORE_TOLERANCE)
    by_complexity = sorted(range(len(candidates)), key=lambda i: candidates[i].get_complexity())
    matches, nested_metrics = [], {}
    for name, method in results.methods.items():
        if method.blended:
            continue
        eligible = [
            index
            for index in by_complexity
            if method.family in (None, candidates[index].family)
            and method.classifier in (None, candidates[index].learner.name)
        ]
        best = np.take(eligible, np.nanargmax(expected[:, eligible].round(12), axis=1))
        matches += [results.select_candidates([name], s)[0].members[0] == best[s] for s in splits]
        nested_metrics[name] = (
            results.get_pooled_metrics(name)[results.target.metric],
            compute_nested_metric(results, scores, best),
        )
    verdict = "" if all(matches) else f" ({MISSED})"
    print(f"  {sum(matches)} of {len(matches)} best candidates agree{verdict}")
    report_errors("nested metrics", np.diff(list(nested_metrics.values())), METRIC_TOLERANCE)
    print("  nested metric of `search`: {:.6f}, reference {:.6f}".format(*nested_metrics["search"]))


def compare_trees(results, X) -> None:
    """Compare the inner metric of each split, and the nested metric, of a single forest."""
    splits = range(len(results.problem.splits))
    runs = [run_reference(results.problem, X, seed)[0] for seed in range(N_FOREST_SEEDS)]
    expected = np.array(
        [
            [*metrics[:, 0], compute_nested_metric(results, scores, [0] * len(splits))]
            for metrics, scores in runs
        ]
    )
    actual = [results.get_split_results(split).inner_metric[0] for split in splits]
    actual.append(results.get_pooled_metrics("search")[results.target.metric])
    # Four standard deviations of the difference between one seed and the mean of the others.
    tolerance = 4 * np.sqrt(expected.var(axis=0, ddof=1).mean() * (1 + 1 / N_FOREST_SEEDS))
    report_errors("inner and nested metrics", actual - expected.mean(axis=0), tolerance)


def check_equivalence(target_type: str) -> None:
    table, data = generate_table((20, 20), 8, effect=0.9), GENERATED
    if target_type == "regression":
        noise = np.random.default_rng(0).normal(size=len(table))
        table["dx"] = (70 + 3 * (table["m0"] - table["m3"] + noise)).round(3)
        data = data | {"continuous": True}
    full_space = {"embeddings": EMBEDDINGS, "classifiers": LEARNER_GRIDS[target_type]}
    spaces = {
        "full": full_space,
        "screened": full_space | {"screen": True},
        "trees": {"embeddings": "trees"},
    }
    feature_sets = {name: {"columns": ["m*"], "space": space} for name, space in spaces.items()}
    study = {
        "data": data | {"features": feature_sets},
        "evaluation": {"outer": 4, "repeats": 0, "baseline": False, "importance": False},
    }
    with create_temporary_directory() as directory:
        run = time_study(write_study(directory, study, table), "--no-mlflow")
        results = {
            search.features: load_run_results(run, index)
            for index, search in enumerate(run.plan.searches)
        }
    ids = run.plan.cohort.ids[results["full"].search.rows]
    X, start = table.set_index("id").loc[ids].filter(regex="^m").to_numpy(), time.perf_counter()
    full, voted = run_reference(results["full"].problem, X)
    n_splits, n_candidates = full.inner_metrics.shape
    print(f"{target_type}: 40 × 8, {n_candidates} candidates, {n_splits} splits, leave-one-out")
    compare_results(results["full"], full)
    print("With screening")
    screened = apply_screening(results["screened"].problem.candidates, voted.inner_metrics)
    compare_results(results["screened"], ReferenceResults(screened, voted.scores))
    print("Trees")
    compare_trees(results["trees"], X)
    reference_seconds = time.perf_counter() - start
    print(f"(the study took {run.seconds:.0f} s, the reference {reference_seconds:.0f} s)")


if __name__ == "__main__":
    for target_type in select_cases(LEARNER_GRIDS, sys.argv[1:]):
        check_equivalence(target_type)
