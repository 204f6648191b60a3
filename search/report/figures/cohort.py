"""Draw the cohort: the flow of participants, a map of subjects, and an example of each group."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.mlab import GaussianKDE
from matplotlib.patches import Rectangle

from search.config.messages import format_count, format_list
from search.report.figures.canvas import (
    GREY,
    LineStyle,
    create_figure,
    estimate_label_margin,
    get_color,
    get_series_style,
    shorten_label,
)
from search.report.view import CsvRow, SearchView, to_rows
from search.storage.results import Results
from search.wording.formatting import format_integer, format_text, get_step_title

_MAX_REASONS, _MAX_TASKS, _MAX_SITES, _MAX_PROFILES, _MAX_PROFILE_BARS = 8, 12, 10, 8, 15
# The flow diagram, in inches.
_LINE_HEIGHT, _PADDING, _BOX_SPACING = 0.155, 0.08, 0.16
_FLOW_WIDTH, _ARROW_X, _SIDE_INDENT = 5.6, 0.7, 1.3
_CHARS_PER_INCH = 15


class _FlowBox(NamedTuple):
    lines: list[str]
    indent: float = 0  # inches; a box of rows that leave the study is indented

    def wrap_lines(self) -> list[str]:
        width = int(_CHARS_PER_INCH * (_FLOW_WIDTH - self.indent - 2 * _PADDING))
        wrapper = textwrap.TextWrapper(width, subsequent_indent=" " * 8)
        return [part for line in self.lines for part in wrapper.wrap(line)]


def draw_flow(primary_views: Sequence[SearchView]) -> Figure | None:
    """Draw the flow of rows from the input tables to each task."""
    if primary_views[0].results.flow.empty:
        return None
    boxes = [(box.wrap_lines(), box.indent) for box in _build_flow_boxes(primary_views)]
    heights = [_LINE_HEIGHT * len(lines) + 2 * _PADDING for lines, _ in boxes]
    size = (_FLOW_WIDTH, sum(heights) + _BOX_SPACING * (len(boxes) - 1))
    figure, (panel,) = create_figure(size=size, left=0.05, right=0.05, top=0.05, bottom=0.05)
    panel.set(xlim=(0, _FLOW_WIDTH), ylim=(size[1], 0))
    panel.set_axis_off()
    top = arrow_top = 0.0
    for (lines, left), height in zip(boxes, heights, strict=True):
        width = _FLOW_WIDTH - left
        panel.add_patch(
            Rectangle((left, top), width, height, fill=False, color=GREY, lw=0.7, clip_on=False)
        )
        for index, line in enumerate(lines):
            # SVG drops leading spaces, so they become an offset.
            indent = (len(line) - len(line.lstrip())) / _CHARS_PER_INCH / 2
            x, y = left + _PADDING + indent, top + _PADDING + _LINE_HEIGHT * (index + 0.5)
            panel.text(x, y, line.lstrip(), va="center", weight="normal" if index else "bold")
        if left:
            _draw_arrow(panel, (_ARROW_X, left - 0.035), (top + height / 2,) * 2, ">")
        else:
            if top:
                _draw_arrow(panel, (_ARROW_X, _ARROW_X), (arrow_top, top - 0.035), "v")
            arrow_top = top + height
        top += height + _BOX_SPACING
    return figure


def draw_cohort_map(results: Results) -> Figure:
    """Draw the subjects in two embedding dimensions, and each group's density along them."""
    table = results.cohort_map
    groups, embedding = _list_groups(results, table), get_step_title(table["method"].iloc[0])
    scatters = [("All groups", groups)]
    if len(groups) > 2:  # the two closest groups overlap most, so they get a panel of their own
        centers = table.groupby("group")[["x", "y"]].mean()
        closest = min(
            combinations(groups, 2),
            key=lambda pair: np.hypot(*(centers.loc[pair[0]] - centers.loc[pair[1]])),
        )
        scatters.append((" and ".join(shorten_label(name, 12) for name in closest), list(closest)))
    legend: dict[str, LineStyle] = {
        name: get_series_style(i) | {"linestyle": ""} for i, name in enumerate(groups)
    }
    side = 2.0 if len(scatters) == 2 else 2.4
    figure, panels = create_figure(len(scatters) + 2, (side, side), n_columns=4, legend=legend)
    for panel, (title, names) in zip(panels[:-2], scatters, strict=True):
        for name in names:
            members, style = table[table["group"] == name], legend[name]
            example = members[members["example"]]
            panel.plot(members["x"], members["y"], **style, markersize=2.8, alpha=0.7, mew=0)
            panel.plot(example["x"], example["y"], **style, markersize=7, mec="black", zorder=3)
        panel.set(title=title, xlabel=f"{embedding} axis 1", ylabel=f"{embedding} axis 2")
    for number, (panel, axis) in enumerate(zip(panels[-2:], "xy", strict=True), 1):
        grid = np.linspace(table[axis].min(), table[axis].max(), 80)
        for index, name in enumerate(groups):
            coordinates = table[axis][table["group"] == name]
            if coordinates.std() > 1e-6:
                density = GaussianKDE(coordinates.to_numpy())(grid)
                panel.plot(grid, density, **get_series_style(index), markevery=(2 * index, 12))
        panel.set(xlabel=f"{embedding} axis {number}", ylabel="Density", ylim=(0, None))
    for panel in panels:
        panel.locator_params(nbins=4)
    return figure


def get_profile_scores(results: Results) -> pd.DataFrame:
    """Return the example subjects' z-scores, with a row per feature and a column per group."""
    scores = results.profiles.pivot(index="feature", columns="group", values="z")
    return scores[_list_groups(results, results.profiles)[:_MAX_PROFILES]]


def draw_profile_bars(scores: pd.DataFrame) -> Figure:
    """Draw the features whose z-scores, from `get_profile_scores`, vary most between groups."""
    scores = scores.loc[scores.var(axis=1).nlargest(_MAX_PROFILE_BARS).index]
    labels, n_groups = [shorten_label(name, 38) for name in scores.index], scores.shape[1]
    legend = {name: {"color": get_color(i), "linewidth": 5} for i, name in enumerate(scores)}
    size = (3.2, (0.06 * n_groups + 0.08) * len(labels) + 0.3)
    figure, (panel,) = create_figure(size=size, left=estimate_label_margin(labels), legend=legend)
    for index, name in enumerate(scores):
        positions = np.arange(len(labels)) + 0.7 * ((index + 0.5) / n_groups - 0.5)
        panel.hlines(positions, 0, scores[name].fillna(0), color=get_color(index), linewidth=4)
    panel.axvline(0, color=GREY, linewidth=0.6)
    panel.set_yticks(range(len(labels)), labels)
    panel.set(xlabel="z-score", ylim=(len(labels) - 0.4, -0.6))
    return figure


def _list_groups(results: Results, table: pd.DataFrame) -> list[str]:
    """Return the groups of `table` in the tasks' order, so that each keeps its colour."""
    present = set(table["group"])
    return [name for name in results.groups["group"].unique() if name in present] or sorted(present)


def _build_flow_boxes(views: Sequence[SearchView]) -> Iterator[_FlowBox]:
    results = views[0].results
    stages = {stage: to_rows(rows) for stage, rows in results.flow.groupby("stage")}
    sources = format_count(len(results.sources), "table")
    yield _FlowBox([f"Read from {sources}: {_format_size(stages['read'][0])}"])
    if excluded := stages.get("excluded"):
        lines = [f"Excluded: {format_count(_count_rows(excluded), 'row')}"]
        for row in excluded[:_MAX_REASONS]:
            lines.append(f"{row['rows']:,}: {shorten_label(row['reason'], 150)}")
        if omitted := excluded[_MAX_REASONS:]:
            lines.append(f"{_count_rows(omitted):,}: {format_count(len(omitted), 'other reason')}")
        yield _FlowBox(lines, _SIDE_INDENT)
    yield _FlowBox([f"Eligible: {_format_size(stages['eligible'][0])}"])
    if unused := stages.get("unused"):
        heading = f"Not used: {format_count(_count_rows(unused), 'row')}"
        classes = (
            f"{shorten_label(format_text(row['class']))} ({row['rows']:,})" for row in unused
        )
        yield _FlowBox([heading, f"In no task: {format_list(classes, 10)}"], _SIDE_INDENT)
    lines = ["Analysed"]
    for view in views[:_MAX_TASKS]:
        lines += _format_task_lines(view, stages["analysed"], verbose=len(views) <= 2)
    if len(views) > _MAX_TASKS:
        lines.append(f"and {format_count(len(views) - _MAX_TASKS, 'more task')}")
    yield _FlowBox(lines)


def _format_task_lines(
    view: SearchView, analysed: Sequence[CsvRow], verbose: bool
) -> Iterator[str]:
    total, *rows = (row for row in analysed if row["task"] == view.record.task)
    class_rows = [row for row in rows if pd.isna(row["site"])]
    heading = f"{shorten_label(view.task_title, 50)}: {_format_size(total)}"
    if not verbose:
        sizes = (
            f"{format_integer(row['subjects'])} {shorten_label(row['class'], 16)}"
            for row in class_rows
        )
        yield f"{heading} ({', '.join(sizes)})"
        return
    yield heading
    for group in class_rows or [total]:
        if group is not total:
            yield f"    {shorten_label(group['class'])}: {_format_size(group)}"
        sites = [
            f"{shorten_label(row['site'], 16)} ({format_integer(row['subjects'])})"
            for row in rows
            if pd.notna(row["site"]) and format_text(row["class"]) == format_text(group["class"])
        ]
        if sites:
            yield f"        by site: {format_list(sites, _MAX_SITES)}"


def _format_size(row: CsvRow) -> str:
    rows = format_count(row["rows"], "row")
    if pd.isna(row["subjects"]):
        return rows
    subjects = format_count(int(row["subjects"]), "subject")
    return subjects if row["subjects"] == row["rows"] else f"{rows} of {subjects}"


def _count_rows(stage: Sequence[CsvRow]) -> int:
    return sum(row["rows"] for row in stage)


def _draw_arrow(panel: Axes, x: Sequence[float], y: Sequence[float], marker: str) -> None:
    panel.plot(x, y, color=GREY, lw=0.7, marker=marker, markevery=[1], ms=4)
