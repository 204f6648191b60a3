"""The report's view of a study: one search's rows of each table, and its target type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from search.config.messages import format_list
from search.planning.grids import NO_EMBEDDING
from search.planning.splits import describe_scheme
from search.report.tables import NamedCells
from search.storage.directory import SearchRecord
from search.storage.results import Results, StoredValidation, get_table_names
from search.wording.formatting import (
    METRIC_TITLES,
    MISSING_MARK,
    capitalize_first,
    get_method_title,
    get_step_title,
    uses_study_learners,
)
from trials.dataset import IntArray
from trials.model_selection.selection import SEARCH
from trials.targets import TARGET_TYPES

if TYPE_CHECKING:
    from search.report.figures.canvas import FigureWriter

_MAX_MINOR_FEATURES = 10
_COLUMNS_OF_CLASSES = ("class", "label", "predicted", "positive", "group", "other_group")
_PER_CLASS_PREFIXES = ("score", "probability", "subjects", "missing")


class CsvRow(dict[str, Any]):
    """A row of a stored table, in which an absent column reads as NaN."""

    def __missing__(self, column: str) -> float:
        return np.nan


def to_rows(table: pd.DataFrame) -> list[CsvRow]:
    columns = list(table.columns)
    return [CsvRow(zip(columns, row, strict=True)) for row in table.to_numpy(object).tolist()]


class TargetReport(ABC):
    """What differs by target type in the report. Metrics are named by their CSV columns."""

    template: str  # the macros with this type's text, tables and figures
    secondary_metric: str  # beside the primary metric, in learning curves and optimism tables
    overview_metric: str  # beside the primary metric, in the summary
    ranking_metric: str  # ranks feature sets, and is plotted against the dimension
    min_ranking_metric: float  # the lowest value that is plotted
    overall_panel_title: str  # of the panel of all rows, beside any panels of single classes
    nested_metrics: tuple[str, ...]  # beside the primary metric, in the nested tables
    embedding_metrics: Mapping[str, str]  # by heading, in the tables of embeddings
    subgroup_metrics: tuple[str, ...]
    forest_metric: str  # plotted for each subgroup
    importance_title: str
    min_effect_limit: float  # of the colour scale, so that a small effect stays pale

    def get_format(self, view: SearchView, metric: str, n_decimals: int) -> str:
        """Return the format specification for `metric`."""
        return f".{n_decimals}f"

    @abstractmethod
    def get_importance_format(self, max_importance: float) -> str:
        """Return the format specification for feature importances."""

    @abstractmethod
    def describe_effect_scope(self, view: SearchView) -> str:
        """Return where a feature with a positive effect is larger, such as "in AD"."""

    @abstractmethod
    def format_repeat_cells(self, view: SearchView, row: CsvRow, reference: CsvRow) -> NamedCells:
        """Return a method's metrics over the repeats, given its and the reference method's rows."""

    @abstractmethod
    def save_method_figures(self, views: Sequence[SearchView], writer: FigureWriter) -> None:
        """Save any figures for the MLflow runs of single methods."""


@dataclass(frozen=True, eq=False)
class SearchView:
    """One task under one feature set. A method is identified by its name in results.csv."""

    results: Results
    target: TargetReport
    index: int  # in the manifest's searches
    record: SearchRecord
    tables: Mapping[str, pd.DataFrame]  # this search's rows; a table without any is absent

    @property
    def task_title(self) -> str:
        return _get_task_title(self.record)

    @property
    def title(self) -> str:
        return f"{self.task_title} · {self.record.features}"

    @property
    def anchor(self) -> str:
        return f"search-{self.index + 1}"

    @property
    def outer_scheme(self) -> str:
        return describe_scheme(self.record.outer)

    @property
    def inner_scheme(self) -> str:
        return describe_scheme(self.record.inner)

    @property
    def is_primary(self) -> bool:
        """Whether this search represents its task: the study's order decides, never the scores."""
        return self.record.features == self.results.manifest.searches[0].features

    @property
    def is_part_of_primary(self) -> bool:
        return self.record.features in self.results.manifest.searches[0].parts

    @property
    def is_reference(self) -> bool:
        """Whether the other feature sets are compared with this one."""
        features = self.results.study.evaluation.reference.features
        return features == self.record.features if features else self.is_primary

    @property
    def is_minor(self) -> bool:
        """Whether this is a baseline of a few columns, which gets tables but few figures."""
        is_large = self.record.n_features > _MAX_MINOR_FEATURES
        return not (self.is_primary or self.embeddings or is_large)

    @property
    def has_numeric_classes(self) -> bool:
        """Whether the task's title, such as "2 vs 1", needs the label's name to be understood."""
        return any(name.isdigit() for name in self.record.classes)

    @property
    def metric(self) -> str:
        return self.record.metric

    @property
    def metric_title(self) -> str:
        return METRIC_TITLES[self.metric]

    @property
    def chance(self) -> float:
        return TARGET_TYPES[self.record.target_type].chance

    @property
    def primary_method(self) -> str:
        return self.results.manifest.primary_method

    @property
    def primary_result(self) -> CsvRow:
        return self.get_result(self.primary_method)

    @property
    def saved_method(self) -> str:
        """The method that chose the final model."""
        saves_single = self.results.study.evaluation.model == SEARCH and SEARCH in self.methods
        return SEARCH if saves_single else self.primary_method

    @property
    def reference_method(self) -> str:
        """The study's reference method if this search has it, else the primary method."""
        method = self.results.study.evaluation.reference.method
        return method if self.is_reference and method in self.methods else self.primary_method

    @cached_property
    def methods(self) -> list[str]:
        return [method for method, evaluation in self._result_rows if evaluation == "nested"]

    @cached_property
    def distinct_methods(self) -> list[str]:
        """The methods, without those that equal another since there was nothing to choose from."""

        def is_distinct(method: str) -> bool:
            if method in (self.primary_method, self.reference_method):
                return True
            if self.get_learner(method):
                return len(self.learners) != 1
            if self.get_family(method):
                return len(self.families) != 1
            return self.record.n_candidates != 1

        return list(filter(is_distinct, self.methods))

    @cached_property
    def overview_methods(self) -> list[str]:
        """The primary method and, if there are several families, its counterpart in each."""
        families = self.families if len(self.families) > 1 else []
        return [self.primary_method, *map(self.get_family_method, families)]

    @cached_property
    def families(self) -> list[str]:
        """The families with results. One that could never be fitted has only candidates."""
        return list(dict.fromkeys(filter(None, map(self.get_family, self.methods))))

    @cached_property
    def learners(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self.get_learner, self.methods))))

    @cached_property
    def embeddings(self) -> list[str]:
        return [
            family
            for family in self.families
            if uses_study_learners(family) and family != NO_EMBEDDING
        ]

    @property
    def has_baseline(self) -> bool:
        return NO_EMBEDDING in self.families

    def get_family(self, method: str) -> str | None:
        family = self.get_result(method)["family"]
        return family if pd.notna(family) else None

    def get_learner(self, method: str) -> str | None:
        learner = self.get_result(method)["classifier"]
        return learner if pd.notna(learner) else None

    def is_blended(self, method: str) -> bool:
        return self.get_result(method)["blended"]

    def get_family_method(self, family: str) -> str:
        """Return `family`'s blend if the primary method is a blend, else its best candidate."""
        return next(
            method
            for method in self.methods
            if self.get_family(method) == family and not self.get_learner(method)
            if self.is_blended(method) == self.is_blended(self.primary_method)
        )

    def get_learner_methods(self, learner: str) -> dict[str, str]:
        """Return the methods that pair `learner` with one family, by family."""
        return {
            self.get_result(method)["family"]: method
            for method in self.methods
            if self.get_learner(method) == learner
        }

    def get_title(self, method: str) -> str:
        family, learner = self.get_family(method), self.get_learner(method)
        return capitalize_first(get_method_title(family, learner, self.is_blended(method)))

    def get_short_title(self, method: str) -> str:
        """Return a title for a figure that has one method of each family."""
        family = self.get_family(method)
        return capitalize_first(get_step_title(family)) if family else self.get_title(method)

    def get_format(self, metric: str, n_decimals: int = 3) -> str:
        return self.target.get_format(self, metric, n_decimals)

    def describe_effect(self, effect: float) -> str:
        """Return the direction of a feature's effect, such as "smaller in AD"."""
        if pd.isna(effect):
            return MISSING_MARK
        return f"{'smaller' if effect < 0 else 'larger'} {self.target.describe_effect_scope(self)}"

    def get_result(self, method: str, evaluation: str = "nested") -> CsvRow:
        """Return a row of results.csv, or an empty row if there is none."""
        return self._result_rows.get((method, evaluation), CsvRow())

    def get_gain(self, method: str) -> CsvRow:
        """Return the comparison of `method` with its no-embedding baseline, or an empty row."""
        return self._gain_rows.get(method, CsvRow())

    def get_rows(self, table: str) -> list[CsvRow]:
        return to_rows(self.tables[table]) if table in self.tables else []

    def get_predictions(self, method: str, evaluation: str = "nested") -> pd.DataFrame:
        return self.tables["predictions"].iloc[self._prediction_indices[method, evaluation]]

    @cached_property
    def _result_rows(self) -> dict[tuple[str, str], CsvRow]:
        return {(row["method"], row["evaluation"]): row for row in self.get_rows("results")}

    @cached_property
    def _gain_rows(self) -> dict[str, CsvRow]:
        return {
            row["method"]: row
            for row in self.get_rows("comparisons")
            if row["baseline_features"] == row["features"]
            if self.get_family(row["baseline"]) == NO_EMBEDDING
            if self.get_learner(row["baseline"]) == self.get_learner(row["method"])
        }

    @cached_property
    def _prediction_indices(self) -> Mapping[Any, IntArray]:
        return self.tables["predictions"].groupby(["method", "evaluation"]).indices


def build_views(results: Results, target: TargetReport) -> list[SearchView]:
    """Return a view of each search, in the manifest's order."""
    tables_by_search: dict[Any, dict[str, pd.DataFrame]] = {}
    for name in get_table_names():
        table = getattr(results, name)
        if {"task", "features"} <= set(table.columns):
            for key, rows in table.groupby(["task", "features"]):
                tables_by_search.setdefault(key, {})[name] = rows
    return [
        SearchView(results, target, index, record, tables_by_search[record.task, record.features])
        for index, record in enumerate(results.manifest.searches)
    ]


def apply_class_names(
    results: Results, validations: Sequence[StoredValidation]
) -> tuple[Results, list[StoredValidation]]:
    """Return copies with the classes renamed by `report.class_names`. The files keep the labels.

    A name that cannot be used adds a notice to the manifest.
    """
    manifest, requested = results.manifest, results.study.report.class_names
    if not requested:
        return results, list(validations)
    labels = {label for search in manifest.searches for label in search.classes}
    labels.update(results.flow.get("class", pd.Series()).dropna())
    names = {label: name for label, name in requested.items() if label in labels}
    notices = []
    if unknown := format_list(label for label in requested if label not in labels):
        notices.append(f"`report.class_names` lists {unknown}, which is no class here.")
    if len({names.get(label, label) for label in labels}) < len(labels):
        names = {}
        notices.append("`report.class_names` is not used: it would give two classes one name.")
    searches = tuple(
        search.model_copy(update={"classes": tuple(names.get(c, c) for c in search.classes)})
        for search in manifest.searches
    )
    for notice in manifest.notices:
        for search in searches:
            notice = notice.replace(f" in {search.task} ", f" in {_get_task_title(search)} ")
        notices.append(notice)
    manifest = manifest.model_copy(update={"searches": searches, "notices": tuple(notices)})
    columns = {
        f"{prefix}_{label}": f"{prefix}_{name}"
        for prefix in _PER_CLASS_PREFIXES
        for label, name in names.items()
    }

    def rename_classes(table: pd.DataFrame) -> pd.DataFrame:
        cells = {name: table[name].replace(names) for name in _COLUMNS_OF_CLASSES if name in table}
        return table.assign(**cells).rename(columns=columns)

    tables = {name: rename_classes(getattr(results, name)) for name in get_table_names()}
    return replace(results, manifest=manifest, **tables), [
        replace(stored, metrics=rename_classes(stored.metrics), roc=rename_classes(stored.roc))
        for stored in validations
    ]


def _get_task_title(record: SearchRecord) -> str:
    return " vs ".join(record.classes) or record.task
