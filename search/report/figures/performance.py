"""Draw performance: forest plots, curves, the permutation test, predictions and inner scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from search.report.figures.canvas import (
    CHAR_WIDTH,
    COLORS,
    GREY,
    LIGHT_GREY,
    WARNING_COLOR,
    LineStyle,
    create_figure,
    estimate_label_margin,
    get_method_style,
    shorten_label,
)
from search.report.performance import get_subgroup_title
from search.report.view import CsvRow, SearchView
from search.storage.results import find_frequently_evaluated
from search.wording.formatting import (
    EVALUATION_TITLES,
    METRIC_TITLES,
    format_percent,
    get_step_title,
)
from trials.dataset import FloatArray

_MAX_TICKS, _MAX_SUBGROUPS, _MAX_VECTOR_POINTS = 6, 45, 1000
_MAX_ANNOTATED_CELLS, _MAX_ANNOTATED_COLUMNS, _MAX_HEATMAP_LABELS = 120, 14, 30
_PAPER_STYLE: LineStyle = {"color": WARNING_COLOR, "marker": "D", "mfc": "white", "linestyle": ""}


class _ForestRow(NamedTuple):
    view: SearchView
    method: str
    label: str


def draw_summary(views: Sequence[SearchView]) -> Figure:
    """Draw a forest plot for each task: the primary search's families, then the other sets."""
    primaries = [view for view in views if view.is_primary]
    rows_by_panel = [_list_forest_rows(primary, views) for primary in primaries]
    all_rows = [row for rows in rows_by_panel for row in rows]
    n_rows, metric, chance = max(map(len, rows_by_panel)), views[0].metric, views[0].chance
    legend: dict[str, LineStyle] = {}
    if any(view.get_result(view.primary_method, "paper")["outer"] == "selection" for view in views):
        legend[EVALUATION_TITLES["nested"]] = {"color": "black", "marker": "o"}
        legend[EVALUATION_TITLES["paper"]] = _PAPER_STYLE
    has_weights = len(primaries[0].get_rows("weights")) > 1
    width = 3.0 if len(primaries) <= 2 else 1.5
    figure, panels = create_figure(
        len(primaries),
        (width, (0.28 if len(primaries) == 1 else 0.2) * n_rows + 0.1),
        left=estimate_label_margin(row.label for row in all_rows),
        right=0.6 if has_weights else 0.15,
        legend=legend,
    )
    lowest = min(row.view.get_result(row.method)[f"{metric}_low"] for row in all_rows)
    x_min = max(min(chance - 0.05, lowest - 0.02), -1)
    for panel, primary, rows in zip(panels, primaries, rows_by_panel, strict=True):
        panel.axvline(chance, color=LIGHT_GREY, linewidth=0.8)
        for y, (view, method, _) in enumerate(rows):
            x = [view.get_result(method)[metric + suffix] for suffix in ("_low", "", "_high")]
            color = get_method_style(view, method)["color"]
            panel.plot(x, [y] * 3, color=color, marker="o", markevery=[1], markersize=5)
            if (paper := view.get_result(method, "paper"))["outer"] == "selection":
                panel.plot(paper[metric], y, **_PAPER_STYLE, markersize=4.5)
        if has_weights:
            _annotate_weights(panel, primary, rows, x=1 + 0.5 / width)
        panel.set_yticks(range(len(rows)), [row.label for row in rows])
        panel.set(xlim=(x_min, 1.01), ylim=(n_rows - 0.4, -0.6), xlabel=primary.metric_title)
        panel.locator_params(axis="x", nbins=int(2 * width))
        panel.set_title(shorten_label(primary.title, width / CHAR_WIDTH))
    return figure


def draw_subgroups(view: SearchView, rows: Sequence[CsvRow], overall: CsvRow) -> Figure | None:
    """Draw a forest plot of the largest subgroups that have an interval, if at least two do."""
    metric = view.target.forest_metric
    rows = [row for row in rows if pd.notna(row[f"{metric}_low"])]
    largest = sorted(range(len(rows)), key=lambda index: -rows[index]["subjects"])[:_MAX_SUBGROUPS]
    rows = [rows[index] for index in sorted(largest)]
    if len(rows) < 2:
        return None
    labels = [f"{shorten_label(get_subgroup_title(row), 34)} ({row['subjects']:,})" for row in rows]
    size, positions = (2.6, 0.18 * len(rows) + 0.1), range(len(rows))
    figure, (panel,) = create_figure(size=size, left=estimate_label_margin(labels), top=0.1)
    lows, values, highs = ([row[metric + end] for row in rows] for end in ("_low", "", "_high"))
    panel.axvline(overall[metric], color=GREY, linewidth=0.8, linestyle="--")
    panel.hlines(positions, lows, highs, color=COLORS[0])
    panel.plot(values, positions, "o", color=COLORS[0], markersize=4)
    if metric == view.metric:  # only the primary metric has a chance level
        panel.axvline(view.chance, color=LIGHT_GREY, linewidth=0.8)
        panel.set_xlim(min(view.chance - 0.05, *lows) - 0.02, 1.02)
    panel.set_yticks(positions, labels)
    panel.set(ylim=(len(rows) - 0.4, -0.6), xlabel=METRIC_TITLES[metric])
    panel.locator_params(axis="x", nbins=5)
    return figure


def draw_dimension_curves(view: SearchView) -> Figure | None:
    """Draw the repeats' mean and standard deviation by dimension, overall and for each class."""
    table = view.tables.get("dimensions")
    if table is None or table["dimensions"].nunique() < 2:
        return None
    methods, metric = list(table["method"].unique()), view.target.ranking_metric
    titles = {"": view.target.overall_panel_title}
    titles |= {name: f"Class {shorten_label(name, 22)}" for name in view.record.classes}
    n_columns, size = (2, (3.8, 2.1)) if len(titles) == 4 else (3, (2.6, 1.9))
    legend = _build_legend(view, methods)
    figure, panels = create_figure(len(titles), size, n_columns=n_columns, legend=legend)
    lowest = (table[metric] - table[f"{metric}_sd"].fillna(0)).min()
    dimensions = np.unique(table["dimensions"].dropna())
    for panel, (class_name, title) in zip(panels, titles.items(), strict=True):
        panel_rows = table[table["class"].fillna("") == class_name] if "class" in table else table
        for method, rows in panel_rows.groupby("method", sort=False):
            mean, sd = rows[metric].to_numpy(), rows[f"{metric}_sd"].to_numpy()
            low, high, style = mean - sd, mean + sd, get_method_style(view, method)
            if rows["dimensions"].isna().all():
                panel.axhline(mean[0], **style).set_marker("")
                panel.axhspan(low[0], high[0], color=style["color"], alpha=0.1, lw=0, zorder=0)
            else:
                x = rows["dimensions"].to_numpy() + _compute_dodge(dimensions, methods, method)
                _plot_error_bars(panel, x, mean, (low, high), style)
        _format_integer_axis(panel, dimensions, "Dimensions, d")
        panel.set(title=title, ylabel="Recall" if class_name else METRIC_TITLES[metric])
        panel.set_ylim(max(lowest, view.target.min_ranking_metric) - 0.03, 1.03)
        panel.locator_params(axis="y", nbins=5, steps=[1, 2, 2.5, 5, 10])
    return figure


def draw_learning_curve(view: SearchView) -> Figure:
    """Draw the primary and secondary metrics against the number of training subjects."""
    table, methods = view.tables["learning_curve"], view.overview_methods
    metric, secondary = view.metric, view.target.secondary_metric
    sizes = table.groupby("share")["training_subjects"].first().to_numpy()
    figure, panels = create_figure(2, (2.6, 1.9), legend=_build_legend(view, methods))
    for method in methods:
        rows, style = table[table["method"] == method], get_method_style(view, method)
        x = rows["training_subjects"].to_numpy() + _compute_dodge(sizes, methods, method)
        bounds = rows[f"{metric}_low"], rows[f"{metric}_high"]
        _plot_error_bars(panels[0], x, rows[metric], bounds, style)
        panels[1].plot(x, rows[secondary], **style)
    for panel, name in zip(panels, (metric, secondary), strict=True):
        _format_integer_axis(panel, sizes, "Training subjects")
        panel.set_ylabel(METRIC_TITLES[name])
        panel.locator_params(axis="y", nbins=5)
    return figure


def draw_permutation_test(view: SearchView, permutations: Sequence[CsvRow]) -> Figure:
    """Draw the null distribution of the primary metric, and its observed value."""
    null_values = [row[view.metric] for row in permutations]
    observed = view.primary_result[view.metric]
    legend: dict[str, LineStyle] = {
        "shuffled labels": {"color": LIGHT_GREY, "linewidth": 6},
        "true labels": {"color": "black"},
    }
    figure, (panel,) = create_figure(size=(2.4, 2.2), legend=legend)
    bins = np.linspace(min(0, *null_values, observed), 1, 41)
    panel.stairs(*np.histogram(null_values, bins), fill=True, color=LIGHT_GREY)
    panel.axvline(observed, color="black")
    panel.set(xlabel=f"Nested {view.metric_title}", ylabel="Permutations", xticks=[0, 0.5, 1])
    panel.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return figure


def draw_predictions(view: SearchView) -> Figure:
    """Draw a regression's held-out predictions, its residuals, and its bias-corrected gaps."""
    rows, name = view.get_predictions(view.primary_method), shorten_label(view.task_title, 20)
    y_true, y_pred = rows["label"], rows["predicted"]
    figure, panels = create_figure(3, left=0.7)
    plots = (
        ("Predicted against true", y_true, f"True {name}", y_pred, f"Predicted {name}"),
        ("Residuals", y_pred, f"Predicted {name}", y_pred - y_true, "Predicted less true"),
        ("The gap", y_true, f"True {name}", rows["gap"], "Gap"),
    )
    style: LineStyle = {"color": COLORS[0], "markersize": 2.8, "alpha": 0.6, "mew": 0}
    for panel, (title, x, x_label, y, y_label) in zip(panels, plots, strict=True):
        panel.plot(x, y, "o", **style, rasterized=len(rows) > _MAX_VECTOR_POINTS)
        panel.set(title=title, xlabel=x_label, ylabel=y_label)
        panel.locator_params(nbins=4)
    limits = [min(y_true.min(), y_pred.min()), max(y_true.max(), y_pred.max())]
    panels[0].plot(limits, limits, color=GREY, linewidth=0.8)
    for panel in panels[1:]:
        panel.axhline(0, color=GREY, linewidth=0.8)
    return figure


def draw_inner_scores(view: SearchView) -> Figure | None:
    """Draw a heatmap of the best mean inner score by family, neighbours and dimensions."""
    candidates, column = view.tables["candidates"], f"inner_{view.metric}"
    if "dimensions" not in candidates:
        return None
    rows = candidates[find_frequently_evaluated(candidates)].dropna(subset=["dimensions", column])
    rows = rows.assign(
        family=pd.Index(view.families).get_indexer(rows["embedding"]),
        neighbors=rows["neighbors"].fillna(0) if "neighbors" in rows else 0,
    )
    best = rows.groupby(["family", "neighbors", "dimensions"])[column].max().unstack()
    if best.size < 2:
        return None
    labels = [
        get_step_title(view.families[family]) + (f", K = {n_neighbors:g}" if n_neighbors else "")
        for family, n_neighbors in best.index
    ]
    scores, (n_rows, n_columns) = best.to_numpy(), best.shape
    is_annotated = best.size <= _MAX_ANNOTATED_CELLS and n_columns <= _MAX_ANNOTATED_COLUMNS
    size = (float(np.clip(0.5 * n_columns, 1.5, 7)), min(0.22 * n_rows, 7))
    left, right = estimate_label_margin(labels), 0.3 if is_annotated else 0.9
    figure, (panel,) = create_figure(size=size, left=left, right=right)
    edges = (np.arange(n + 1) - 0.5 for n in (n_columns, n_rows))
    mesh = panel.pcolormesh(*edges, scores, cmap="cividis")
    if is_annotated:
        midpoint = (np.nanmin(scores) + np.nanmax(scores)) / 2
        for y, x in np.argwhere(~np.isnan(scores)):
            color = "black" if scores[y, x] > midpoint + 1e-12 else "white"
            panel.text(x, y, f"{scores[y, x]:.3f}", ha="center", va="center", color=color, size=7)
    else:
        figure.colorbar(mesh, cax=panel.inset_axes((1 + 0.1 / size[0], 0, 0.1 / size[0], 1)))
    x_step, y_step = (math.ceil(n / _MAX_HEATMAP_LABELS) for n in (n_columns, n_rows))
    panel.set_xticks(range(0, n_columns, x_step), [f"{d:g}" for d in best.columns[::x_step]])
    panel.set_yticks(range(0, n_rows, y_step), labels[::y_step])
    panel.set(xlabel="Dimensions, d", ylim=(n_rows - 0.5, -0.5))
    panel.set_title(f"Inner {view.metric_title} (not performance)", loc="right")
    return figure


def _list_forest_rows(primary: SearchView, views: Sequence[SearchView]) -> list[_ForestRow]:
    return [
        _ForestRow(primary, method, shorten_label(primary.get_short_title(method), 26))
        for method in primary.overview_methods
    ] + [
        _ForestRow(view, view.primary_method, f"Set “{shorten_label(view.record.features, 16)}”")
        for view in views
        if view.record.task == primary.record.task and view is not primary
    ]


def _annotate_weights(
    panel: Axes, primary: SearchView, rows: Sequence[_ForestRow], x: float
) -> None:
    weights = {row["part"]: format_percent(row["weight"], 0) for row in primary.get_rows("weights")}
    texts = {-0.8: "Weight"}
    joint = next((name for name in weights if name not in primary.record.parts), "")
    for index, (view, method, _) in enumerate(rows):
        part = view.record.features if view.is_part_of_primary else view.get_family(method)
        texts[index] = weights.get(joint if view is primary and view.record.parts else part, "")
    transform = panel.get_yaxis_transform()
    for y, text in texts.items():
        panel.text(x, y, text, transform=transform, ha="right", va="center", color=GREY)


def _build_legend(view: SearchView, methods: Sequence[str]) -> dict[str, LineStyle]:
    return {view.get_short_title(method): get_method_style(view, method) for method in methods}


def _compute_dodge(x: FloatArray, methods: Sequence[str], method: str) -> float:
    """Return a small horizontal offset, so that the methods' error bars do not overlap."""
    return 0.007 * np.ptp(x) * (methods.index(method) - (len(methods) - 1) / 2)


def _plot_error_bars(
    panel: Axes,
    x: FloatArray,
    y: FloatArray,
    bounds: tuple[FloatArray, FloatArray],
    style: LineStyle,
) -> None:
    panel.vlines(x, *bounds, color=style["color"], linewidth=0.6, alpha=0.6)
    panel.plot(x, y, **style, markersize=2.5 if len(x) > 12 else 3.5)


def _format_integer_axis(panel: Axes, values: FloatArray, label: str) -> None:
    panel.set_xlabel(label)
    if len(values) <= _MAX_TICKS and np.diff(values).min() >= np.ptp(values) / 16:
        panel.set_xticks(values)
    else:
        panel.xaxis.set_major_locator(MaxNLocator(_MAX_TICKS, integer=True, steps=[1, 2, 5, 10]))
