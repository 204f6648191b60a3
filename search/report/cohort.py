"""Build the tables that describe the cohort and its exclusions."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import pandas as pd

from search.config.messages import format_list
from search.report.tables import Cell, NamedCells, ReportTable, Row, build_table, group_cells
from search.report.view import CsvRow, SearchView, to_rows
from search.storage.results import Results
from search.wording.formatting import (
    MISSING_MARK,
    choose_format,
    format_integer,
    format_number,
    format_p_value,
    format_percent,
    format_text,
)

_MAX_GROUP_PAIRS, _MAX_MISSING_COLUMNS, _MAX_REASONS = 6, 20, 25


class ExclusionSummary(NamedTuple):
    table: ReportTable
    n_items: int  # distinct rows or columns
    n_omitted_reasons: int


def build_groups_table(results: Results) -> ReportTable:
    """Return each variable's summary in each group, with the p-values of the group tests."""
    sizes = results.groups[results.groups["kind"] == "size"]
    n_subjects = dict(zip(sizes["group"], sizes["n"], strict=True))
    # A comparison is a pair of groups, or () for the test of all groups.
    p_values = {
        (row["variable"], row["kind"], _get_comparison(row)): row["p"]
        for row in to_rows(results.group_tests)
    }
    tested = {comparison for *_, comparison in p_values}
    pairs = [pair for pair in combinations(n_subjects, 2) if pair in tested]
    comparisons: list[tuple[str, ...]] = [()] if () in tested else []
    if len(pairs) <= _MAX_GROUP_PAIRS:
        comparisons += pairs
    header = ["", *n_subjects, *(" vs ".join(pair) or "All" for pair in comparisons)]
    padding = [""] * len(comparisons)
    rows = [Row(["Subjects", *(f"{n:,}" for n in n_subjects.values()), *padding])]
    change_heading = Row([Cell("Annual change", span=len(header))], "group ruled")
    for (variable, kind), summaries in results.groups.groupby(["variable", "kind"], sort=False):
        p_cells = [format_p_value(p_values[variable, kind, pair]) for pair in comparisons]
        if kind == "annual change" and change_heading not in rows:
            rows.append(change_heading)
        for index, (level, groups) in enumerate(summaries.groupby("level", dropna=False)):
            title = f"{variable}: {level}" if kind == "category" else variable
            spec = choose_format(groups["sd"].max(), 2)
            cells = [
                _format_summary(row, spec, n_subjects[row["group"]]) for row in to_rows(groups)
            ]
            rows.append(Row([title, *cells, *(padding if index else p_cells)]))
    group_header = [Cell("", span=1 + len(n_subjects)), Cell("p", span=len(comparisons))]
    return ReportTable(header, rows, group_header=group_header if comparisons else ())


def build_sites_table(results: Results) -> ReportTable | None:
    """Return the number of subjects by site and class."""
    if results.flow.empty:
        return None
    rows = results.flow.dropna(subset="site")
    classes = rows["class"].fillna("All")
    counts = {site: dict.fromkeys(classes, "0") for site in sorted(rows["site"].unique())}
    for site, name, n_subjects in zip(rows["site"], classes, rows["subjects"], strict=True):
        counts[site][name] = format_integer(n_subjects)
    return build_table([{"Site": site, **group_cells("Subjects", counts[site])} for site in counts])


def build_confounds_table(primary_views: Sequence[SearchView]) -> ReportTable | None:
    """Return how well each possible confound predicts the label alone."""
    first, titles = primary_views[0], {view.record.task: view.task_title for view in primary_views}
    records: list[NamedCells] = [
        {
            "Variable": row["variable"],
            "Task": titles[row["task"]] if len(titles) > 1 else MISSING_MARK,
            "Removed from": "only checked" if pd.isna(row["removed_from"]) else row["removed_from"],
            ("What it predicts alone", first.metric_title): format_number(row[first.metric], ".2f"),
            ("What it predicts alone", "p"): format_p_value(row["p"]),
        }
        for row in to_rows(first.results.confounds)
    ]
    return build_table(records, n_label_columns=3 if len(titles) > 1 else 2)


def build_missing_table(results: Results) -> ReportTable | None:
    """Return the number of missing values by variable, overall and in each class."""
    classes = dict.fromkeys(name for search in results.manifest.searches for name in search.classes)
    records: list[NamedCells] = []
    for row in to_rows(results.missing)[:_MAX_MISSING_COLUMNS]:
        counts = {"In all": f"{row['missing']:,} ({format_percent(row['missing'] / row['rows'])})"}
        counts |= {name: format_integer(row[f"missing_{name}"]) for name in classes}
        records.append(
            {
                "Variable": row["column"],
                "A feature": "yes" if row["is_feature"] else "no",
                **group_cells("Rows that lack it", counts),
            }
        )
    return build_table(records, n_label_columns=2)


def build_sources_table(results: Results) -> ReportTable | None:
    """Return sources.csv, the input tables."""
    header = [str(column).capitalize() for column in results.sources.columns]
    rows = [Row(list(map(format_text, row))) for row in results.sources.itertuples(index=False)]
    return ReportTable(header, rows, n_label_columns=2) if rows else None


def summarize_exclusions(exclusions: pd.DataFrame, name_column: str) -> ExclusionSummary:
    """Group excluded or flagged items by reason, with the most frequent reason first."""
    # An id in several input tables is one item, but one repeated within a table is several.
    keys = [*exclusions.filter(["table"]), name_column, "reason"]
    exclusions = exclusions.assign(occurrence=exclusions.groupby(keys).cumcount())
    exclusions = exclusions.drop_duplicates([name_column, "reason", "occurrence"])
    groups = exclusions.groupby("reason", sort=False)[name_column]
    rows = [
        Row([reason, format_list(names.fillna(MISSING_MARK), 8), f"{len(names):,}"])
        for reason, names in sorted(groups, key=lambda group: -len(group[1]))[:_MAX_REASONS]
    ]
    return ExclusionSummary(
        ReportTable(["Reason", "Which", "Count"], rows, n_label_columns=2),
        n_items=len(exclusions.drop_duplicates([name_column, "occurrence"])),
        n_omitted_reasons=groups.ngroups - len(rows),
    )


def _get_comparison(test: CsvRow) -> tuple[str, ...]:
    return () if pd.isna(test["group"]) else (test["group"], test["other_group"])


def _format_summary(row: CsvRow, spec: str, n_subjects: int) -> str:
    if row["n"] == 0:
        return MISSING_MARK
    if row["kind"] == "category":
        text = f"{row['count']:,.0f} ({row['count'] / row['n']:.0%})"
    else:
        text = f"{format_number(row['mean'], spec)} ± {format_number(row['sd'], spec)}"
    return text if row["n"] == n_subjects else f"{text}, n = {row['n']:,}"
