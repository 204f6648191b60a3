import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from search.cohort import CORTICAL_REGIONS
from search.report import render_roc_png
from search.report.figures.canvas import use_report_style
from search.report.figures.classification import RocRenderer
from search.report.figures.features import draw_brain_maps, find_atlas_regions
from search.wording.formatting import format_number, format_p_value

LABELS = np.repeat([0, 1], 20)


def build_regions_table(*rows):
    return pd.DataFrame(rows, columns=["feature", "region", "side", "measure", "cortical"])


def locate_region(table, feature):
    """Return the centroid (x, y) of the feature's region, as fractions from the top left."""
    with use_report_style():
        regions = find_atlas_regions(table, list(table["feature"]))
        figure = draw_brain_maps({"": pd.Series({feature: 1.0})}, regions, "", 1)
        figure.canvas.draw()
    box, pixels = figure.axes[0].bbox, np.asarray(figure.canvas.buffer_rgba())[::-1]
    panel = pixels[int(box.y0) : int(box.y1), int(box.x0) : int(box.x1)][::-1]
    rows, columns = np.nonzero((panel[..., 0] > 80) & (panel[..., 1] < 20))
    assert len(rows) > 30
    return columns.mean() / panel.shape[1], rows.mean() / panel.shape[0]


def test_atlas_has_every_cortical_region_except_poles():
    sides = ("left", "right")
    table = build_regions_table(
        *((name + side, name, side, "area", True) for name in CORTICAL_REGIONS for side in sides)
    )
    absent = set(table["feature"]) - set(find_atlas_regions(table, list(table["feature"])))
    assert absent == {pole + side for pole in ("frontalpole", "temporalpole") for side in sides}


@pytest.mark.parametrize("structure", ["Caudate", "Hippocampus"])
def test_left_structures_are_drawn_on_left(structure):
    table = build_regions_table(
        *((side, structure, side, "volume", False) for side in ("left", "right"))
    )
    assert locate_region(table, "left")[0] < locate_region(table, "right")[0]


def test_left_cortex_is_lower_row_and_entorhinal_is_visible():
    table = build_regions_table(
        *((side, "entorhinal", side, "thickness", True) for side in ("left", "right"))
    )
    assert locate_region(table, "right")[1] < 0.5 < locate_region(table, "left")[1]


def test_roc_curve_is_never_flipped():
    def measure_curve_y(scores):
        image = Image.open(io.BytesIO(render_roc_png(LABELS, scores[:, None], ["CN", "AD"], "")))
        pixels = np.asarray(image).astype(int)
        return np.nonzero(pixels[..., 2] > pixels[..., 0] + 100)[0].mean() / image.height

    assert measure_curve_y(1.0 * LABELS) < measure_curve_y(-1.0 * LABELS) - 0.1


def test_roc_renderer_keeps_no_state_between_images():
    rng = np.random.default_rng(0)
    scores, multiclass_scores = rng.normal(size=(40, 1)), rng.normal(size=(40, 3))
    with use_report_style():
        renderer = RocRenderer(synthetic=False)
        renderer.render_png(
            LABELS, multiclass_scores, ["a", "b", "never seen"], "a long title " * 20
        )
        reused = renderer.render_png(LABELS, scores, ["CN", "AD"], "title")
    assert reused == render_roc_png(LABELS, scores, ["CN", "AD"], "title")


def test_numbers_use_journal_formatting():
    assert [format_number(-1e-9), format_number(-0.5, "+.2f"), format_number(np.nan)] == [
        "0.000",
        "−0.50",
        "–",
    ]
    assert [format_p_value(0.0), format_p_value(0.0404), format_p_value(np.nan)] == [
        "<0.001",
        "0.040",
        "–",
    ]


def test_unsigned_values_are_neither_red_nor_blue():
    table = build_regions_table(("left", "Hippocampus", "left", "volume", False))
    with use_report_style():
        regions = find_atlas_regions(table, ["left"])
        figure = draw_brain_maps({"": pd.Series({"left": 1.0})}, regions, "", 1, signed=False)
        figure.canvas.draw()
    red, green, blue = np.asarray(figure.canvas.buffer_rgba()).astype(int).T[:3]
    assert ((red > green + 30) & (blue > red + 30)).sum() > 30
    assert not (red > blue + 30).any()
    assert not (green > red + 30).any()
