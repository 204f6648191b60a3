"""The cohort and its tasks: the result of joining, filtering and labelling the input tables."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from search.config.data import DataConfig
from trials.targets import Target

MIN_SUBJECTS = 5  # per class; a regression task needs twice as many in total


class Role(StrEnum):
    """The role of a column. The values are stored in result tables and must not change."""

    LABEL = "label"
    FEATURE = "feature"
    ID = "id"
    SUBJECT = "person"
    KINSHIP_GROUP = "family"
    TIME = "time"
    SITE = "site"
    HEAD_SIZE = "head size"
    CONFOUND = "confound"
    UNUSED = "unused"


@dataclass(frozen=True)
class Region:
    """The brain region and morphometric measure of a recognized column."""

    name: str  # FreeSurfer's, without side or measure: "entorhinal", "Hippocampus"
    side: Literal["left", "right"] | None
    measure: Literal["volume", "thickness", "area"]
    cortical: bool


@dataclass(frozen=True)
class CorrectionConfig:
    """The per-fold corrections of a feature set. Names are columns of `Cohort.table`."""

    confounds: tuple[str, ...]
    head_size: str | None
    harmonize: bool

    @classmethod
    def from_config(cls, data: DataConfig, feature_set: str) -> CorrectionConfig:
        """Return the corrections of `feature_set`. `data` must have resolved column names."""
        options = data.features.get(feature_set)

        def get_option(name: str) -> Any:
            override = getattr(options, name, None)
            return getattr(data, name) if override is None else override

        head_size = get_option("head_size") or None
        return cls(get_option("confounds"), head_size and str(head_size), get_option("harmonize"))


@dataclass(frozen=True)
class Cohort:
    """One row per scan. A subject's rows are sorted by time, where time is known."""

    data: DataConfig  # with inferred options filled in, so that it reproduces this cohort
    table: pd.DataFrame  # features and other columns in use: float64 or text; NaN is missing
    ids: NDArray[np.object_]  # unique strings
    subjects: NDArray[np.object_]
    groups: NDArray[np.object_]  # a subject and their relatives, never divided by a split
    labels: NDArray[np.object_]  # strings; "" occurs only for new subjects
    classes: Mapping[str, NDArray[np.bool_]]  # row mask of each label value and derived class
    feature_sets: Mapping[str, tuple[str, ...]]  # columns of `table`; the primary set is first
    regions: Mapping[str, Region]  # by column
    site: str | None  # this and the next three fields name columns of `table`
    head_size: str | None
    confounds: tuple[str, ...]
    descriptive_columns: tuple[str, ...]  # for the table of groups: age, sex, clinical scores
    annual_change: pd.DataFrame  # slope per year, by subject and descriptive column; may be empty
    sources: pd.DataFrame  # table, format, rows, columns, matched
    columns: pd.DataFrame  # table, column, role, reason
    excluded_rows: pd.DataFrame  # table, id, reason
    flagged_rows: pd.DataFrame  # id, reason: implausible scans that were kept
    notices: tuple[str, ...]  # messages that identify no individual subject
    synthetic: bool
    target_type: str  # a key of `trials.targets.TARGET_TYPES`
    has_ids: bool = True  # False if `ids` are only row numbers
    # The first input header, then those that name a column of `table` verbatim.
    input_headers: tuple[str, ...] = ()
    kinship_codes: Mapping[str, NDArray[np.object_]] = field(default_factory=dict)  # by column
    # For new subjects, row masks of the study's `where`: each failure by its description, and the
    # missing values by their column.
    failed_criteria: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    unchecked_criteria: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    explicit_features: frozenset[str] = frozenset()  # features that the study lists by name
    label_notices: tuple[str, ...] = ()  # the `notices` that may explain an absent class
    inferred_age_columns: tuple[str, ...] = ()  # at most one column of `table`
    # Per-row values of each known or suspected site variable: a column, or the source file.
    possible_sites: Mapping[str, NDArray[np.object_]] = field(default_factory=dict)
    label_codes: Mapping[str, str] = field(default_factory=dict)  # a dialect's code -> class name

    @property
    def excluded_columns(self) -> pd.DataFrame:
        """Return the table, name and exclusion reason of each column that is not a feature."""
        others = self.columns[self.columns["role"] != Role.FEATURE]
        return others.drop(columns="role").reset_index(drop=True)

    def get_corrections(self, feature_set: str) -> CorrectionConfig:
        """Return the set's corrections, or the study's. A combined set uses only its parts'."""
        return CorrectionConfig.from_config(self.data, feature_set)


@dataclass(frozen=True)
class Task:
    """One prediction problem on some rows of a cohort."""

    name: str  # "sMCI vs cMCI"
    classes: tuple[str, ...]  # empty for regression; the second of two is positive
    rows: NDArray[np.int64]  # ascending indices into the cohort
    target: Target  # aligned with `rows`; a classification target holds indices into `classes`
    notices: tuple[str, ...]  # for example, that site or age alone predicts the label
    site_name: str | None = None  # the given or inferred site variable, if it predicts the label
    site_codes: NDArray[np.int64] | None = None  # its integer codes, aligned with `rows`


@dataclass
class ExclusionLog:
    """The excluded rows and columns, and the notices, collected while a cohort is built."""

    rows: list[tuple[str, str, str]] = field(default_factory=list)  # table, id, reason
    columns: list[tuple[str, str, str]] = field(default_factory=list)  # table, column, reason
    notices: list[str] = field(default_factory=list)
    headers: list[str] = field(default_factory=list)  # of all input tables, verbatim

    def exclude_rows(self, table: str, ids: Iterable[str], reason: str) -> None:
        self.rows += [(table, row_id, reason) for row_id in ids]
