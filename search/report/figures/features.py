"""Draw values by feature: as bars, or on the flat brain atlases of the ggseg package."""

from collections.abc import Collection, Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import ggseg
import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PathCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from search.report.figures.canvas import (
    CHAR_WIDTH,
    GREY,
    LIGHT_GREY,
    LineStyle,
    create_figure,
    estimate_label_margin,
    shorten_label,
)
from search.report.view import SearchView

_SUBCORTICAL = "Subcortical volume"
# In the atlases' coordinates.
_CORTEX_WIDTH, _CORONAL_WIDTH, _SUBCORTEX_WIDTH, _HEIGHT, _SPACING = 1590, 1340, 2890, 1230, 150
_SUBCORTEX_SCALE = 0.8
_INCHES_PER_UNIT = 1 / 640
_OUTLINES = {
    "dk": ("lateral_left", "medial_left", "lateral_right", "medial_right"),
    "aseg": ("Coronal", "Sagittal"),
}
# An edge in the region's colour fills the space between shapes, and keeps thin regions visible.
_EDGE_WIDTH, _THIN_EDGE_WIDTH, _THIN_REGIONS = 0.6, 2.6, ("entorhinal", "fusiform")
_MISSING_COLOR, _OUTLINE_COLOR = "#D4D4D4", "#9A9A9A"
_SIGN_COLORS = {-1: "#67A9CF", 0: LIGHT_GREY, 1: "#EF8A62"}  # as in the brain maps


class AtlasRegion(NamedTuple):
    plate: str  # the title of a drawing, which shows one kind of measure
    shape: str


def find_atlas_regions(regions: pd.DataFrame, features: Collection[str]) -> dict[str, AtlasRegion]:
    """Return the atlas region of each of `features` that has one, given regions.csv."""
    atlas_regions = {}
    for row in regions.itertuples():
        side = "" if pd.isna(row.side) else row.side
        if row.cortical:
            region = AtlasRegion(f"Cortical {row.measure}", f"{row.region}_{side}")
        else:
            region = AtlasRegion(_SUBCORTICAL, f"{side.title()}-{row.region}".lstrip("-"))
        if row.feature in features and region.shape in _load_shapes(_get_atlas(region.plate)):
            atlas_regions[row.feature] = region
    return atlas_regions


def draw_brain_maps(
    series: Mapping[str, pd.Series],
    regions: Mapping[str, AtlasRegion],
    colorbar_label: str,
    limit: float,
    outlined: Collection[str] = (),
    signed: bool = True,
) -> Figure:
    """Draw a row of maps for each titled series of values by feature.

    Colours saturate at `limit`. Blue and red always mean smaller and larger, so values that are
    not `signed` are purple. The regions of the `outlined` features get a black edge.
    """
    plates = sorted({region.plate for region in regions.values()})
    widths = [
        _SUBCORTEX_SCALE * _SUBCORTEX_WIDTH if plate == _SUBCORTICAL else _CORTEX_WIDTH
        for plate in plates
    ]
    *starts, end = np.cumsum([_SPACING, *(width + _SPACING for width in widths)])
    width, height = end - _SPACING, len(series) * (_HEIGHT + _SPACING) - _SPACING
    size = (width * _INCHES_PER_UNIT, height * _INCHES_PER_UNIT)
    left = 0.3 if any(series) else 0.05
    figure, (panel,) = create_figure(size=size, left=left, right=0.85, bottom=0.05)
    panel.set(xlim=(0, width + 10), ylim=(height + 10, -10))
    panel.set_axis_off()
    ticks = [-limit, 0, limit] if signed else [0, limit]
    scale = ScalarMappable(Normalize(ticks[0], limit), "RdBu_r" if signed else "Purples")
    outlined_regions = {regions[feature] for feature in outlined if feature in regions}
    for index, (title, values) in enumerate(series.items()):
        top = index * (_HEIGHT + _SPACING)
        # If two features measure one region, the larger magnitude is drawn.
        values = values[values.index.isin(list(regions))].dropna().sort_values(key=abs)
        colors = dict(zip(map(regions.get, values.index), scale.to_rgba(values), strict=True))
        for plate, start in zip(plates, starts, strict=True):
            if plate == _SUBCORTICAL:
                transform = Affine2D().scale(_SUBCORTEX_SCALE).translate(start, top + 100)
                side_positions = ((1330, 1150), (0, 1150))
            else:
                transform = Affine2D().translate(start, top)
                side_positions = ((-50, 250), (-50, 900))
            collection = _build_plate(plate, colors, outlined_regions)
            collection.set_transform(transform + panel.transData)
            panel.add_collection(collection, autolim=False)
            for side, (x, y) in zip("RL", transform.transform(side_positions), strict=True):
                panel.text(x, y, side, color=GREY, size=7, ha="center", va="center")
        label = shorten_label(title, _HEIGHT * _INCHES_PER_UNIT / CHAR_WIDTH / 1.3)
        panel.text(-60, top + _HEIGHT / 2, label, rotation=90, ha="center", va="center", size=10)
    for plate, start, plate_width in zip(plates, starts, widths, strict=True):
        panel.text(start + plate_width / 2, -70, plate, ha="center", size=8.5)
    bar_height = 1.5 / size[1]
    bar = panel.inset_axes((1 + 0.1 / size[0], (1 - bar_height) / 2, 0.09 / size[0], bar_height))
    figure.colorbar(scale, cax=bar, ticks=ticks, format="%.2g", label=colorbar_label)
    bar.yaxis.set_label_coords(7, 0.5)
    return figure


def draw_importance_map(view: SearchView, regions: Mapping[str, AtlasRegion]) -> Figure:
    """Draw each region's importance, outlined where its interval lies above 0."""
    rows, outlined = _select_mapped_features(view, regions)
    values, label = rows["importance"].clip(0), view.target.importance_title
    return draw_brain_maps({"": values}, regions, label, values.max() or 1.0, outlined, False)


def draw_effect_map(view: SearchView, regions: Mapping[str, AtlasRegion]) -> Figure | None:
    """Draw each region's signed effect, outlined as in `draw_importance_map`."""
    rows, outlined = _select_mapped_features(view, regions)
    if "effect" not in rows or not rows["effect"].any():
        return None
    limit = max(rows["effect"].abs().max(), view.target.min_effect_limit)
    return draw_brain_maps({"": rows["effect"]}, regions, "Effect", limit, outlined)


def draw_importance_bars(view: SearchView, top: pd.DataFrame) -> Figure:
    """Draw the rows `top` of importance.csv, coloured by the sign of their effect."""
    signs = list(np.sign(top["effect"]).fillna(0)) if "effect" in top else [0] * len(top)
    legend: dict[str, LineStyle] = {
        view.describe_effect(sign): {"color": _SIGN_COLORS[sign], "linewidth": 6}
        for sign in (-1, 1)
        if sign in signs
    }
    bounds, colors = (top["importance_low"], top["importance_high"]), map(_SIGN_COLORS.get, signs)
    figure = _draw_bars(top, "importance", bounds, list(colors), 0.2, legend)
    figure.axes[0].set_xlabel(view.target.importance_title)
    return figure


def draw_metric_weights(top: pd.DataFrame) -> Figure:
    """Draw the rows `top` of metric_weights.csv, with standard deviations and selection rates."""
    bounds = (top["weight"] - top["weight_sd"]).clip(0), top["weight"] + top["weight_sd"]
    figure = _draw_bars(top, "weight", bounds, [LIGHT_GREY], 0.75)
    panel = figure.axes[0]
    panel.set_xlabel("Share of the metric's weight")
    for y, text in enumerate(["Selected", *(f"{rate:.0%}" for rate in top["selected"])], -1):
        panel.text(1.26, y, text, transform=panel.get_yaxis_transform(), ha="right", va="center")
    return figure


def _draw_bars(
    rows: pd.DataFrame,
    column: str,
    bounds: tuple[pd.Series, pd.Series],
    colors: list,
    right: float,
    legend: Mapping[str, LineStyle] | None = None,
) -> Figure:
    labels = [shorten_label(name, 38) for name in rows["feature"]]
    size, left = (2.6, 0.18 * len(rows) + 0.1), estimate_label_margin(labels)
    figure, (panel,) = create_figure(size=size, left=left, right=right, legend=legend)
    positions = range(len(rows))
    panel.hlines(positions, 0, rows[column], colors=colors, linewidth=8)
    panel.hlines(positions, *bounds, color="black", linewidth=0.8)
    panel.axvline(0, color=GREY, linewidth=0.6)
    panel.set_yticks(positions, labels)
    panel.set_ylim(len(rows) - 0.4, -0.6)
    panel.locator_params(axis="x", nbins=4)
    return figure


def _select_mapped_features(
    view: SearchView, regions: Mapping[str, AtlasRegion]
) -> tuple[pd.DataFrame, list[str]]:
    """Return the importance rows of `regions`, and the features whose interval lies above 0."""
    rows = view.tables["importance"].set_index("feature").loc[list(regions)]
    return rows, list(rows.index[rows["importance_low"] > 0])


def _build_plate(plate: str, colors: Mapping, outlined: Collection[AtlasRegion]) -> PathCollection:
    """Return the paths of one drawing: the background, the regions, then thin and outlined ones."""
    atlas = _get_atlas(plate)
    shapes = _load_shapes(atlas)
    background, default_width = (_OUTLINE_COLOR, _EDGE_WIDTH) if atlas == "dk" else ("#E8E8E8", 0)
    layers = [(shapes[name], background, _OUTLINE_COLOR, 0.4) for name in _OUTLINES[atlas]]
    top_layers = []
    for name, path in shapes.items():
        if name in _OUTLINES[atlas]:
            continue
        region, is_thin = AtlasRegion(plate, name), name.startswith(_THIN_REGIONS)
        color = colors.get(region, _MISSING_COLOR)
        width = _THIN_EDGE_WIDTH if is_thin else default_width
        if region in outlined:
            top_layers += [(path, "none", "black", width + 1.6), (path, color, color, width)]
        elif is_thin:
            top_layers += [(path, "none", background, width + 1), (path, color, color, width)]
        else:
            layers.append((path, color, color if width else _OUTLINE_COLOR, width or 0.4))
    paths, faces, edges, widths = zip(*layers, *top_layers, strict=True)
    return PathCollection(
        paths, facecolors=faces, edgecolors=edges, linewidths=widths, joinstyle="round"
    )


def _get_atlas(plate: str) -> str:
    return "aseg" if plate == _SUBCORTICAL else "dk"


@cache
def _load_shapes(atlas: str) -> dict[str, Path]:
    shapes = {}
    for file in sorted((files(ggseg) / "data" / atlas).iterdir(), key=lambda file: file.name):
        codes, vertices = ggseg._svg_parse_(file.read_text())
        side, separator, structure = file.name.partition("-")
        if side in ("Left", "Right"):  # decided by position, since ggseg swaps the caudates' names
            side = "Left" if vertices[0, 0] < _CORONAL_WIDTH / 2 else "Right"
        shapes[side + separator + structure] = Path(vertices, codes)
    return shapes
