"""Style, lay out and save figures.

Layout is computed in inches, because a layout engine would draw each figure twice.
"""

import io
import math
import re
import warnings
import zlib
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from search.config.messages import StudyError
from search.planning.grids import NO_EMBEDDING
from search.report.view import SearchView
from search.storage.files import read_table, slugify, write_file, write_table
from search.storage.transaction import Transaction
from search.wording.formatting import SYNTHETIC_MARK
from trials.families import FAMILIES

# The Okabe-Ito palette without its yellow. Markers and dashes distinguish series in greyscale.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#999933")
GREY, LIGHT_GREY, WARNING_COLOR = "#666666", "#BBBBBB", "#A84300"
CHAR_WIDTH = 0.068  # of a typical character, in inches
_MARKERS = "os^DvPX<>*"
_DPI = 150
_FOOTER_HEIGHT, _LEGEND_ROW_HEIGHT, _MIN_WIDTH = 0.22, 0.19, 3.2  # inches
_DIRECTORY = "figures"
_INDEX_COLUMNS = ("file", "kind", "task", "features", "method", "evaluation", "shows_subjects")

_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 8.5,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays editable and searchable
    "svg.hashsalt": "neurofold",
}

type LineStyle = dict[str, Any]  # keyword arguments of Line2D


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's rcParams in place of the user's, and restore those on exit."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_RC_PARAMS)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG still has the character
        yield


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def get_series_style(index: int) -> LineStyle:
    return {"color": get_color(index), "marker": _MARKERS[index % len(_MARKERS)]}


def get_method_style(view: SearchView, method: str) -> LineStyle:
    """Return the style of a method's family, which is the same in every figure."""
    family = view.get_family(method)
    if family == NO_EMBEDDING:
        return {"color": GREY, "marker": "x", "linestyle": "--"}
    if family is None:
        return {"color": "black", "marker": "*"}
    if family in FAMILIES:
        return get_series_style(list(FAMILIES).index(family) - 1)
    return get_series_style(zlib.crc32(family.encode())) | {"linestyle": ":"}


def shorten_label(text: str, max_length: float = 32) -> str:
    """Return `text`, elided in the middle if too long, without characters that XML forbids."""
    text = "".join(char if char.isprintable() else " " for char in text)
    half = max(int(max_length) // 2, 2)
    return text if len(text) <= max_length else f"{text[:half]}…{text[1 - half :]}"


def estimate_label_margin(labels: Iterable[str]) -> float:
    """Return the left margin, in inches, that fits these tick labels."""
    return 0.2 + CHAR_WIDTH * max(map(len, labels))


def create_figure(
    n_panels: int = 1,
    size: tuple[float, float] = (2.2, 2.2),
    *,
    n_columns: int = 3,
    left: float = 0.6,
    right: float = 0.15,
    top: float = 0.32,
    bottom: float = 0.48,
    legend: Mapping[str, LineStyle] | None = None,
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its grid of panels, with a legend and room for `add_footer`.

    `size` and the margins are those of each panel, in inches.
    """
    n_columns = min(n_columns, n_panels)
    cell_width, cell_height = left + size[0] + right, top + size[1] + bottom
    width = max(n_columns * cell_width, _MIN_WIDTH)
    labels = [shorten_label(label, 44) for label in legend or ()]
    entry_width = 0.6 + CHAR_WIDTH * max(map(len, labels), default=0)
    n_legend_rows = math.ceil(len(labels) / max(1, int(width / entry_width)))
    fits_beside = n_panels == 1 and _LEGEND_ROW_HEIGHT * len(labels) < size[1]
    if is_legend_beside := fits_beside and n_legend_rows > 3:
        width, n_legend_rows = cell_width + entry_width, 0
    n_rows = math.ceil(n_panels / n_columns)
    height = n_rows * cell_height + _LEGEND_ROW_HEIGHT * n_legend_rows + _FOOTER_HEIGHT
    figure = Figure((width, height), _DPI)
    FigureCanvasAgg(figure)
    panels = []
    for index in range(n_panels):
        x = index % n_columns * cell_width + left
        y = height - (index // n_columns + 1) * cell_height + bottom
        panel = figure.add_axes((x / width, y / height, size[0] / width, size[1] / height))
        # With fixed label coordinates, matplotlib need not measure every tick label.
        panel.xaxis.set_label_coords(0.5, -min(0.27, bottom) / size[1])
        panel.yaxis.set_label_coords(-(left - 0.19) / size[0], 0.5)
        panels.append(panel)
    if legend:
        handles = [Line2D([], [], **style) for style in legend.values()]
        options: dict[str, Any] = {"borderaxespad": 0, "borderpad": 0}
        if is_legend_beside:
            options |= {"loc": "center left", "bbox_to_anchor": (cell_width / width, 0.55)}
        else:
            options |= {"loc": "lower center", "bbox_to_anchor": (0.5, _FOOTER_HEIGHT / height)}
            options["ncols"] = math.ceil(len(labels) / n_legend_rows)
        figure.legend(handles, labels, **options)
    return figure, panels


def add_footer(figure: Figure, title: str, synthetic: bool) -> None:
    """Add the search's title and the synthetic mark, which a figure needs outside the report."""
    width, height = figure.get_size_inches()
    max_length = (width - 0.1 - (1 if synthetic else 0)) / (0.85 * CHAR_WIDTH)
    x, y = 0.05 / width, 0.06 / height
    figure.text(x, y, shorten_label(title, max_length), size=6.5, color=GREY)
    if synthetic:
        figure.text(
            1 - x, y, SYNTHETIC_MARK, size=7, color=WARNING_COLOR, ha="right", weight="bold"
        )


def encode_png(figure: Figure) -> bytes:
    """Return the canvas's current pixels as a PNG. `savefig` would draw the figure again."""
    pixels = np.asarray(figure.canvas.buffer_rgba())  # type: ignore[attr-defined]
    buffer = io.BytesIO()
    image = Image.fromarray(pixels).convert("RGB")
    image.save(buffer, "png", compress_level=2, dpi=(figure.dpi, figure.dpi))
    return buffer.getvalue()


class SavedFigure(NamedTuple):
    data_url: str  # of the SVG
    width: float  # inches
    stem: str  # the path relative to the study directory, without its suffix


class FigureWriter:
    """Save figures under `figures/` in a study directory, and list them in its index.csv."""

    def __init__(self, transaction: Transaction, synthetic: bool) -> None:
        self._transaction, self._synthetic = transaction, synthetic
        self._index_rows: dict[str, dict[str, Any]] = {}

    def save_figure(
        self,
        figure: Figure,
        kind: str,
        view: SearchView | None = None,
        *,
        number: int | None = None,
        synthetic: bool = False,
        **index_cells: Any,
    ) -> SavedFigure:
        """Save `figure` as SVG and PNG.

        `number` distinguishes several figures of one `kind` in a search. `index_cells` are the
        `method`, `evaluation` and `shows_subjects` of index.csv.
        """
        add_footer(figure, view.title if view else "", self._synthetic or synthetic)
        suffixes = [slugify(str(part)) for part in (index_cells.get("method"), number) if part]
        stem = "-".join([f"{_DIRECTORY}/{_get_file_prefix(view)}{kind}", *suffixes])
        figure.canvas.draw()
        self._write_file(f"{stem}.png", encode_png(figure), kind, view, **index_cells)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
        self._write_file(f"{stem}.svg", buffer.getvalue(), kind, view, **index_cells)
        data_url = f"data:image/svg+xml;base64,{b64encode(buffer.getvalue()).decode()}"
        return SavedFigure(data_url, figure.get_figwidth(), stem)

    def save_method_png(self, png: bytes, kind: str, view: SearchView, method: str) -> None:
        """Save an image for one method's MLflow run. The page does not show it."""
        name = re.sub(r"[^\w+]", "-", method)  # users choose the names of custom estimators
        path = f"{_DIRECTORY}/methods/{_get_file_prefix(view)}{kind}-{name}.png"
        self._write_file(path, png, kind, view, method=method, evaluation="nested")

    def write_index(self) -> None:
        """Write index.csv, and delete the files that only the previous index lists."""
        directory, index_name = self._transaction.directory, f"{_DIRECTORY}/index.csv"
        with suppress(StudyError, KeyError):
            previous_names = set(read_table(directory / index_name)["file"])
            for path in (directory / _DIRECTORY).rglob("*.*"):
                if (name := path.relative_to(directory).as_posix()) in previous_names:
                    self._transaction.delete(name, derived=True)
        index = pd.DataFrame(self._index_rows.values(), columns=_INDEX_COLUMNS)
        write_table(self._transaction.stage(index_name, derived=True), index)

    def _write_file(
        self, path: str, content: bytes, kind: str, view: SearchView | None, **index_cells: Any
    ) -> None:
        write_file(self._transaction.stage(path, derived=True), content)
        row = {"file": path, "kind": kind, "shows_subjects": False, **index_cells}
        if view:
            row |= {"task": view.record.task, "features": view.record.features}
        self._index_rows[path] = row


def _get_file_prefix(view: SearchView | None) -> str:
    """Return a search's prefix. Its number distinguishes searches whose slugs are equal."""
    if view is None:
        return ""
    return f"{view.index + 1}-{slugify(view.record.task)}-{slugify(view.record.features)}-"
