"""The table of paired comparisons: each gain, its interval and its verdict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from search.analysis.base import Row
from search.analysis.search_results import CombinedSearchResults, SearchResults, concat_tables
from search.config.study import EvaluationConfig, ReferenceConfig
from search.planning.grids import NO_EMBEDDING
from trials.families.custom import CustomFamily
from trials.inference.estimates import HELPS, UNDECIDED, GainEstimate
from trials.inference.intervals import (
    adjust_p_values_holm,
    compute_nadeau_bengio_p_value,
)
from trials.model_selection.selection import ENSEMBLE, SEARCH, Method
from trials.problem import Stratification


class _Comparison(NamedTuple):
    """The `method` of `results` against the method `baseline` of `other`."""

    results: SearchResults
    method: str
    other: SearchResults
    baseline: str
    is_main: bool = True  # conclusions rest on it, so it counts in the multiplicity correction


def build_comparisons_table(
    search_results: Sequence[SearchResults], evaluation: EvaluationConfig
) -> pd.DataFrame:
    """Return the gains over no embedding, custom estimators, parts and other feature sets.

    Each of those four sets of comparisons has its own multiplicity correction in each search.
    """
    nested = [results for results in search_results if not results.search.paper]
    comparison_sets = [
        *map(_pair_with_no_embedding, nested),
        *map(_pair_with_custom_estimators, nested),
        *map(_pair_with_parts, nested),
        *(_pair_with_feature_sets(results, nested, evaluation.reference) for results in nested),
    ]
    return concat_tables(
        _evaluate_comparisons(comparisons, evaluation.margin)
        for comparisons in comparison_sets
        if comparisons
    )


def _pair_with_no_embedding(results: SearchResults) -> list[_Comparison]:
    """Pair each method with its equivalent without an embedding. The ensembles are main."""
    if results.families in ([], [NO_EMBEDDING]):
        return []
    ensembles = _list_embedding_ensembles(results)
    return [
        _Comparison(results, name, results, baseline, is_main=name in ensembles)
        for name, method in results.methods.items()
        if method.family != NO_EMBEDDING
        if (baseline := replace(method, family=NO_EMBEDDING).name) in results.methods
    ]


def _pair_with_custom_estimators(results: SearchResults) -> list[_Comparison]:
    """Pair `ensemble` with each custom estimator, and each embedding with each custom learner."""
    blocks = results.problem.blocks
    if results.search.parts or len(results.problem.candidates) == 1:
        return []
    learners = dict.fromkeys(block.learner_grid.learner for block in blocks)
    families = dict.fromkeys(block.embedding.family for block in blocks)
    pairs = [
        (name, Method(NO_EMBEDDING, learner.name).name)
        for learner in learners
        if learner.is_custom
        for name in (ENSEMBLE, *_list_embedding_ensembles(results))
    ] + [
        (ENSEMBLE, Method(family.name, blended=True).name)
        for family in families
        if isinstance(family, CustomFamily)
        if len(results.candidate_pools[Method(blended=True)].families) > 1
    ]
    return [
        _Comparison(results, name, results, baseline)
        for name, baseline in pairs
        if baseline in results.methods
    ]


def _list_embedding_ensembles(results: SearchResults) -> list[str]:
    families = (embedding.family for embedding in results.problem.embeddings)
    names = {family.name for family in families if not family.fixed_learners} - {NO_EMBEDDING}
    methods = results.methods.items()
    return [name for name, method in methods if method.blended and method.family in names]


def _pair_with_parts(results: SearchResults) -> list[_Comparison]:
    parts = results.parts.values() if isinstance(results, CombinedSearchResults) else ()
    return [_Comparison(results, ENSEMBLE, part, ENSEMBLE) for part in parts]


def _pair_with_feature_sets(
    results: SearchResults, searches: Sequence[SearchResults], reference: ReferenceConfig
) -> list[_Comparison]:
    reference_set = reference.features or searches[0].search.features
    if results.search.features != reference_set or reference.method not in results.methods:
        return []
    return [
        _Comparison(results, reference.method, other, baseline)
        for other in searches
        if other.search.task is results.search.task and other is not results
        if not _is_part(results, other) and not _is_part(other, results)
        for baseline in _list_counterparts(other, results.methods[reference.method])
    ]


def _is_part(results: SearchResults, combined: SearchResults) -> bool:
    return any(part is results.search for part in combined.search.parts)


def _list_counterparts(results: SearchResults, reference: Method) -> list[str]:
    """Return the counterpart of `reference` or, for a set of fixed baselines, each of them."""
    if reference.blended or results.search.parts:
        return [ENSEMBLE]
    methods = results.methods.items()
    learners = {name: method.classifier for name, method in methods if method.classifier}
    is_search = results.families != [NO_EMBEDDING] and len(set(learners.values())) > 1
    return [SEARCH] if is_search or not learners else list(learners)


def _evaluate_comparisons(comparisons: Sequence[_Comparison], margin: float) -> pd.DataFrame:
    n_main = sum(comparison.is_main for comparison in comparisons)
    table = comparisons[0].results.build_table(
        [
            _compute_verdict(comparison, n_main if comparison.is_main else 1, margin)
            | _compute_secondary_tests(comparison)
            for comparison in comparisons
        ]
    )
    adjusted = adjust_p_values_holm(table["p_nadeau_bengio"].to_numpy())
    table.insert(table.columns.get_loc("p_nadeau_bengio") + 1, "p_holm", adjusted)
    return table


def _estimate_gain(
    comparison: _Comparison, n_main: int, within: Stratification | None
) -> GainEstimate:
    results, method, other, baseline, _ = comparison
    metric = results.target.metric
    difference = (
        results.get_estimates(method, within)[metric]
        - other.get_estimates(baseline, within)[metric]
    )
    n_comparable = results.analysis.count_comparable_subjects(within)
    gain = GainEstimate.from_difference(difference, n_comparable, n_main)
    held_out = results.get_held_out(method, "nested"), other.get_held_out(baseline, "nested")
    if any(map(results.analysis.is_degenerate, held_out)):
        return replace(gain, sampling_half_width=np.inf)
    return gain


def _compute_verdict(comparison: _Comparison, n_main: int, margin: float) -> Row:
    column = f"{comparison.results.target.metric}_gain"
    deciding_gain = _estimate_gain(comparison, n_main, within=None)
    gains, verdict = {column: deciding_gain}, deciding_gain.get_verdict(margin)
    for within in comparison.results.problem.stratifications:
        gain = gains[column + within.suffix] = _estimate_gain(comparison, n_main, within)
        if verdict == HELPS and not gain.low > 0:
            verdict, deciding_gain = UNDECIDED, gain
    row: Row = {
        "method": comparison.method,
        "baseline_features": comparison.other.search.features,
        "baseline": comparison.baseline,
    }
    for name, gain in gains.items():
        row |= {name: gain.value, f"{name}_low": gain.low, f"{name}_high": gain.high}
    n_required = (
        deciding_gain.estimate_required_subjects(margin) if verdict == UNDECIDED else np.nan
    )
    return row | {
        "verdict": verdict,
        "main": comparison.is_main,
        "people_to_decide": n_required,
        "beats": verdict == HELPS,
    }


def _compute_secondary_tests(comparison: _Comparison) -> Row:
    """Return the statistics that papers commonly report. None of them affects the verdict."""
    results, method, other, baseline, _ = comparison
    metric, secondary = results.target.metric, results.analysis.secondary_metric
    repeats_gain = p_value = np.nan
    if "repeats" in results.evaluations:
        differences = results.get_repeat_metrics(method) - other.get_repeat_metrics(baseline)
        gains = differences[metric].dropna()
        repeats_gain = gains.mean()
        p_value = compute_nadeau_bengio_p_value(gains.to_numpy(), results.test_train_ratio)
    pooled, pooled_baseline = results.get_pooled_metrics(method), other.get_pooled_metrics(baseline)
    return {
        f"{secondary}_gain": pooled[secondary] - pooled_baseline[secondary],
        f"repeats_{metric}_gain": repeats_gain,
        "p_nadeau_bengio": p_value,
    } | results.analysis.compute_paired_tests(method, other, baseline)
