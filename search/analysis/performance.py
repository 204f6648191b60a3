"""Tables of held-out performance: results, repeats, predictions, permutations and subgroups."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import pandas as pd

from search.analysis.base import METHOD_KEYS, Row
from search.analysis.search_results import SearchResults, concat_tables
from search.analysis.variables import bin_into_tertiles, classify_variable, get_site_variables
from search.cohort.model import Cohort
from search.cohort.names.inference import is_age
from search.config.messages import format_list
from trials.dataset import IntArray
from trials.inference.estimates import MetricEstimate
from trials.inference.intervals import (
    ALPHA,
    compute_nadeau_bengio_interval,
    compute_permutation_p_value,
)
from trials.model_selection.selection import ENSEMBLE, HeldOutScores
from trials.problem import ADJUSTED, WITHIN_SITES

MAX_SUBGROUP_LEVELS = 12
MAX_NAMED_VARIABLES = 100


def build_results_table(
    results: SearchResults, cohort: Cohort, permutations: pd.DataFrame
) -> pd.DataFrame:
    """Return one row for each evaluation and method of a search."""
    search = results.search
    shared = {
        "positive": search.task.classes[1] if len(search.task.classes) == 2 else None,
        "subjects": len(set(search.subjects)),
        "rows": len(search.rows),
        "optimistic": search.paper,
        "synthetic": cohort.synthetic,
    }
    rows = []
    for evaluation, purpose in results.evaluations.items():
        outer = str(search.outer) if purpose == "nested" else purpose
        summarize = _summarize_repeats if purpose == "repeats" else _summarize_pooled
        for name, method in results.methods.items():
            row = {"method": name, "evaluation": evaluation, "outer": outer} | asdict(method)
            row["empty_folds"] = results.get_held_out(name, purpose).empty_fraction
            row |= summarize(results, name)
            if purpose == "nested":
                row |= _test_against_chance(results, name, row, permutations)
            rows.append(shared | row)
    return results.build_table(rows)


def complete_results_table(
    table: pd.DataFrame, comparisons: pd.DataFrame, columns: Sequence[str]
) -> pd.DataFrame:
    """Order `table` by `columns`, and add those that need other rows: baseline and optimism."""
    table = table.reindex(
        columns=[*columns, *table.filter(regex=f"^site$|^adjusted_for$|{WITHIN_SITES}|{ADJUSTED}")]
    )
    keys = pd.MultiIndex.from_frame(table[METHOD_KEYS])
    is_nested = table["evaluation"] == "nested"
    if len(comparisons):
        same_set = comparisons[comparisons["baseline_features"] == comparisons["features"]]
        # The ensemble's main baselines are custom estimators, not the plain baseline.
        same_set = same_set[(same_set["method"] != ENSEMBLE) | ~same_set["main"].astype(bool)]
        beats = same_set.drop_duplicates(METHOD_KEYS).set_index(METHOD_KEYS)["beats"].reindex(keys)
        table["beats_baseline"] = pd.Series(beats.to_numpy()).where(is_nested)
    nested = table[is_nested].set_index(METHOD_KEYS).reindex(keys)
    for metric in columns:
        if (column := f"{metric}_optimism") in columns:
            table[column] = (table[metric] - nested[metric].to_numpy()).where(table["optimistic"])
    return table


def build_repeats_table(results: SearchResults) -> pd.DataFrame:
    """Return the metrics of each method in each repeat."""
    splits = [results.problem.splits[i] for i in results.search.get_split_indices("repeats")]
    return results.build_table(
        [
            {"method": method, "evaluation": evaluation, "split": splits[index].number, **metrics}
            for evaluation, purpose in results.evaluations.items()
            if purpose == "repeats"
            for method in results.methods
            for index, metrics in results.get_repeat_metrics(method).iterrows()
        ]
    )


def build_predictions_table(results: SearchResults, cohort: Cohort) -> pd.DataFrame:
    """Return one row for each held-out row of each evaluation, method and split."""
    tables = []
    for evaluation, purpose in results.evaluations.items():
        for method in results.methods:
            held_out = results.get_held_out(method, purpose)
            rows = results.search.rows[held_out.rows]
            columns = {
                "method": method,
                "evaluation": evaluation,
                "split": held_out.repeat_per_row([split.number for split in held_out.splits]),
                "id": cohort.ids[rows],
                **results.analysis.build_prediction_columns(held_out, cohort.subjects[rows]),
            }
            tables.append(results.build_table(columns))
    return concat_tables(tables)


def build_permutations_table(results: SearchResults) -> pd.DataFrame:
    """Return each method's nested metric under each permutation of the target."""
    indices, metric = results.search.get_split_indices("nested"), results.target.metric
    splits, methods = [results.problem.splits[index] for index in indices], list(results.methods)
    rows = []
    for permutation in range(1, results.search.n_permutations + 1):
        target = results.problem.permute_target(permutation)
        by_split = [results.select_candidates(methods, index, permutation) for index in indices]
        for method, selections in zip(methods, zip(*by_split, strict=True), strict=True):
            value = HeldOutScores(splits, selections).compute_pooled_metrics(target)[metric]
            rows.append({"method": method, "permutation": permutation, metric: value})
    return results.build_table(rows)


def build_subgroups_table(
    results: SearchResults, predictions: pd.DataFrame, cohort: Cohort
) -> pd.DataFrame:
    """Return the metrics of the nested `predictions` by category, age tertile and site."""
    nested = predictions[predictions["evaluation"] == "nested"]
    cohort_rows = pd.Index(cohort.ids).get_indexer(nested["id"])
    rows = []
    for variable, kind, levels in _list_subgroup_variables(cohort, cohort_rows):
        groups = nested.groupby(levels.array, observed=True, dropna=False)
        for level, members in groups if levels.nunique() > 1 else ():
            keys = {"variable": variable, "kind": kind, "level": level}
            sizes = {"subjects": members["subject"].nunique(), "rows": len(members)}
            rows.append(keys | sizes | results.analysis.summarize_subgroup(members))
    return results.build_table(rows)


def compute_metrics_with_intervals(
    results: SearchResults, held_out: HeldOutScores, estimates: dict[str, MetricEstimate]
) -> Row:
    """Return the pooled metrics and their 95% bounds, in the column order of results.csv."""
    row, analysis = held_out.compute_pooled_metrics(results.target), results.analysis
    for metric in analysis.interval_metrics:
        bounds = analysis.compute_bounds(held_out, metric, estimates[metric])
        row[f"{metric}_low"], row[f"{metric}_high"] = bounds
    return {column: row[column] for column in sorted(row, key=analysis.result_columns.index)}


def _list_subgroup_variables(
    cohort: Cohort, rows: IntArray
) -> Iterator[tuple[str, str, pd.Series]]:
    """Yield each variable's name, its kind, and its level in each of `rows`."""
    sites = get_site_variables(cohort)
    for name in dict.fromkeys((*cohort.descriptive_columns, *cohort.inferred_age_columns)):
        kind, values = classify_variable(cohort.table[name], rows)
        if kind == "number" and is_age(name):
            yield name, "age", bin_into_tertiles(values.iloc[rows])
        elif kind == "category" and name not in sites and values.nunique() <= MAX_SUBGROUP_LEVELS:
            yield name, kind, values.iloc[rows].astype("category")
    for name, values in sites.items():
        yield name, "site", values.iloc[rows].astype("category")


def _summarize_pooled(results: SearchResults, method: str) -> Row:
    held_out, metric = results.get_held_out(method, results.purpose), results.target.metric
    row = compute_metrics_with_intervals(results, held_out, results.get_estimates(method))
    row |= results.analysis.compute_pooled_columns(method)
    if results.problem.sites is not None:
        row["site"] = results.search.site
    if results.problem.nuisance is not None:
        row["adjusted_for"] = format_list(results.problem.nuisance.names, MAX_NAMED_VARIABLES)
    for within in results.problem.stratifications:
        estimate, column = results.get_estimates(method, within)[metric], metric + within.suffix
        low, high = results.analysis.compute_bounds(held_out, metric, estimate)
        if pd.notna(value := estimate.value):
            # A few comparable subjects can all agree by chance, and so show no variance.
            step = 2 / results.analysis.count_comparable_subjects(within)
            low, high = min(low, value - step), max(high, value + step)
            low, high = results.analysis.widen_interval(metric, value, low, high)
        row |= {column: estimate.value, f"{column}_low": low, f"{column}_high": high}
    return row


def _summarize_repeats(results: SearchResults, method: str) -> Row:
    """Average over the repeats in which a metric is defined: it needs a model and varied rows."""
    metrics, analysis = results.get_repeat_metrics(method), results.analysis
    row = metrics.mean().to_dict() | metrics.std().add_suffix("_sd").to_dict()
    for metric in analysis.interval_metrics:
        values = metrics[metric].dropna().to_numpy()
        if len(values) and analysis.is_degenerate(results.get_held_out(method, "repeats")):
            row[f"{metric}_low"], row[f"{metric}_high"] = 0.0, 1.0
        elif len(values) > 1:
            interval = compute_nadeau_bengio_interval(values, results.test_train_ratio)
            bounds = analysis.widen_interval(metric, row[metric], *interval)
            row[f"{metric}_low"], row[f"{metric}_high"] = bounds
    return row


def _test_against_chance(
    results: SearchResults, method: str, row: Row, permutations: pd.DataFrame
) -> Row:
    """Return `better_than_chance` and, if a test applies to `method` itself, its p-value.

    The association test covers the search as a whole, so without `permutations` a single family
    also needs an interval above chance. So does any method at held-out sites: permutations also
    detect effects that are specific to each site, and only the interval is about new sites.
    """
    metric, chance = results.target.metric, results.target.chance
    columns = [metric, *(metric + within.suffix for within in results.problem.stratifications)]
    if len(permutations):
        null_values = permutations[metric][permutations["method"] == method]
        p_value = compute_permutation_p_value(row[metric], null_values)
    elif results.methods[method].family is None:
        p_value = results.association_p_value
    else:
        is_above = all(row[f"{column}_low"] > chance for column in columns)
        return {"better_than_chance": is_above and results.association_p_value <= ALPHA}
    is_above = all(row[column] > chance for column in columns) and row["empty_folds"] <= 0.5
    if results.search.outer == "site":
        is_above = is_above and row[f"{columns[-1]}_low"] > chance
    return {"permutation_p": p_value, "better_than_chance": is_above and p_value <= ALPHA}
