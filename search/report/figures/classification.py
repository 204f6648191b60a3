"""Draw ROC curves, confusion matrices, reliability curves and decision curves."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from search.planning.grids import NO_EMBEDDING
from search.report.figures.canvas import (
    CHAR_WIDTH,
    GREY,
    LIGHT_GREY,
    LineStyle,
    add_footer,
    create_figure,
    encode_png,
    get_color,
    get_method_style,
    get_series_style,
    shorten_label,
    use_report_style,
)
from search.report.view import SearchView
from search.storage.files import get_score_columns
from search.wording.formatting import capitalize_first, format_percent, get_step_title
from trials.dataset import FloatArray, IntArray
from trials.inference.metrics import compute_confusion_matrix, iter_roc_curves

_MAX_GRID_PANELS, _MAX_LABELLED_CURVES, _MAX_ANNOTATED_CLASSES = 36, 10, 16
_LINE_STYLES = ("-", "--", "-.", ":")
_ROC_LABELS = ("False positive rate", "True positive rate")


def get_class_scores(view: SearchView, method: str) -> tuple[IntArray, FloatArray]:
    """Return the nested class indices, shape (n_rows,), and scores, shape (n_rows, n_scores)."""
    predictions, classes = view.get_predictions(method), view.record.classes
    labels = pd.Index(classes).get_indexer(predictions["label"])
    return labels, predictions[get_score_columns(classes)].to_numpy(float)


def count_confusions(view: SearchView, method: str, evaluation: str) -> IntArray:
    """Return the confusion matrix, shape (n_classes, n_classes), with true classes as rows."""
    predictions, classes = view.get_predictions(method, evaluation), pd.Index(view.record.classes)
    labels, predicted = (classes.get_indexer(predictions[name]) for name in ("label", "predicted"))
    return compute_confusion_matrix(labels, predicted, len(classes))


def draw_roc_curves(view: SearchView) -> Figure:
    """Draw the primary method and each family, in one panel for each class that has a score."""
    classes = view.record.classes
    scored_classes = classes[1:] if len(classes) == 2 else classes
    styles: dict[str, LineStyle] = {
        method: get_method_style(view, method) | {"marker": ""} for method in view.overview_methods
    }
    legend = {
        f"{view.get_short_title(method)}, AUC {view.get_result(method)['auc']:.2f}": style
        for method, style in styles.items()
    }
    figure, panels = create_figure(len(scored_classes), legend=legend)
    for method, style in reversed(styles.items()):
        curves = iter_roc_curves(*get_class_scores(view, method))
        for panel, (_, fpr, tpr) in zip(panels, curves, strict=True):
            panel.plot(fpr, tpr, **style, linewidth=1.6 if method == view.primary_method else 1)
    negative = shorten_label(classes[0], 14) if len(classes) == 2 else "the rest"
    for panel, name in zip(panels, scored_classes, strict=True):
        _format_unit_square(panel, *_ROC_LABELS)
        panel.set_title(f"{shorten_label(name, 14)} against {negative}")
    return figure


def list_binary_references(views: Sequence[SearchView]) -> list[SearchView]:
    """Return the reference search of each task with two classes."""
    return [view for view in views if view.is_reference and len(view.record.classes) == 2]


def draw_roc_grid(views: Sequence[SearchView]) -> Figure | None:
    """Draw each learner with and without an embedding, given the searches of binary tasks."""
    cells = [(view, family) for view in views for family in view.embeddings][:_MAX_GRID_PANELS]
    if not cells or (len(views) == 1 and (len(cells) > 1 or len(views[0].learners) == 1)):
        return None  # `draw_roc_curves` already compares the families of a single search
    learners = views[0].learners
    legend: dict[str, LineStyle] = {}
    for index, learner in enumerate(learners):
        title = capitalize_first(get_step_title(learner))
        legend[f"{title}, embedded"] = _get_learner_style(index, is_embedded=True)
        if views[0].has_baseline:
            legend[f"{title} alone"] = _get_learner_style(index, is_embedded=False)
    n_columns, side = (4, 1.9) if len(cells) % 4 == 0 else (3, 2.2)
    figure, panels = create_figure(len(cells), (side, side), n_columns=n_columns, legend=legend)
    for panel, (view, embedding) in zip(panels, cells, strict=True):
        for index, learner in enumerate(learners):
            methods = view.get_learner_methods(learner)
            for family in view.families:
                if family in (NO_EMBEDDING, embedding) and family in methods:
                    ((_, fpr, tpr),) = iter_roc_curves(*get_class_scores(view, methods[family]))
                    panel.plot(fpr, tpr, **_get_learner_style(index, family == embedding))
        _format_unit_square(panel, *_ROC_LABELS)
        title = get_step_title(embedding)
        task = shorten_label(view.task_title, (side + 0.4) / CHAR_WIDTH - len(title))
        panel.set_title(f"{task}: {title}")
    return figure


def draw_validation_roc(view: SearchView, roc: pd.DataFrame) -> Figure | None:
    """Draw the stored ROC curves of all subjects in an external validation."""
    if roc.empty:
        return None
    curves = roc.query("variable == 'all'").groupby("class", sort=False)
    legend: dict[str, LineStyle] = {
        name: {"color": get_color(view.record.classes.index(name))} for name, _ in curves
    }
    figure, (panel,) = create_figure(legend=legend)
    for name, points in curves:
        panel.plot(points["false_positive_rate"], points["true_positive_rate"], **legend[name])
    _format_unit_square(panel, *_ROC_LABELS)
    return figure


def draw_confusion_matrix(view: SearchView) -> Figure:
    """Draw the primary method's nested confusion matrix, shaded by fraction of the true class."""
    counts = count_confusions(view, view.primary_method, "nested")
    fractions, n_classes = counts / counts.sum(axis=1, keepdims=True), len(counts)
    side = float(np.clip(0.55 * n_classes, 2.2, 6))
    labels = [shorten_label(name, 14) for name in view.record.classes]
    label_width = CHAR_WIDTH * max(map(len, labels))
    is_rotated = label_width > side / n_classes
    bottom = 0.35 + (label_width if is_rotated else 0.13)
    figure, (panel,) = create_figure(size=(side, side), left=0.45 + label_width, bottom=bottom)
    edges = np.arange(n_classes + 1) - 0.5
    panel.pcolormesh(edges, edges, fractions, cmap="Blues", vmin=0, vmax=1)
    if n_classes <= _MAX_ANNOTATED_CLASSES:
        for (row, column), fraction in np.ndenumerate(fractions):
            text = f"{counts[row, column]}\n{fraction:.0%}"
            color = "white" if fraction > 0.6 else "black"
            panel.text(column, row, text, ha="center", va="center", color=color)
    panel.set_xticks(range(n_classes), labels, rotation=90 if is_rotated else 0)
    panel.set_yticks(range(n_classes), labels)
    panel.xaxis.set_label_coords(0.5, -(bottom - 0.21) / side)
    panel.set(xlabel="Predicted class", ylabel="True class", ylim=(edges[-1], edges[0]))
    panel.set_title(f"{view.get_title(view.primary_method)}, nested")
    return figure


def draw_calibration(view: SearchView) -> Figure:
    """Draw each class's reliability curve."""
    curves = view.tables["calibration"].groupby("class", sort=False)
    legend = {name: get_series_style(view.record.classes.index(name)) for name, _ in curves}
    figure, (panel,) = create_figure(legend=legend)
    for name, points in curves:
        panel.plot(points["probability"], points["observed"], **legend[name])
    _format_unit_square(panel, "Predicted probability", "Observed share")
    return figure


def draw_net_benefit(view: SearchView) -> Figure:
    """Draw the decision curve at each prevalence."""
    legend: dict[str, LineStyle] = {
        "by the model": {"color": "black"},
        "on everyone": {"color": GREY, "linestyle": "--"},
        "on no one": {"color": LIGHT_GREY},
    }
    curves = view.tables["net_benefit"].groupby("prevalence", sort=False)
    figure, panels = create_figure(curves.ngroups, (2.4, 2.2), left=0.7, legend=legend)
    for panel, (prevalence, rows) in zip(panels, curves, strict=True):
        panel.axhline(0, **legend["on no one"])
        panel.plot(rows["threshold"], rows["act_on_all"], **legend["on everyone"])
        panel.plot(rows["threshold"], rows["net_benefit"], **legend["by the model"])
        panel.set(xlim=(0, min(1, max(0.1, 10 * prevalence))), xlabel="Risk at which one would act")
        panel.set(ylim=(-0.2 * prevalence, 1.05 * prevalence), ylabel="Net benefit")
        panel.locator_params(nbins=4)
        panel.set_title(f"Prevalence {format_percent(prevalence)}")
    return figure


class RocRenderer:
    """Render many small ROC images by blitting: the axes are drawn only once."""

    def __init__(self, synthetic: bool) -> None:
        self._figure, (panel,) = create_figure(size=(2.6, 2.6), top=0.55)
        self._figure.set_dpi(100)
        _format_unit_square(panel, *_ROC_LABELS)
        add_footer(self._figure, "", synthetic)
        self._figure.canvas.draw()
        self._background = self._figure.canvas.copy_from_bbox(self._figure.bbox)  # type: ignore[attr-defined]
        (self._curve,) = panel.plot([], [])
        self._label = panel.text(1, 0, "", ha="right")
        self._title = self._figure.text(0.5, 0.985, "", ha="center", va="top")

    def render_png(
        self, labels: IntArray, scores: FloatArray, classes: Sequence[str], title: str
    ) -> bytes:
        """Return a PNG. The parameters are those of `render_roc_png`."""
        self._figure.canvas.restore_region(self._background)  # type: ignore[attr-defined]
        curves = list(iter_roc_curves(labels, scores))
        for index, (label, fpr, tpr) in enumerate(curves):
            color, linestyle = get_color(index), _LINE_STYLES[index % len(_LINE_STYLES)]
            self._curve.set(data=(fpr, tpr), color=color, linestyle=linestyle)
            self._figure.draw_artist(self._curve)
            if len(curves) <= _MAX_LABELLED_CURVES:
                auc = (fpr[1:] - fpr[:-1]) @ (tpr[1:] + tpr[:-1]) / 2
                text = f"{shorten_label(classes[label], 20)}: AUC {auc:.3f}"
                self._label.set(text=text, y=0.02 + 0.06 * (len(curves) - 1 - index), color=color)
                self._figure.draw_artist(self._label)
        self._title.set_text(textwrap.fill(shorten_label(title, 130), 48))
        self._figure.draw_artist(self._title)
        return encode_png(self._figure)


def render_roc_png(
    labels: IntArray,
    scores: FloatArray,
    classes: Sequence[str],
    title: str,
    synthetic: bool = False,
) -> bytes:
    """Return a PNG of the second class's ROC curve or, with more classes, of each one-vs-rest.

    `labels` has shape (n_rows,) and indexes `classes`; `scores` has shape (n_rows, n_scores).
    """
    with use_report_style():
        return RocRenderer(synthetic).render_png(labels, scores, classes, title)


def _format_unit_square(panel: Axes, x_label: str, y_label: str) -> None:
    panel.plot([0, 1], [0, 1], color=LIGHT_GREY, linewidth=0.7)
    panel.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    panel.set(xlabel=x_label, ylabel=y_label)


def _get_learner_style(index: int, is_embedded: bool) -> LineStyle:
    linestyle, linewidth = ("-", 1.3) if is_embedded else ("--", 0.9)
    return {"color": get_color(index), "linestyle": linestyle, "linewidth": linewidth}
