"""The sentences about methods that differ by target type, and their registry."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from search.config.messages import format_list
from trials.targets.regression import PREDICTION_INTERVAL_COVERAGE

if TYPE_CHECKING:
    from search.report.view import SearchView


class TargetWording(ABC):
    """The wording of one target type. A sentence or clause that does not apply is empty."""

    variance_estimator: str  # of the primary metric, with the fitted models held fixed
    importance_loss: str
    calibration: str
    custom_calibration = ""  # how a custom estimator departs from `calibration`
    weights_classes = False
    upper_bound = ""
    secondary_intervals = ""
    screening = ""
    metric_learning = ""
    custom_offset_clause = ""
    test_size_clause = ""
    prediction_interval = ""

    @abstractmethod
    def describe_tasks(self, views: Sequence[SearchView]) -> Iterator[str]:
        """Yield sentences on what was predicted, given the primary search of each task."""

    @abstractmethod
    def describe_scoring(self, views: Sequence[SearchView]) -> Iterator[str]:
        """Yield sentences on how held-out scores became predictions and metrics."""

    def describe_plain_tests(self, view: SearchView) -> str:
        """Return a caveat on the tests that are given only for comparison with published work."""
        return ""


class ClassificationWording(TargetWording):
    variance_estimator = "DeLong's variance"
    importance_loss = "log loss, with classes weighted equally,"
    calibration = (
        "A held-out score became a probability by a logistic slope that was fitted to its fold's "
        "inner scores, so without that subject, with classes weighted equally. Bayes's rule then "
        "moved it to the whole cohort's prevalence, which was the same for every fold. Predicted "
        "classes kept the equal weights."
    )
    custom_calibration = (
        "The exception was a method whose only classifier was a custom estimator: its predicted "
        "classes were the estimator's own, as were its probabilities if it gave any."
    )
    weights_classes = True
    upper_bound = "Its upper bound also allowed for two more subjects of the smallest class."
    secondary_intervals = (
        "Sensitivity and specificity had Wilson's intervals, widened in the same ratio."
    )
    screening = (
        "Without an embedding, a larger C was tried only while the inner AUC had not begun to fall."
    )
    test_size_clause = " of each class"

    def describe_tasks(self, views: Sequence[SearchView]) -> Iterator[str]:
        labels_change = False
        for view in views:
            predictions = view.get_predictions(view.primary_method)
            labels_change |= predictions.groupby("subject")["label"].nunique().max() > 1
            first_labels = predictions.drop_duplicates("subject")["label"]
            sizes = (
                f"{(first_labels == name).sum():,} subjects of class {name}"
                for name in view.record.classes
            )
            rows = _describe_row_count(view, len(first_labels))
            yield f"The task {view.task_title} had {format_list(sizes, 100)}{rows}."
        if labels_change:
            yield (
                "Labels changed between visits: subjects are counted, and stratified, by their "
                "first."
            )

    def describe_scoring(self, views: Sequence[SearchView]) -> Iterator[str]:
        class_counts = {len(view.record.classes) for view in views}
        if 2 in class_counts:
            threshold = "score 0"
            if views[0].results.study.evaluation.threshold == "otsu":
                threshold = "Otsu's threshold of the training subjects' inner scores"
            yield f"Two classes were parted at {threshold}."
        if max(class_counts) > 2:
            yield (
                "Of three or more classes the highest score won, and AUC is the mean of each "
                "class against the rest."
            )

    def describe_plain_tests(self, view: SearchView) -> str:
        delong = " and DeLong's test" if len(view.record.classes) == 2 else ""
        return (
            f"The plain p-values, of the paired bootstrap{delong}, are two-sided, so a loss gives "
            "a small p too. They treat cross-validated scores as fixed, and find too many "
            "differences: they are given for comparison with published work, and decide nothing."
        )


class RegressionWording(TargetWording):
    variance_estimator = "each subject's influence on the metric"
    importance_loss = "absolute error"
    calibration = (
        "The gap is a prediction's error less the line of the error on the true value, which was "
        "fitted to its fold's inner predictions, so without that subject."
    )
    metric_learning = "PGDM learned from the label's lowest third against its highest."
    custom_offset_clause = ", and the mean of their labels was added"
    prediction_interval = (
        f"Its {PREDICTION_INTERVAL_COVERAGE:.0%} range for a new subject is the prediction ± the "
        f"conformal {PREDICTION_INTERVAL_COVERAGE:.0%} quantile of the nested absolute errors."
    )

    def describe_tasks(self, views: Sequence[SearchView]) -> Iterator[str]:
        for view in views:
            n_subjects = view.get_predictions(view.primary_method)["subject"].nunique()
            rows = _describe_row_count(view, n_subjects)
            yield f"{view.task_title} was predicted by regression in {n_subjects:,} subjects{rows}."

    def describe_scoring(self, views: Sequence[SearchView]) -> Iterator[str]:
        yield (
            "R² and the mean absolute error are of the pooled held-out predictions, and r is of "
            "those less their fold's training mean, which would bias it downward."
        )


TARGET_WORDINGS: dict[str, TargetWording] = {
    "classification": ClassificationWording(),
    "regression": RegressionWording(),
}


def _describe_row_count(view: SearchView, n_subjects: int) -> str:
    n_rows = view.record.n_rows
    return "" if n_rows == n_subjects else f", with {n_rows:,} rows in all"
