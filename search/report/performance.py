"""Build the tables of performance: within a search, in subgroups, and across searches."""

from collections.abc import Iterator, Sequence
from itertools import batched

import pandas as pd

from search.config.data import CONFOUNDS_SET
from search.planning.grids import NO_EMBEDDING
from search.report.tables import Cell, NamedCells, ReportTable, Row, build_table, group_cells
from search.report.view import CsvRow, SearchView, to_rows
from search.wording.formatting import (
    METRIC_TITLES,
    MISSING_MARK,
    capitalize_first,
    format_estimate,
    format_integer,
    format_interval,
    format_number,
    format_p_value,
    format_percent,
    format_text,
    get_step_title,
)
from search.wording.verdicts import format_chance_verdict
from trials.inference.estimates import HELPS, NO_USEFUL_GAIN, UNDECIDED
from trials.model_selection.selection import ENSEMBLE, SEARCH

_MAX_TASKS_PER_TABLE = 6
_TEST_TITLES = {"p_holm": "Holm's", "p_plain_bootstrap": "bootstrap", "p_delong": "DeLong"}

# One feature set's search for each task of a table, or None where it has none.
type _TaskViews = Sequence[SearchView | None]


def list_main_methods(view: SearchView) -> list[str]:
    """Return the methods of the main table. All others are exploratory."""
    methods = dict.fromkeys([view.primary_method, ENSEMBLE, SEARCH, *view.overview_methods])
    return [method for method in methods if method in view.distinct_methods]


def list_repeat_methods(view: SearchView) -> list[str]:
    """Return the reference method, the primary method and each family's best candidate."""
    families = view.families if len(view.families) > 1 else []
    return list(dict.fromkeys([view.reference_method, view.primary_method, *families]))


def list_overview_views(views: Sequence[SearchView]) -> list[SearchView]:
    """Return the searches of the summary: no minor set but the confounds and the first's parts."""
    return [
        view
        for view in views
        if not view.is_minor or view.is_part_of_primary or view.record.features == CONFOUNDS_SET
    ]


def build_overview_table(views: Sequence[SearchView]) -> ReportTable | None:
    """Return each search's primary result, and its families by verdict."""
    records: list[NamedCells] = []
    for view in views:
        result, metric = view.primary_result, view.target.overview_metric
        record: NamedCells = {
            "Task · features": Cell(view.title, anchor=view.anchor),
            "Subjects": format_integer(result["subjects"]),
            view.metric_title: Cell(
                format_number(result[view.metric]), "strong" if view.is_primary else ""
            ),
            "95% interval": format_interval(result, view.metric),
            METRIC_TITLES[metric]: format_number(result[metric], view.get_format(metric)),
            "Better than chance": format_chance_verdict(result["better_than_chance"]),
        }
        gains = [gain for gain in map(view.get_gain, view.overview_methods[1:]) if gain.get("main")]
        for verdict in (HELPS, UNDECIDED, NO_USEFUL_GAIN):
            methods = (gain["method"] for gain in gains if gain["verdict"] == verdict)
            titles = ", ".join(map(view.get_short_title, methods))
            record["Embeddings", capitalize_first(verdict)] = Cell(titles or MISSING_MARK, "name")
        records.append(record)
    return build_table(records, styles=["ruled" if view.is_primary else "" for view in views])


def build_nested_table(view: SearchView, methods: Sequence[str]) -> ReportTable | None:
    """Return the nested metrics of `methods`, with the primary method in bold."""
    records: list[NamedCells] = []
    for method in methods:
        result = view.get_result(method)
        record: NamedCells = {
            "Method": view.get_title(method),
            view.metric_title: format_number(result[view.metric]),
            "95% interval": format_interval(result, view.metric),
            f"Within {view.record.site}": format_estimate(result, f"{view.metric}_within_sites"),
            f"At equal {result['adjusted_for']}": format_estimate(
                result, f"{view.metric}_adjusted"
            ),
        }
        for metric in view.target.nested_metrics:
            # An interval takes the room of the third decimal.
            spec = view.get_format(metric, 3 if pd.isna(result[f"{metric}_low"]) else 2)
            record[METRIC_TITLES[metric]] = format_estimate(result, metric, spec)
        record["Empty models"] = format_percent(result["empty_folds"] or None, 0)
        record["Permutation p"] = format_p_value(result["permutation_p"])
        record["Better than chance"] = format_chance_verdict(result["better_than_chance"])
        records.append(record)
    styles = ["strong" if method == view.primary_method else "" for method in methods]
    return build_table(records, styles=styles)


def build_main_gains_table(view: SearchView) -> ReportTable | None:
    """Return the main comparisons within a feature set, or with a combined set's parts."""
    records = [
        _format_comparison(view, gain)
        for gain in view.get_rows("comparisons")
        if gain["main"] and gain["baseline_features"] in (gain["features"], *view.record.parts)
    ]
    return build_table(records, n_label_columns=2)


def build_all_gains_table(view: SearchView) -> ReportTable | None:
    """Return every method's gain over its no-embedding baseline."""
    gains = filter(None, map(view.get_gain, view.distinct_methods))
    records = [_format_comparison(view, g) | _format_published_tests(view, g) for g in gains]
    return build_table(records, n_label_columns=2)


def build_optimism_table(view: SearchView) -> ReportTable | None:
    """Return the published protocol's metrics beside the nested ones."""
    records: list[NamedCells] = []
    for method in view.distinct_methods:
        if paper := view.get_result(method, "paper"):
            record: NamedCells = {"Method": view.get_title(method)}
            for metric in (view.metric, view.target.secondary_metric):
                title, spec = METRIC_TITLES[metric], view.get_format(metric)
                record[title, "Nested"] = format_number(view.get_result(method)[metric], spec)
                record[title, "Optimistic"] = Cell(format_number(paper[metric], spec), "optimistic")
                record[title, "Difference"] = format_number(paper[f"{metric}_optimism"], f"+{spec}")
            records.append(record)
    return build_table(records)


def build_repeats_table(view: SearchView) -> ReportTable | None:
    """Return means and standard deviations over the train/test repeats, as papers report them."""
    records: list[NamedCells] = []
    styles = []
    for evaluation in ("repeats", "paper"):
        reference = view.get_result(view.reference_method, evaluation)
        if reference["outer"] != "repeats":
            continue
        for method in list_repeat_methods(view):
            if row := view.get_result(method, evaluation):
                title = view.get_title(method)
                if method == "pca":
                    title += " (= classical MDS)"
                if row["optimistic"]:
                    title += ", optimistic"
                cells = view.target.format_repeat_cells(view, row, reference)
                records.append({"Method": title, **cells})
                styles.append("optimistic" if row["optimistic"] else "")
    return build_table(records, styles=styles)


def build_learning_curve_table(view: SearchView) -> ReportTable:
    """Return each method's metrics at each training size."""
    curve, metrics = view.tables["learning_curve"], (view.metric, view.target.secondary_metric)
    sizes = curve.groupby("share")["training_subjects"].first()
    rows = []
    for method in view.distinct_methods:
        points = to_rows(curve[curve["method"] == method])
        cells = (format_number(point[m], view.get_format(m)) for point in points for m in metrics)
        rows.append(Row([view.get_title(method), *cells]))
    groups = [Cell(f"{share:.0%} ({size:,} subjects)", span=2) for share, size in sizes.items()]
    header = ["Method", *[METRIC_TITLES[metric] for metric in metrics] * len(sizes)]
    return ReportTable(header, rows, group_header=["", *groups])


def build_subgroups_table(view: SearchView, rows: Sequence[CsvRow]) -> ReportTable | None:
    """Return the metrics in `rows`, from subgroups.csv or from an external validation."""
    records: list[NamedCells] = []
    for row in rows:
        record: NamedCells = {"Subgroup": get_subgroup_title(row)}
        record["Subjects", "In all"] = format_integer(row["subjects"])
        for name in view.record.classes:
            record["Subjects", name] = format_integer(row[f"subjects_{name}"])
        for metric in view.target.subgroup_metrics:
            record[METRIC_TITLES[metric]] = format_estimate(row, metric, view.get_format(metric, 2))
        records.append(record)
    styles = [
        "" if row["variable"] == rows[index - 1]["variable"] else "ruled"
        for index, row in enumerate(rows)
    ]
    return build_table(records, styles=styles)


def get_subgroup_title(row: CsvRow) -> str:
    # Only subgroups.csv has `kind`, and there "all" could be the name of a user's column.
    if row["variable"] == "all" and "kind" not in row:
        return "Everyone"
    return f"{row['variable']}: {row['level'] if pd.notna(row['level']) else '(missing)'}"


def build_ranking_table(reference: SearchView, views: Sequence[SearchView]) -> ReportTable | None:
    """Return the ranked feature sets of a task, or None unless `reference` is its reference set."""
    search, metric = reference.record, reference.target.ranking_metric
    views_by_set = {view.record.features: view for view in views if view.record.task == search.task}
    entries = [
        (views_by_set[gain["baseline_features"]], gain["baseline"], gain)
        for gain in reference.get_rows("comparisons")
        if gain["baseline_features"] not in (search.features, *search.parts)
    ]
    if not entries:
        return None
    entries.append((reference, reference.reference_method, CsvRow()))
    entries.sort(key=lambda entry: -entry[0].get_result(entry[1])[metric])
    records: list[NamedCells] = []
    for view, method, gain in entries:
        result, gain_cells = view.get_result(method), _format_gain(reference, gain)
        if not gain:
            gain_cells["Verdict"] = "the reference"
        record: NamedCells = {
            "Features": Cell(view.record.features, anchor=view.anchor),
            "Method": view.get_title(method),
            METRIC_TITLES[metric]: format_number(result[metric]),
        }
        # If the primary metric ranks the sets, this replaces its cell.
        record[view.metric_title] = format_estimate(result, view.metric, ".3f")
        record["Better than chance"] = format_chance_verdict(result["better_than_chance"])
        record |= group_cells("The reference against this row", gain_cells)
        records.append(record | _format_published_tests(reference, gain))
    styles = ["" if gain else "strong" for *_, gain in entries]
    return build_table(records, n_label_columns=2, styles=styles)


def build_embedding_tables(
    views: Sequence[SearchView],
) -> Iterator[tuple[str, SearchView, ReportTable]]:
    """Yield (learner, its first search, table), with tasks across and feature sets down."""
    views = [view for view in views if view.embeddings]
    if len(views) < 2:
        return  # a single search has the same numbers in its own tables
    all_tasks = dict.fromkeys(view.task_title for view in views)
    for learner in dict.fromkeys(name for view in views for name in view.learners):
        learner_views = [view for view in views if learner in view.learners]
        for tasks in batched(all_tasks, _MAX_TASKS_PER_TABLE, strict=False):
            yield learner, learner_views[0], _build_embedding_table(learner_views, learner, tasks)


def _build_embedding_table(
    views: Sequence[SearchView], learner: str, tasks: Sequence[str]
) -> ReportTable:
    first, rows = views[0], []
    headings = first.target.embedding_metrics
    for features in dict.fromkeys(view.record.features for view in views):
        by_task = {view.task_title: view for view in views if view.record.features == features}
        task_views = [by_task.get(task) for task in tasks]
        methods = {
            method: "Alone" if family == NO_EMBEDDING else get_step_title(family)
            for view in by_task.values()
            for family, method in view.get_learner_methods(learner).items()
        }
        rows.append(Row([Cell(features, span=1 + len(headings) * len(tasks))], "group ruled"))
        for method, title in methods.items():
            rows.append(Row([title, *_format_nested_cells(first, task_views, method)]))
            rows += _build_gain_rows(first, task_views, method)
        for method, title in methods.items():
            if any(view and view.get_result(method, "paper") for view in task_views):
                rows += _build_optimism_rows(first, task_views, method, title)
    header = [Cell(heading, "" if index else "first") for index, heading in enumerate(headings)]
    group_header = [Cell(""), *(Cell(task, span=len(headings)) for task in tasks)]
    return ReportTable(["", *header * len(tasks)], rows, group_header=group_header)


def _format_nested_cells(first: SearchView, task_views: _TaskViews, method: str) -> Iterator[Cell]:
    for view in task_views:
        result = view.get_result(method) if view else CsvRow()
        for metric in first.target.embedding_metrics.values():
            text = format_number(result[metric], first.get_format(metric, 2))
            if view and result and metric == first.metric:
                superscript = "" if result["better_than_chance"] else "a"
                yield Cell(text, superscript=superscript, anchor=view.anchor)
            else:
                yield Cell(text)


def _build_gain_rows(first: SearchView, task_views: _TaskViews, method: str) -> Iterator[Row]:
    gains = [view.get_gain(method) if view else CsvRow() for view in task_views]
    span = len(first.target.embedding_metrics)
    tests = [test for test in _TEST_TITLES if any(pd.notna(gain[test]) for gain in gains)]
    gain_cells, p_cells = [], []
    for gain in gains:
        style, superscript = ("centre strong", "b") if gain["verdict"] == HELPS else ("centre", "")
        estimate = format_estimate(gain, f"{first.metric}_gain", "+.2f")
        gain_cells.append(Cell(estimate, style, span, superscript))
        p_cells.append(Cell(" / ".join(format_p_value(gain[t]) for t in tests), "centre", span))
    if any(gains):
        yield Row([f"gain in {first.metric_title}", *gain_cells])
    if tests:
        yield Row([f"{' / '.join(_TEST_TITLES[test] for test in tests)} p", *p_cells], "minor")


def _build_optimism_rows(
    first: SearchView, task_views: _TaskViews, method: str, title: str
) -> list[Row]:
    values, differences = [f"{title}, optimistic"], ["minus nested"]
    for view in task_views:
        paper, nested = (
            view.get_result(method, evaluation) if view else CsvRow()
            for evaluation in ("paper", "nested")
        )
        for metric in first.target.embedding_metrics.values():
            spec = first.get_format(metric, 2)
            values.append(format_number(paper[metric], spec))
            differences.append(format_number(paper[metric] - nested[metric], f"+{spec}"))
    return [Row(values, "optimistic"), Row(differences, "optimistic minor")]


def _format_comparison(view: SearchView, gain: CsvRow) -> NamedCells:
    is_same_set = gain["baseline_features"] == gain["features"]
    baseline = (
        view.get_title(gain["baseline"]) if is_same_set else f"“{gain['baseline_features']}” alone"
    )
    record: NamedCells = {"Method": view.get_title(gain["method"]), "Against": baseline}
    record.update(_format_gain(view, gain).items())
    return record


def _format_gain(view: SearchView, gain: CsvRow) -> dict[str, Cell | str]:
    column = f"{view.metric}_gain"
    return {
        f"Gain in {view.metric_title}": format_number(gain[column], "+.3f"),
        "Its interval": format_interval(gain, column, "+.3f"),
        f"Gain within {view.record.site}": format_estimate(gain, f"{column}_within_sites", "+.2f"),
        "Adjusted gain": format_estimate(gain, f"{column}_adjusted", "+.2f"),
        "Verdict": Cell(format_text(gain["verdict"]), "strong" if gain["verdict"] == HELPS else ""),
        "Total subjects to decide": format_integer(gain["people_to_decide"]),
    }


def _format_published_tests(view: SearchView, gain: CsvRow) -> NamedCells:
    texts = {
        ("In the repeats", "Gain"): format_number(gain[f"repeats_{view.metric}_gain"], "+.3f"),
        ("In the repeats", "p"): format_p_value(gain["p_nadeau_bengio"]),
        ("In the repeats", "Holm's p"): format_p_value(gain["p_holm"]),
        ("Plain p", "Bootstrap"): format_p_value(gain["p_plain_bootstrap"]),
        ("Plain p", "DeLong"): format_p_value(gain["p_delong"]),
    }
    return {heading: Cell(text, "minor") for heading, text in texts.items()}
