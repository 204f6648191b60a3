"""Inspect what a search selected: candidates, weights, dimensions and feature importance.

Importance and metric weights need refitted models, so their jobs form a second round of trials.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from search.analysis.performance import compute_metrics_with_intervals
from search.analysis.search_results import SearchResults, concat_tables
from search.execution import Job
from search.planning.cost import CostModel
from search.planning.digests import compute_digest
from search.planning.grids import describe_candidate
from search.planning.splits import select_importance_splits
from search.storage.directory import StoredArrays
from trials.dataset import FloatArray
from trials.inference.intervals import Z_95
from trials.model_selection.refit import InspectionTask
from trials.model_selection.selection import ENSEMBLE, SEARCH, CandidatePool, HeldOutScores, Method
from trials.model_selection.splits import SplitPurpose, SubjectIndex
from trials.preprocessing import fit_preprocessor


def build_candidates_table(results: SearchResults) -> pd.DataFrame:
    """Return one row per candidate. Inner metrics drive selection, so they are optimistic."""
    candidates, metric = results.problem.candidates, results.target.metric
    folds = list(map(results.get_split_results, results.search.get_split_indices("nested")))
    inner_metrics = pd.DataFrame([fold.inner_metric for fold in folds])
    n_failed = np.sum([fold.failed for fold in folds], axis=0)
    n_screened_out = np.sum([fold.screened_out for fold in folds], axis=0)

    def sum_shares(*methods: str) -> FloatArray:
        selections = [
            s for name in methods for s in results.get_held_out(name, "nested").selections
        ]
        members = np.concatenate([selection.members for selection in selections])
        shares = np.concatenate([selection.shares for selection in selections])
        return np.bincount(members, shares, len(candidates))

    names = results.build_table(
        {
            "candidate": range(len(candidates)),
            "embedding": [candidate.family for candidate in candidates],
            "classifier": [candidate.learner.name for candidate in candidates],
        }
    )
    hyperparameters = pd.DataFrame(list(map(describe_candidate, candidates)), dtype=object)
    statistics = {
        f"inner_{metric}": inner_metrics.mean(),
        f"inner_{metric}_sd": inner_metrics.std(),
        "wins": sum_shares(SEARCH).astype(int),
        "family_wins": sum_shares(*results.families).astype(int),
        "ensemble_weight": sum_shares(ENSEMBLE) / len(folds),
        "searched": [candidate.embedding.searched for candidate in candidates],
        "impossible_folds": inner_metrics.isna().sum() - n_failed - n_screened_out,
        "screened_out_folds": n_screened_out,
        "failed_folds": results.failure_counts,
        "bridged_folds": np.sum([fold.n_bridges > 0 for fold in folds], axis=0),
    }
    return pd.concat([names, hyperparameters, pd.DataFrame(statistics)], axis=1)


def build_weights_table(results: SearchResults) -> pd.DataFrame:
    """Return the ensemble weight of each family or, of a combined set's components."""
    names = results.search.component_names or [
        name
        for name in results.candidate_pools[Method(blended=True)].families
        if name in results.families
    ]

    def get_shares(purpose: SplitPurpose) -> pd.DataFrame:
        rows = [
            {name: component.share for name, component in selection.components.items()}
            for selection in results.get_held_out(ENSEMBLE, purpose).selections
        ]
        return pd.DataFrame(rows).reindex(columns=names).fillna(0)

    nested = get_shares("nested")
    return results.build_table(
        {
            "part": names,
            "weight": nested.mean().to_numpy(),
            "weight_sd": nested.std().to_numpy(),
            "final_weight": get_shares("final").iloc[0].to_numpy(),
        }
    )


def build_winners_table(results: SearchResults) -> pd.DataFrame:
    """Return the best candidate of each single-candidate method in each split."""
    rows = []
    for purpose in (*results.evaluations.values(), "final"):
        splits = results.search.get_split_indices(purpose)
        for name in (name for name, method in results.methods.items() if not method.blended):
            selections = results.get_held_out(name, purpose).selections
            for split, selection in zip(splits, selections, strict=True):
                inner_metrics = results.get_split_results(split).inner_metric
                rows += [
                    {
                        "method": name,
                        "evaluation": purpose,
                        "split": results.problem.splits[split].number,
                        "candidate": candidate,
                        f"inner_{results.target.metric}": inner_metrics[candidate],
                    }
                    for candidate in selection.members
                ]
    return results.build_table(rows)


def build_dimensions_table(results: SearchResults) -> pd.DataFrame:
    """Return the repeats' performance for each family and d, with all else tuned per repeat."""
    splits, candidates = results.search.get_split_indices("repeats"), results.problem.candidates
    rows = []
    for method in map(Method, results.families if splits else ()):
        pool = results.candidate_pools[method]
        family = candidates[pool.candidates[0]].embedding.family
        dimensions = np.array([candidates[index].dimensions for index in pool.candidates])
        for n_dimensions in () if family.fixed_learners else np.unique(dimensions):
            subset = CandidatePool(pool.candidates[dimensions == n_dimensions], pool.blocks)
            selections = [results.get_selector(split).select(method, subset) for split in splits]
            held_out = HeldOutScores([results.problem.splits[i] for i in splits], selections)
            if held_out.is_complete:
                keys = {
                    "method": method.name,
                    "dimensions": n_dimensions if family.has_dimensions else None,
                }
                rows += [keys | row for row in results.analysis.summarize_repeats(held_out)]
    return results.build_table(rows)


def build_learning_curve_table(results: SearchResults) -> pd.DataFrame:
    """Return each method's nested metrics at each fraction of the training subjects."""
    splits, subjects = results.problem.splits, results.problem.dataset.subjects
    fractions = sorted({split.train_fraction for split in splits if split.purpose == "learning"})
    rows = []
    for fraction in [*fractions, 1.0] if fractions else []:
        purpose: SplitPurpose = "learning" if fraction < 1 else "nested"
        indices = results.search.get_split_indices(purpose, fraction)
        n_subjects = round(np.mean([len(np.unique(subjects[splits[i].train])) for i in indices]))
        for method in results.methods:
            held_out = results.evaluate_method(method, indices)
            row = {"method": method, "share": fraction, "training_subjects": n_subjects}
            if fraction == 1 or held_out.is_complete:
                estimates = results.estimate_metrics(held_out)
                row |= compute_metrics_with_intervals(results, held_out, estimates)
            rows.append(row)
    return results.build_table(rows)


def list_inspection_jobs(results: SearchResults) -> Iterator[Job]:
    """Yield the jobs whose results the importance and metric weight tables read."""
    yield from _list_importance_jobs(results)
    for family in _list_metric_families(results):
        yield from _list_metric_jobs(results, family)


def build_importance_table(
    results: SearchResults, stored: Mapping[str, StoredArrays]
) -> pd.DataFrame:
    """Return each feature's class-balanced mean loss increase, with its error over subjects."""
    jobs = list(_list_importance_jobs(results))
    if not jobs:
        return pd.DataFrame()
    splits, tasks = results.problem.splits, (job.payload for job in jobs)
    rows = np.concatenate([splits[task.model.split].test[[*task.test_indices]] for task in tasks])
    labels = results.target.class_indices[rows]
    subjects = SubjectIndex.from_rows(results.problem.dataset.subjects[rows], labels)
    increases = pd.DataFrame(np.concatenate([stored[job.key[0]][0] for job in jobs]))
    by_class = increases.groupby(subjects.row_subjects).mean().groupby(subjects.strata)
    mean = by_class.mean().mean()
    standard_error = np.sqrt((by_class.sem() ** 2).sum()) / by_class.ngroups
    columns = {
        "feature": results.search.layout.features,
        "importance": mean,
        "importance_se": standard_error,
        "importance_low": mean - Z_95 * standard_error,
        "importance_high": mean + Z_95 * standard_error,
        "effect": _compute_effects(results),
    }
    return results.build_table(columns).sort_values("importance", ascending=False, kind="stable")


def build_metric_weights_table(
    results: SearchResults, stored: Mapping[str, StoredArrays]
) -> pd.DataFrame:
    """Return each feature's weight in the learned metrics, summarized over the refits."""
    tables = []
    for family in _list_metric_families(results):
        if fits := [stored[job.key[0]][0] for job in _list_metric_jobs(results, family)]:
            weights = pd.DataFrame(np.concatenate(fits))
            table = results.build_table(
                {
                    "method": family,
                    "feature": results.search.layout.features,
                    "weight": weights.mean(),
                    "weight_sd": weights.std(),
                    "selected": weights.gt(weights.min(axis=1) + 1e-9, axis=0).mean(),
                    "fits": len(weights),
                }
            )
            tables.append(table.sort_values("weight", ascending=False, kind="stable"))
    return concat_tables(tables)


def _compute_effects(results: SearchResults) -> FloatArray:
    """Return signed effect sizes, shape (n_features,), since importance has no direction.

    They use each subject's first row after the study's corrections, and are NaN for categories.
    """
    dataset = results.problem.dataset
    preprocessor = fit_preprocessor(dataset.feature_data)
    subjects = SubjectIndex.from_rows(dataset.subjects, dataset.strata)
    first_rows = np.unique(subjects.row_subjects, return_index=True)[1]
    values = preprocessor.transform(dataset.feature_data)[first_rows]
    with np.errstate(all="ignore"):
        effects = results.analysis.compute_effects(values, results.target.values[first_rows])
    sources, is_category = preprocessor.source_columns, dataset.feature_data.features.is_category
    is_defined = ~is_category[sources] & np.isfinite(effects)
    by_feature = np.full(len(is_category), np.nan)
    by_feature[sources[is_defined]] = effects[is_defined]
    return by_feature


def _list_importance_jobs(results: SearchResults) -> Iterator[Job]:
    splits = select_importance_splits(results.search)
    calibration = results.fit_calibration(ENSEMBLE) if splits else 0.0
    for split, test_indices, n_donors in splits:
        (selection,) = results.select_candidates([ENSEMBLE], split)
        if len(selection.members):
            model = results.build_model_spec(selection, split, calibration)
            task = InspectionTask("importance", model, test_indices, n_donors)
            yield _build_job(results, ENSEMBLE, task)


def _list_metric_jobs(results: SearchResults, family: str) -> Iterator[Job]:
    """Prefer the repeats: leave-one-out folds are too similar to reveal unstable weights."""
    search = results.search
    for split in search.get_split_indices("repeats") or search.get_split_indices("nested"):
        (selection,) = results.select_candidates([family], split)
        if len(selection.members):
            model = results.build_model_spec(selection, split, 0.0)
            yield _build_job(results, family, InspectionTask("metric", model))


def _list_metric_families(results: SearchResults) -> list[str]:
    families = (embedding.family for embedding in results.problem.embeddings)
    names = {family.name for family in families if family.learns_metric}
    return [name for name in results.families if name in names]


def _build_job(results: SearchResults, method: str, task: InspectionTask) -> Job:
    problem, search, model = results.problem, results.search, task.model
    blocks = problem.block_indices[list(model.members)]
    # The key identifies a member by its block and its index there, which survive a larger space.
    indices_in_block = model.members - problem.block_indices.searchsorted(blocks)
    members = [[search.block_keys[block] for block in blocks], indices_in_block]
    digest = compute_digest(
        [members, model.weights, model.offset, model.calibration, task.test_indices, task.n_donors]
    )
    key = f"{search.split_keys[model.split]}/{task.kind}/{digest}"
    split = problem.splits[model.split]
    embeddings = {problem.blocks[block].embedding for block in blocks}
    n_cases = len(task.test_indices) * task.n_donors
    seconds = CostModel(problem).estimate_refit_seconds(split, embeddings, n_cases)
    config = {"split": split.name, "family": method, "about": task.kind}
    return Job((key,), seconds, key, config, task)
