"""Saved views for MLflow's UI, which by default shows no metric column and charts only ten runs.

Each view is stored as an experiment tag. The views of all studies are listed in the UI's menu.
Per-search views are too numerous for the menu, so the study's description links to them.
"""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence

from search.tracking.records import ESTIMATE_SUFFIXES, View
from search.tracking.targets import TARGET_TRACKING

MENU_VERSION_TAG = "neurofold.views"
SEARCH_TAG = "neurofold.search"  # a run tag: the key of the search that the run belongs to
AXIS_PARAMS = {"axis.K": "neighbors", "axis.d": "dimensions", "axis.C": "C"}
_SEARCH_COLUMNS = ("params.`task`", "params.`features`")
_COLUMN_WIDTHS = {"tags.`verdict`": 440, "tags.`gains`": 700, "params.`task`": 150}


def build_methods_view(search_key: str, metric: str) -> View:
    columns = _format_columns("metrics", *_add_interval_keys(metric, f"{metric}_gain"))
    columns += _format_columns("tags", "gain_verdict")
    state = _build_table_state(_build_filter("method", search_key), columns, metric)
    return View(f"{search_key}-methods", state)


def build_repeats_view(search_key: str, metric: str) -> View:
    metrics = (f"repeat_{metric}", f"repeat_baseline_{metric}")
    columns = _format_columns("metrics", *metrics)
    table = _build_table_state(_build_filter("repeat", search_key), columns, metrics[0])
    charts = _build_chart_state(*({"type": "BAR", "metricKey": name} for name in metrics))
    return View(f"{search_key}-repeats", table | charts)


def build_candidates_view(search_key: str, metric: str) -> View:
    state = _build_candidates_state(_build_filter("candidate", search_key), metric, ())
    return View(f"{search_key}-settings", state)


def _build_filter(kind: str, search_key: str) -> str:
    return f"tags.kind = '{kind}' AND tags.`{SEARCH_TAG}` = '{search_key}'"


def _add_interval_keys(*metrics: str) -> list[str]:
    return [metric + suffix for metric in metrics for suffix in ESTIMATE_SUFFIXES]


def _format_columns(namespace: str, *names: str) -> list[str]:
    return [f"{namespace}.`{name}`" for name in names]


def _build_table_state(
    run_filter: str, columns: Sequence[str], sort_metric: str | None = None
) -> dict[str, object]:
    """Return a table's state. With `sort_metric` the UI lists runs flat, otherwise nested."""
    columns = list(dict.fromkeys([*columns, *_SEARCH_COLUMNS, "tags.`synthetic`"]))
    state: dict[str, object] = {"searchFilter": run_filter, "selectedColumns": columns}
    state["columnOrder"] = columns
    state["columnWidths"] = {
        name: _COLUMN_WIDTHS.get(name, max(80, 7 * len(name.split("`")[1]) + 35))
        for name in columns
    }
    if sort_metric:
        state |= {"orderByKey": f"metrics.`{sort_metric}`", "orderByAsc": False}
    return state


def _build_chart_state(*charts: Mapping[str, object]) -> dict[str, object]:
    return {
        "runsHiddenMode": "SHOW_ALL",
        "compareRunSections": [
            {"uuid": "own", "name": "neurofold", "display": True, "columns": len(charts)}
        ],
        "compareRunCharts": [
            {"uuid": f"own{index}", "metricSectionId": "own", **chart}
            for index, chart in enumerate(charts)
        ],
    }


def _build_candidates_state(
    run_filter: str, metric: str, extra_axes: Sequence[str]
) -> dict[str, object]:
    inner_metric, steps = f"inner_selection_{metric}", ("embedding", "classifier")
    columns = _format_columns("metrics", inner_metric, "folds_won")
    columns += _format_columns("params", *steps, *AXIS_PARAMS.values())
    chart = {
        "type": "PARALLEL",
        "selectedParams": [*extra_axes, *steps, *AXIS_PARAMS],
        "selectedMetrics": [inner_metric],
        "showAllRuns": True,
    }
    return _build_table_state(run_filter, columns, inner_metric) | _build_chart_state(chart)


# The UI hides a column that no run has, so every target type's metric can be listed.
_METRICS = [tracking.metric for tracking in TARGET_TRACKING.values()]
_RESULT_COLUMNS = [
    *_format_columns("metrics", *_add_interval_keys(*_METRICS)),
    *_format_columns("tags", "verdict"),
    *_SEARCH_COLUMNS,
    *_format_columns("params", "searches"),
    *_format_columns("tags", "gains"),
]
STUDIES_VIEW = View("neurofold-results", _build_table_state("tags.kind = 'study'", _RESULT_COLUMNS))
_MENU_VIEWS = (
    STUDIES_VIEW,
    View(
        "neurofold-searches", _build_table_state("tags.headline = 'True'", _RESULT_COLUMNS, "auc")
    ),
    View(
        "neurofold-settings",
        _build_candidates_state(
            "metrics.inner_selection_auc >= 0", "auc", ("study", "task", "features")
        ),
    ),
)
MENU_TAGS = {
    name: json.dumps({"name": view.key, "createdAt": int(time.time() * 1000), "state": state})
    for view in _MENU_VIEWS
    for name, state in view.tags.items()
} | {MENU_VERSION_TAG: hashlib.sha256(repr(_MENU_VIEWS).encode()).hexdigest()[:16]}
