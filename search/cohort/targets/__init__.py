"""Turn labels into tasks, with one `LabelHandler` per target type."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import pandas as pd

from search.cohort.columns import BoolArray, TextArray
from search.cohort.joins.rows import IdentifiedRows
from search.cohort.model import Cohort, Task
from search.cohort.targets.classification import ClassificationLabels
from search.cohort.targets.regression import RegressionLabels
from search.cohort.validation.association import LabelContrast, compute_association
from search.cohort.validation.leakage import Leakage
from search.cohort.validation.sites import find_confounding_sites
from search.config.data import CONFOUNDS_SET, DataConfig
from search.config.messages import StudyError, Suggestion, format_list

_MIN_CONFOUND_AUC, _MAX_CONFOUND_P_VALUE = 0.6, 0.003


class LabelHandler(Protocol):
    """The steps of building a cohort that depend on the target type."""

    def read_labels(self, rows: IdentifiedRows, label: str) -> TextArray:
        """Return the canonical text of each row's label, shape (n_rows,); "" is missing."""

    def find_classes(self, labels: TextArray, data: DataConfig) -> dict[str, BoolArray]:
        """Return the row mask of each class; empty if the target type has no classes."""

    def build_contrasts(
        self,
        rows: IdentifiedRows,
        classes: Mapping[str, BoolArray],
        data: DataConfig,
        tasks: Sequence[Sequence[str]] | None,
    ) -> list[LabelContrast]:
        """Return the contrasts of all tasks. An invalid task has none, and is rejected later."""

    def build_tasks(
        self, cohort: Cohort, tasks: Sequence[Sequence[str]] | None, positive: str | None
    ) -> list[tuple[Task, list[LabelContrast]]]:
        """Return each task with its contrasts, or raise StudyError if one is invalid."""

    def find_leakage(
        self, table: pd.DataFrame, tested: BoolArray, task: Task, contrasts: list[LabelContrast]
    ) -> Leakage | None:
        """Return columns in the mask `tested` that reveal the target, or None."""


LABEL_HANDLERS: dict[str, LabelHandler] = {
    "classification": ClassificationLabels(),
    "regression": RegressionLabels(),
}


def get_target_type(data: DataConfig) -> str:
    """Return the target type that the options of a resolved data section select."""
    return "regression" if data.continuous else "classification"


def resolve_tasks(
    cohort: Cohort, tasks: Sequence[Sequence[str]] | None, positive: str | None
) -> list[Task]:
    """Return the study's tasks, checked for target leakage and annotated with confounders."""
    handler = LABEL_HANDLERS[cohort.target_type]
    # A feature that the study lists by name is exempt from the leakage check.
    sets = (columns for name, columns in cohort.feature_sets.items() if name != CONFOUNDS_SET)
    implicit = set().union(*sets) - cohort.explicit_features
    tested = np.fromiter(map(implicit.__contains__, cohort.table.columns.tolist()), bool)
    resolved = []
    for task, contrasts in handler.build_tasks(cohort, tasks, positive):
        if leakage := handler.find_leakage(cohort.table, tested, task, contrasts):
            names = format_list(map(repr, leakage.columns))
            exclude = Suggestion("exclude", [*cohort.data.exclude, *leakage.columns])
            include = Suggestion("include", [*cohort.data.include, *leakage.columns])
            raise StudyError(
                f"Column{'s' if leakage.columns[1:] else ''} {names} {leakage.finding} the label "
                f"in {task.name}, which suggests target leakage.",
                t"List what depends on the outcome under {exclude}, or valid features under "
                t"{include}.",
            )
        resolved.append(_annotate_confounders(task, cohort, contrasts))
    return resolved


def _annotate_confounders(task: Task, cohort: Cohort, contrasts: Sequence[LabelContrast]) -> Task:
    sites = find_confounding_sites(cohort.possible_sites, task.rows, contrasts, task.name)
    notices = list(sites.notices)
    for name in dict.fromkeys((*cohort.confounds, *cohort.inferred_age_columns)):
        column = cohort.table[name]
        values = column.fillna("").to_numpy(object) if column.dtype == object else column.to_numpy()
        auc, p_value = compute_association(values, contrasts)
        is_weak = auc < _MIN_CONFOUND_AUC or p_value > _MAX_CONFOUND_P_VALUE
        if is_weak or name in cohort.possible_sites:
            continue
        confounds = Suggestion("confounds", [*cohort.confounds, name])
        advice = f"The result may reflect it: consider {confounds}."
        if name in cohort.confounds:
            advice = "Compare the result with the `confounds` feature set."
        notices.append(f"{name} alone predicts the label in {task.name} (AUC {auc:.2f}). {advice}")
    return replace(task, notices=tuple(notices), site_name=sites.name, site_codes=sites.codes)
