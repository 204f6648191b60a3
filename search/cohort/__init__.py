"""Build a cohort from input tables: reading, joins, column roles, targets and validation."""

from search.cohort.columns import resolve_spelling
from search.cohort.dialects import MARKER_COLUMNS
from search.cohort.joins.ids import normalize_ids, strip_leading_zeros
from search.cohort.loading import copy_tables, load_cohort
from search.cohort.model import Cohort, CorrectionConfig, Region, Task
from search.cohort.names.regions import CORTICAL_REGIONS
from search.cohort.new_subjects import load_new_subjects, read_frame_columns
from search.cohort.summary import format_overview
from search.cohort.targets import resolve_tasks
from search.cohort.validation.duplicates import find_near_duplicates, find_near_duplicates_by_row

__all__ = [
    "CORTICAL_REGIONS",
    "MARKER_COLUMNS",
    "Cohort",
    "CorrectionConfig",
    "Region",
    "Task",
    "copy_tables",
    "find_near_duplicates",
    "find_near_duplicates_by_row",
    "format_overview",
    "load_cohort",
    "load_new_subjects",
    "normalize_ids",
    "read_frame_columns",
    "resolve_spelling",
    "resolve_tasks",
    "strip_leading_zeros",
]
