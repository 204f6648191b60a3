"""Describe a finished search's verdicts, in the same words for the terminal, report and MLflow."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from search.config.data import CONFOUNDS_SET
from search.config.messages import format_list
from search.wording.formatting import (
    EVALUATION_TITLES,
    METRIC_TITLES,
    MISSING_MARK,
    capitalize_first,
    format_estimate,
    format_number,
)
from trials.families import FAMILIES
from trials.inference.estimates import HELPS, NO_USEFUL_GAIN
from trials.inference.intervals import ALPHA
from trials.model_selection.selection import ENSEMBLE
from trials.problem import ADJUSTED, WITHIN_SITES
from trials.targets import TARGET_TYPES

if TYPE_CHECKING:
    from search.report.view import SearchView
    from search.storage.directory import SearchRecord
    from search.storage.results import Results


def select_search_rows(table: pd.DataFrame, search: SearchRecord) -> pd.DataFrame:
    """Return the rows of `table` with the task and feature set of `search`."""
    if not len(table):
        return table
    return table[(table["task"] == search.task) & (table["features"] == search.features)]


def get_headline_row(results: Results, search: SearchRecord) -> pd.Series:
    """Return the row of results.csv with the nested estimate of the primary method."""
    rows = select_search_rows(results.results, search)
    is_primary = rows["method"] == results.manifest.primary_method
    return rows[is_primary & (rows["evaluation"] == "nested")].iloc[0]


def describe_verdicts(results: Results, search: SearchRecord) -> list[str]:
    """Return the sentences on chance, followed by those on gains."""
    return [*describe_chance_verdict(results, search), *describe_gains(results, search)]


def describe_chance_verdict(results: Results, search: SearchRecord) -> Iterator[str]:
    """Yield whether the primary method beats chance, then its adjusted and per-class results."""
    row, metric = get_headline_row(results, search), search.metric
    method, title, p_value = row["method"], METRIC_TITLES[metric], row["permutation_p"]
    chance = TARGET_TYPES[search.target_type].chance
    evidence = "" if pd.isna(p_value) else f" (permutation p = {p_value:.2g})"
    # Without `permutations`, the p-value tests the features' association, not the model.
    tests_model = pd.isna(p_value) or results.study.evaluation.permutations
    if search.parts and not len(select_search_rows(results.permutations, search)):
        tests_model = pd.isna(p_value)
    is_above_chance = row[f"{metric}_low"] > chance
    scope = ""
    if search.outer == "site":
        scope = " at new sites"
    elif pd.notna(row.get("adjusted_for")) and is_above_chance:
        scope = f" at equal {row['adjusted_for']}"
    elif search.site and is_above_chance:
        scope = " within sites"
    if row["better_than_chance"] and (tests_model or is_above_chance):
        yield f"The {method} is better than chance{evidence}."
    elif (not tests_model or search.outer == "site") and p_value <= ALPHA:
        yield (
            f"The features carry a signal{evidence}, but the {method}'s own {title} is not shown "
            f"to be above {chance:g}{scope}."
        )
    else:
        yield f"The {method} is not shown to be better than chance{evidence}."
    if row.get("empty_folds", 0) > 0.5:
        yield (
            f"In {row['empty_folds']:.0%} of the folds its model was empty, and gave everyone the "
            f"same score, so its {title} says little."
        )
    if search.site is not None:
        column = metric + WITHIN_SITES
        if pd.isna(row[column]):
            yield f"No value of {search.site} holds subjects of different labels to compare."
        else:
            yield f"Within {search.site}, its {title} is {_format_precisely(row, column, '.2f')}."
    if pd.notna(variables := row.get("adjusted_for")):
        column, within = metric + ADJUSTED, f" within {search.site}" if search.site else ""
        if pd.isna(row[column]):
            yield f"No subjects of equal {variables}{within} have different labels to compare."
        else:
            yield (
                f"The label can be predicted from {variables}. At equal {variables}{within}, the "
                f"{method}'s {title} is {_format_precisely(row, column, '.2f')}."
            )
    class_rows = select_search_rows(results.classes, search)
    if len(class_rows):
        estimates = ", ".join(
            f"{class_row['class']} {_format_precisely(class_row, metric, '.2f')}"
            for _, class_row in class_rows[class_rows["method"] == method].iterrows()
        )
        yield f"Each class against the rest: {estimates}."


def describe_gains(results: Results, search: SearchRecord) -> Iterator[str]:
    """Yield one sentence for each main comparison of `search`."""
    comparisons = select_search_rows(results.comparisons, search)
    if not len(comparisons):
        return
    methods = select_search_rows(results.results, search).drop_duplicates("method")
    methods = methods.set_index("method")
    variables = get_headline_row(results, search).get("adjusted_for")
    for _, row in comparisons[comparisons["main"]].iterrows():
        baseline_set = row["baseline_features"]
        if baseline_set == search.features and row["method"] == ENSEMBLE:
            baseline = methods.loc[row["baseline"]]
            name = baseline["classifier" if pd.notna(baseline["classifier"]) else "family"]
            contender, over = "The ensemble", f" over {name}"
        elif baseline_set == search.features:
            family, learner = (
                methods["family"][row["method"]],
                methods["classifier"][row["baseline"]],
            )
            contender = capitalize_first(FAMILIES[family].title if family in FAMILIES else family)
            over = f" over {learner}" if pd.notna(learner) else ""
        elif baseline_set in search.parts:
            added = " and ".join(part for part in search.parts if part != baseline_set)
            contender, over = f"Adding {added} to {baseline_set}", ""
        else:
            with_method, with_baseline = (
                "" if method == results.manifest.primary_method else f" with {method}"
                for method in row[["method", "baseline"]]
            )
            contender = f"The set “{search.features}”{with_method}"
            over = f" over “{baseline_set}”{with_baseline}"
        yield f"{contender} {_describe_gain(row, search, over, variables)}"


def format_chance_verdict(is_better: Any) -> str:
    """Return a table cell. It is never "no": a non-significant test does not show an absence."""
    return MISSING_MARK if pd.isna(is_better) else "yes" if is_better else "not shown"


def describe_baselines(view: SearchView, views: Sequence[SearchView]) -> Iterator[str]:
    """Yield the results of a combined set's parts, and of the models without an embedding."""
    baselines = [
        f"“{part.record.features}” alone gives {format_estimate(part.primary_result, view.metric)}"
        for part in views
        if part.record.task == view.record.task and part.record.features in view.record.parts
    ]
    if view.has_baseline and len(view.families) > 1:
        estimate = format_estimate(view.get_result(view.get_family_method("none")), view.metric)
        baselines.append(f"the plain baseline gives {estimate}")
    if baselines:
        yield f"For comparison, {format_list(baselines)}."
    if not view.embeddings and not view.record.parts:
        yield "No embedding was searched."
    elif view.embeddings and not view.has_baseline:
        yield "The plain baseline was switched off, so no gain was measured."


def describe_optimism(views: Sequence[SearchView]) -> Iterator[str]:
    """Yield a published protocol's results beside those of the corresponding evaluation."""
    comparisons = []
    for view in views:
        if paper := view.get_result(view.primary_method, "paper"):
            evaluation = "repeats" if paper["outer"] == "repeats" else "nested"
            optimistic, unbiased = (
                format_number(row[view.metric], ".2f")
                for row in (paper, view.get_result(view.primary_method, evaluation))
            )
            task = f" in {view.task_title}" if len(views) > 1 else ""
            comparisons.append(f"{optimistic} against {unbiased}{task}")
    if comparisons:
        yield (
            f"The published protocol was run too. Its {views[0].metric_title}, against that of "
            f"our {EVALUATION_TITLES[evaluation]}, is {format_list(comparisons, 6)}. Its figures "
            "are marked optimistic, and are no estimate of performance."
        )


def describe_confounds_only(views: Sequence[SearchView]) -> Iterator[str]:
    """Yield the results of the confounds-only model, if the study has one."""
    views = [view for view in views if view.record.features == CONFOUNDS_SET]
    if not views:
        return
    first = views[0]

    def format_results(evaluation: str) -> str:
        values = (
            format_number(view.get_result(view.primary_method, evaluation)[view.metric], ".2f")
            + f" for {view.task_title}"
            for view in views
        )
        return format_list(values, 6)

    advice = f"Read the other figures against that, as well as against {first.chance:g}."
    if first.record.outer == "site":
        advice = "A held-out site is new to the model, so that cannot show what the site predicts."
        if first.get_result(first.primary_method, "repeats"):
            advice += (
                f" In the repeats, which mix the sites, they give {format_results('repeats')}."
            )
    names = format_list(first.results.study.data.features[CONFOUNDS_SET].columns)
    yield (
        f"The confounds alone ({names}) give an {first.metric_title} of "
        f"{format_results('nested')}. {advice}"
    )


def _describe_gain(row: pd.Series, search: SearchRecord, over: str, variables: str | None) -> str:
    """Return a verdict's predicate. `over` names the baseline, unless it is implied.

    `variables` names the nuisance variables of the adjusted gain.
    """
    column = f"{search.metric}_gain"
    estimate = _format_precisely(row, column, "+.2f")
    if row["verdict"] == HELPS:
        return f"{'gains' if over else 'helps'}{over}: {estimate}."
    if row["verdict"] == NO_USEFUL_GAIN:
        verb = "brings" if row["baseline_features"] in search.parts else "adds"
        return f"{verb} nothing useful{over}: {estimate}."
    for suffix, scope in ((ADJUSTED, f"at equal {variables}"), (WITHIN_SITES, "within sites")):
        if pd.notna(gain := row.get(column + suffix)) and row[f"{column}_low"] > 0:
            estimate += f", but {format_number(gain, '+.2f')} {scope}"
            break
    predicate = f"is undecided as a gain{over}" if over else "is undecided"
    if pd.isna(n_subjects := row["people_to_decide"]):
        return f"{predicate}: {estimate}."
    return f"{predicate}: {estimate}. A total of about {n_subjects:,.0f} subjects would decide it."


def _format_precisely(row: pd.Series, column: str, spec: str) -> str:
    """Return an estimate, with a third decimal if a bound could round to 0 or to the margin."""
    if any(0 < abs(row[f"{column}_{bound}"]) < 0.025 for bound in ("low", "high")):
        spec = spec.replace("2", "3")
    return format_estimate(row, column, spec)
