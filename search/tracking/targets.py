"""What is logged differently for each target type.

The MLflow process imports this module, so the numerical packages are imported locally.
"""

import csv
import io
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Protocol

import pandas as pd

from search.storage.files import format_csv, get_score_columns
from search.tracking.records import (
    ESTIMATE_SUFFIXES,
    Artifact,
    Row,
    TrackedValidation,
    make_key_slugs,
)


class TargetTracking(Protocol):
    """The metrics, parameters and artifacts that are specific to one target type."""

    metric: str  # the primary metric, a column of the views that list all studies

    def get_class_metrics(self, rows: Iterable[Row], classes: Sequence[str]) -> dict[str, float]:
        """Return a method's per-class metrics, from its rows of the `classes` table."""

    def build_artifacts(self, predictions: pd.DataFrame, classes: Sequence[str]) -> list[Artifact]:
        """Return the aggregate artifacts that summarize held-out predictions."""

    def get_validation_params(self, validation: TrackedValidation) -> dict[str, str]:
        """Return the additional parameters of an external validation's run."""

    def build_validation_artifacts(self, validation: TrackedValidation) -> list[Artifact]:
        """Return the aggregate artifacts of an external validation's run."""


class ClassificationTracking:
    """Adds per-class AUCs, ROC curves and confusion matrices.

    ROC thresholds are omitted, because each one is a subject's score.
    """

    metric = "auc"

    def get_class_metrics(self, rows: Iterable[Row], classes: Sequence[str]) -> dict[str, float]:
        slugs = make_key_slugs(classes)
        return {
            f"class_auc{suffix}.{slugs[row['class']]}": row[f"auc{suffix}"]
            for row in rows
            for suffix in ESTIMATE_SUFFIXES
        }

    def build_artifacts(self, predictions: pd.DataFrame, classes: Sequence[str]) -> list[Artifact]:
        from search.storage.results import ROC_COLUMNS, compute_roc_rows
        from trials.inference.metrics import compute_confusion_matrix

        labels, predicted = (
            pd.Index(classes).get_indexer(predictions[name]) for name in ("label", "predicted")
        )
        scores = predictions[get_score_columns(classes)].to_numpy()
        counts = compute_confusion_matrix(labels, predicted, len(classes)).tolist()
        return [
            _build_class_table("roc.csv", ROC_COLUMNS, compute_roc_rows(classes, labels, scores)),
            _build_class_table(
                "confusion.csv",
                ["label", *(f"predicted_{name}" for name in classes)],
                [(name, *row) for name, row in zip(classes, counts, strict=True)],
            ),
        ]

    def get_validation_params(self, validation: TrackedValidation) -> dict[str, str]:
        return {"positive": validation.classes[1]} if len(validation.classes) == 2 else {}

    def build_validation_artifacts(self, validation: TrackedValidation) -> list[Artifact]:
        from search.storage.results import ROC_COLUMNS

        contents = {
            "roc.csv": format_csv(validation.roc[list(ROC_COLUMNS)]).encode(),
            "confusion.csv": format_csv(validation.confusion).encode(),
            "roc.png": validation.roc_png,
        }
        return [Artifact(name, content, is_aggregate=True) for name, content in contents.items()]


class RegressionTracking:
    """Adds nothing to the metrics of the result tables."""

    metric = "r2"

    def get_class_metrics(self, rows: Iterable[Row], classes: Sequence[str]) -> dict[str, float]:
        return {}

    def build_artifacts(self, predictions: pd.DataFrame, classes: Sequence[str]) -> list[Artifact]:
        return []

    def get_validation_params(self, validation: TrackedValidation) -> dict[str, str]:
        return {}

    def build_validation_artifacts(self, validation: TrackedValidation) -> list[Artifact]:
        return []


TARGET_TRACKING: dict[str, TargetTracking] = {
    "classification": ClassificationTracking(),
    "regression": RegressionTracking(),
}


def _build_class_table(name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Artifact:
    """Return a CSV of (class name, *numbers) rows. With pandas, a study's tables take seconds."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerow(header)
    buffer.writelines(",".join([_escape_cell(row[0]), *map(repr, row[1:])]) + "\n" for row in rows)
    return Artifact(name, buffer.getvalue().encode(), is_aggregate=True)


@cache
def _escape_cell(text: str) -> str:
    return format_csv(pd.DataFrame({"x": [text]})).removeprefix("x\n").removesuffix("\n")
