"""Regression labels: detect a continuous label, and build its single task."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from search.cohort.columns import BoolArray, TextArray, is_number, map_distinct
from search.cohort.joins.rows import IdentifiedRows
from search.cohort.model import MIN_SUBJECTS, Cohort, Task
from search.cohort.names.inference import InferredRole, infer_role, is_age
from search.cohort.targets.classification import MAX_CLASSES
from search.cohort.validation.association import (
    LabelContrast,
    build_quantile_contrasts,
)
from search.cohort.validation.leakage import Leakage, find_rank_leakage
from search.config.data import DataConfig
from search.config.messages import StudyError, Suggestion
from trials.targets import RegressionTarget

# Up to the first count of distinct numbers a label is categorical; above the second, continuous.
_FEW_VALUES, _MANY_VALUES = 6, 10


class RegressionLabels:
    """The `LabelHandler` for regression."""

    def read_labels(self, rows: IdentifiedRows, label: str) -> TextArray:
        # `float` must parse the result, whatever the table's number format.
        numbers = rows.table.read_numbers(label)
        text = map_distinct("{:.15g}".format, np.nan_to_num(numbers))
        return np.where(np.isnan(numbers), "", text)

    def find_classes(self, labels: TextArray, data: DataConfig) -> dict[str, BoolArray]:
        return {}

    def build_contrasts(
        self,
        rows: IdentifiedRows,
        classes: Mapping[str, BoolArray],
        data: DataConfig,
        tasks: Sequence[Sequence[str]] | None,
    ) -> list[LabelContrast]:
        return build_quantile_contrasts(rows.subjects, rows.labels.astype(np.float64))

    def build_tasks(
        self, cohort: Cohort, tasks: Sequence[Sequence[str]] | None, positive: str | None
    ) -> list[tuple[Task, list[LabelContrast]]]:
        values = cohort.labels.astype(np.float64)
        if (n_groups := len(set(cohort.groups))) < 2 * MIN_SUBJECTS or np.ptp(values) == 0:
            raise StudyError(
                f"Regression needs at least {2 * MIN_SUBJECTS} subjects whose labels vary, but "
                f"{cohort.data.label!r} has {len(set(values)):,} distinct values among "
                f"{n_groups:,} subjects."
            )
        task = Task(cohort.data.label, (), np.arange(len(values)), RegressionTarget(values), ())
        return [(task, build_quantile_contrasts(cohort.subjects, values))]

    def find_leakage(
        self, table: pd.DataFrame, tested: BoolArray, task: Task, contrasts: list[LabelContrast]
    ) -> Leakage | None:
        return find_rank_leakage(table, tested, contrasts[0].rows, task.target.values)


def infer_continuous(rows: IdentifiedRows, data: DataConfig, label: str, has_tasks: bool) -> bool:
    """Return the `continuous` option: validated if given, or else inferred from the labels."""
    if data.continuous and has_tasks:
        raise StudyError(
            "A `continuous` label has no classes: remove `tasks` and `positive` (--positive)."
        )
    values = pd.unique(rows.labels)
    if data.continuous and len(values) and not any(map(str.isdigit, "".join(values))):
        raise StudyError(
            f"The label {label!r} holds text, such as {str(values[0])!r}, and no numbers. For "
            "classification, remove `continuous` (--continuous)."
        )
    if data.continuous is not None or data.classes or data.follow_up or has_tasks:
        return bool(data.continuous)
    if len(values) <= _FEW_VALUES or sum(map(is_number, values[:1000])) < 0.8 * len(values[:1000]):
        return False
    numbers = np.unique(rows.table.read_numbers(label))
    sizes = pd.Series(rows.subjects).groupby(rows.labels).nunique()
    consecutive = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    are_codes = consecutive and sizes.min() >= MIN_SUBJECTS and len(numbers) <= MAX_CLASSES
    has_continuous_name = is_age(label) or infer_role(label) is InferredRole.SCORE
    if has_continuous_name or (len(numbers) > _MANY_VALUES and not are_codes):
        return True
    if are_codes and len(numbers) <= _MANY_VALUES:
        return False
    raise StudyError(
        f"The label {label!r} has {len(numbers)} numbers from {numbers[0]:g} to {numbers[-1]:g}, "
        "which could be a regression target or class codes.",
        t"For regression, set {Suggestion('continuous', True)}; for classes, "
        t"{Suggestion('continuous', False)}.",
    )
