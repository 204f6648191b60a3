"""The report's metrics and tables for regression."""

from collections.abc import Sequence
from types import MappingProxyType

from search.report.figures.canvas import FigureWriter
from search.report.tables import NamedCells, ReportTable, build_table
from search.report.view import CsvRow, SearchView, TargetReport, to_rows
from search.wording.formatting import METRIC_TITLES, choose_format, format_mean_sd, format_number
from trials.targets.regression import PREDICTION_INTERVAL_COVERAGE

_MAX_ERRORS = 10


class RegressionReport(TargetReport):
    template = "targets/regression.html.jinja"
    secondary_metric = "mae"
    overview_metric = "mae"
    ranking_metric = "r2"
    min_ranking_metric = -1
    overall_panel_title = ""
    nested_metrics = ("mae", "r")
    embedding_metrics = MappingProxyType({"MAE": "mae", "r": "r", "R²": "r2"})
    subgroup_metrics = ("r2", "mae", "r", "error", "gap", "coverage")
    forest_metric = "mae"  # R² would also depend on the label's variance in each subgroup
    importance_title = "Rise in error"
    min_effect_limit = 0.5
    interval_coverage = PREDICTION_INTERVAL_COVERAGE

    def get_format(self, view: SearchView, metric: str, n_decimals: int) -> str:
        if metric in ("mae", "error", "gap"):  # in the label's unit, so of any magnitude
            return choose_format(view.primary_result["mae"])
        return super().get_format(view, metric, n_decimals)

    def get_importance_format(self, max_importance: float) -> str:
        return choose_format(max_importance)

    def describe_effect_scope(self, view: SearchView) -> str:
        return f"at higher {view.task_title}"

    def format_repeat_cells(self, view: SearchView, row: CsvRow, reference: CsvRow) -> NamedCells:
        return {
            METRIC_TITLES[metric]: format_mean_sd(row, metric, view.get_format(metric))
            for metric in ("r2", "mae")
        }

    def save_method_figures(self, views: Sequence[SearchView], writer: FigureWriter) -> None:
        """Save nothing: the MLflow run of a regression method has no figure."""

    def build_largest_errors_table(self, view: SearchView) -> ReportTable | None:
        """Return the held-out rows with the largest absolute errors."""
        predictions, spec = view.get_predictions(view.primary_method), view.get_format("mae")
        errors = (predictions["predicted"] - predictions["label"]).abs()
        records: list[NamedCells] = [
            {
                "Row": row["id"],
                "True": format_number(row["label"], spec),
                "Predicted": format_number(row["predicted"], spec),
                "Error": format_number(row["predicted"] - row["label"], f"+{spec}"),
                "Gap": format_number(row["gap"], f"+{spec}"),
            }
            for row in to_rows(predictions.loc[errors.nlargest(_MAX_ERRORS).index])
        ]
        return build_table(records)
