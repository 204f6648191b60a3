"""The report's metrics and tables for classification."""

from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from search.report.figures.canvas import FigureWriter
from search.report.figures.classification import RocRenderer, count_confusions, get_class_scores
from search.report.performance import list_main_methods
from search.report.tables import Cell, NamedCells, ReportTable, Row, build_table
from search.report.view import CsvRow, SearchView, TargetReport
from search.wording.formatting import (
    EVALUATION_TITLES,
    format_estimate,
    format_interval,
    format_mean_sd,
    format_number,
    format_percent,
)

_MAX_MISCLASSIFIED = 10


class ClassificationReport(TargetReport):
    template = "targets/classification.html.jinja"
    secondary_metric = "accuracy"
    overview_metric = "balanced_accuracy"
    ranking_metric = "accuracy"
    min_ranking_metric = 0
    overall_panel_title = "All classes"
    nested_metrics = ("accuracy", "balanced_accuracy", "sensitivity", "specificity")
    embedding_metrics = MappingProxyType(
        {"ACC": "accuracy", "SEN": "sensitivity", "SPE": "specificity", "AUC": "auc"}
    )
    subgroup_metrics = ("auc", "sensitivity", "specificity")
    forest_metric = "auc"
    importance_title = "Rise in log loss"
    min_effect_limit = 0.8

    def get_importance_format(self, max_importance: float) -> str:
        return ".4f"

    def describe_effect_scope(self, view: SearchView) -> str:
        return f"in {view.record.classes[-1]}"

    def format_repeat_cells(self, view: SearchView, row: CsvRow, reference: CsvRow) -> NamedCells:
        improvement = np.nan
        if row is not reference and row["accuracy"] != 0:
            improvement = 100 * (reference["accuracy"] / row["accuracy"] - 1)
        heading = f"of “{view.get_title(view.reference_method)}” over it"
        return {
            "Accuracy (%)": format_mean_sd(row, "accuracy", ".1f", 100),
            "AUC": format_mean_sd(row, "auc", ".3f"),
            ("Relative improvement (%)", heading): format_number(improvement, "+.2f"),
        }

    def save_method_figures(self, views: Sequence[SearchView], writer: FigureWriter) -> None:
        renderer = RocRenderer(views[0].results.manifest.synthetic)
        for view in views:
            for method in view.methods:
                title = f"{view.title} · {view.get_title(method)}, nested"
                png = renderer.render_png(
                    *get_class_scores(view, method), view.record.classes, title
                )
                writer.save_method_png(png, "roc", view, method)

    def build_class_table(self, view: SearchView) -> ReportTable | None:
        """Return each class's one-vs-rest AUC under the main methods."""
        records: dict[str, NamedCells] = {}
        for row in view.get_rows("classes"):
            if (method := row["method"]) in list_main_methods(view):
                record = records.setdefault(method, {"Method": view.get_title(method)})
                record["AUC against the rest", row["class"]] = format_estimate(row, "auc")
        return build_table(list(records.values()))

    def build_bootstrap_table(self, view: SearchView) -> ReportTable | None:
        """Return each method's AUC with its plain bootstrap interval."""
        records: list[NamedCells] = [
            {
                "Method": view.get_title(method),
                "AUC": format_number(view.get_result(method)["auc"]),
                "Plain bootstrap": format_interval(view.get_result(method), "plain_bootstrap"),
            }
            for method in view.distinct_methods
        ]
        return build_table(records)

    def build_confusion_table(self, view: SearchView) -> ReportTable:
        """Return the reference method's confusion matrix, summed over each evaluation's splits."""
        classes, rows = view.record.classes, []
        for evaluation, title in EVALUATION_TITLES.items():
            if not view.get_result(view.reference_method, evaluation):
                continue
            style = "optimistic" if evaluation == "paper" else ""
            counts = count_confusions(view, view.reference_method, evaluation)
            with np.errstate(invalid="ignore"):  # a class that is never predicted has no precision
                recalls, precisions = (counts.diagonal() / counts.sum(axis) for axis in (1, 0))
            rows.append(Row([Cell(title.capitalize(), span=len(classes) + 2)], f"group {style}"))
            rows += [
                Row([name, *(f"{n:,}" for n in class_counts), format_percent(recall)], style)
                for name, class_counts, recall in zip(classes, counts, recalls, strict=True)
            ]
            rows.append(Row(["Precision", *map(format_percent, precisions), ""], f"minor {style}"))
        group_header = [Cell(""), Cell("Predicted class", span=len(classes)), Cell("")]
        return ReportTable(["True class", *classes, "Recall"], rows, group_header=group_header)

    def build_misclassified_table(self, view: SearchView) -> ReportTable | None:
        """Return the subjects that were most often misclassified."""
        records: list[NamedCells] = []
        for row in view.get_rows("misclassified")[:_MAX_MISCLASSIFIED]:
            records.append(
                {
                    "Subject": row["subject"],
                    "Class": row["label"],
                    "Taken for": row["predicted"],
                    "Wrong": f"{row['wrong']} of {row['tested']}",
                    "Probability of own class": format_number(row["probability"], ".2f"),
                }
            )
            if row["flagged"]:
                records[-1]["Scan"] = Cell("flagged", "strong")
        return build_table(records, n_label_columns=3)

    def get_prevalence(self, view: SearchView) -> dict[str, float]:
        """Return the prevalence of each class that is assessed for calibration.

        It is empty for formats 1 and 2, whose probabilities are for equally common classes.
        """
        rows = view.get_rows("calibration")
        return {row["class"]: row["prevalence"] for row in rows if "prevalence" in row}

    def build_calibration_table(self, view: SearchView) -> ReportTable | None:
        """Return the Brier score and the calibration line, or None for format 1."""
        result, equal = view.primary_result, [1 / len(view.record.classes)]
        fractions = np.array(list(self.get_prevalence(view).values()) or equal)
        measures = {
            "brier": (
                "Brier score",
                f"0; guessing gives {np.mean(fractions * (1 - fractions)):.3f}",
            ),
            "calibration_slope": ("Calibration slope", "1; less is overconfident"),
            "calibration_intercept": ("Calibration intercept", "0"),
        }
        records: list[NamedCells] = [
            {"Measure": title, "Ideal": ideal, "Found": format_number(result[column])}
            for column, (title, ideal) in measures.items()
        ]
        return build_table(records, n_label_columns=2) if "brier" in result else None

    def build_predictive_values_table(self, view: SearchView) -> ReportTable | None:
        """Return the positive and negative predictive values at each prevalence."""
        records: list[NamedCells] = [
            {
                "Prevalence": format_percent(row["prevalence"])
                + ("" if row["stated"] else ", as here"),
                ("Predictive value", "Positive"): format_estimate(row, "ppv"),
                ("Predictive value", "Negative"): format_estimate(row, "npv"),
            }
            for row in view.get_rows("predictive_values")
        ]
        return build_table(records)
