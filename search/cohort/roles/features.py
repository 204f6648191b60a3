"""Resolve and read the feature sets, the covariates and the descriptive columns."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from search.cohort.columns import (
    FloatArray,
    TextArray,
    ValueArray,
    is_date,
    is_missing,
    is_pattern,
    unify_spelling,
)
from search.cohort.joined_table import JoinedTable
from search.cohort.joins.assembly import AssembledTables
from search.cohort.names.inference import InferredRole, is_described_by_default, is_subject_trait
from search.cohort.names.regions import HEAD_SIZE_COLUMN
from search.cohort.validation.data_quality import describe_suspected_categories
from search.config.data import BUILTIN_FEATURE_SETS, CONFOUNDS_SET, DataConfig, FeatureSetConfig
from search.config.messages import StudyError

_MAX_LEVELS = 20  # of a text column that is a feature by default
_MAX_EXPLICIT_LEVELS = 200
_SET_MEASURES = {
    "volumes": ("volume",),
    "thickness": ("thickness",),
    "both": ("volume", "thickness"),
    "area": ("area",),
}
_MIN_IMAGING_COLUMNS = 10
_CDR_SCALE = (0, 0.5, 1, 2, 3)
_FORM_STATES = frozenset({"complete", "completed", "incomplete", "unverified", "not started"})


@dataclass(frozen=True)
class ResolvedFeatureSets:
    options: Mapping[str, FeatureSetConfig]
    sets: Mapping[str, list[str]]
    explicit: frozenset[str]  # by name, or by a pattern that matches only non-default columns
    requested: frozenset[str]  # `explicit`, and the matches of any pattern except `*`

    @property
    def primary(self) -> list[str]:
        return next(iter(self.sets.values()))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self.sets.values())))

    @property
    def uses_imaging_sets(self) -> bool:
        items = {item for config in self.options.values() for item in config.columns}
        return not items.isdisjoint({*_SET_MEASURES, "measures"})


def resolve_feature_sets(
    assembly: AssembledTables,
    data: DataConfig,
    label: str,
    excluded: Collection[str],
    reserved: Collection[str],
) -> ResolvedFeatureSets:
    """Expand the names, patterns and built-in sets of `features` and `include` into columns.

    `reserved` columns have another role in the study. They, and columns with an inferred role,
    are features only if listed explicitly.
    """
    table = assembly.joined.table
    available = {
        name: duplicates[0] for name, duplicates in table.columns.items() if name not in reserved
    }
    regions = {name: column.region for name, column in available.items() if column.region}
    builtin = {
        name: [column for column, region in regions.items() if region.measure in measures]
        for name, measures in _SET_MEASURES.items()
    }
    builtin["measures"] = [name for name, column in available.items() if column.is_imaging]
    builtin["all"] = [name for name, column in available.items() if column.inferred_role is None]
    explicit: set[str] = set()
    requested: set[str] = set()

    def expand_item(item: str, option: str) -> list[str]:
        if item in builtin and (builtin[item] or item == "all"):
            return builtin[item]
        if item in builtin and not table.column_index.find_column(item):
            raise StudyError(
                f"{option} asks for {item!r}, but no column is such a measure of a known brain "
                "region. Add the table that has them, or list columns and patterns instead."
            )
        matches = table.column_index.require_columns([item], option)
        if is_pattern(item) and item not in table.columns:
            matches = [name for name in matches if name in available]
            # `*` does not select the clinical scores among its matches, but `ADAS*` does.
            if defaults := [name for name in matches if available[name].inferred_role is None]:
                requested.update(defaults if item != "*" else ())
                return defaults
        elif matches[0] == label:
            raise StudyError(f"{option} names the label, {item!r}, as a feature. Remove it.")
        elif matches[0] in excluded:
            raise StudyError(f"{item!r} is both in {option} and in `exclude`. Remove one of them.")
        explicit.update(matches)
        return matches

    included = [expand_item(item, "`include` (--include)") for item in data.include]
    options = {name: config for name, config in data.features.items() if name != CONFOUNDS_SET}
    if not options:
        default = _choose_default_set(assembly, builtin, set(chain(*included)))
        options = {default: FeatureSetConfig(columns=(default,))}
    # `include` extends every set that has a built-in set, or else the first set of columns.
    plain = [name for name, config in options.items() if config.columns]
    extended = [name for name in plain if set(options[name].columns) & set(BUILTIN_FEATURE_SETS)]
    sets = {}
    for name, config in options.items():
        parts = [expand_item(item, "`features` (--features)") for item in config.columns]
        parts += included if name in (extended or plain[:1]) else []
        sets[name] = list(dict.fromkeys(chain.from_iterable(parts)))
    for name, config in options.items():
        if config.combine:
            sets[name] = list(dict.fromkeys(chain(*(sets[part] for part in config.combine))))
    return ResolvedFeatureSets(options, sets, frozenset(explicit), frozenset(explicit | requested))


def _choose_default_set(
    assembly: AssembledTables, builtin: Mapping[str, list[str]], included: set[str]
) -> str:
    """Return an imaging set, or "all" if a few imaging columns are outnumbered by others."""
    table, imaging = assembly.joined.table, set(builtin["measures"])
    has_imaging_source = any(source.is_imaging for source in assembly.sources)
    if len(imaging) < _MIN_IMAGING_COLUMNS and not has_imaging_source:
        tables = set(map(table.get_table_name, imaging))
        others = [name for name in builtin["all"] if table.get_table_name(name) in tables]
        if len(imaging) <= sum(not (name in imaging or is_subject_trait(name)) for name in others):
            return "all"
    # A measure that no name sorts into a set is not dropped, unless its dialect documents it.
    unsorted = {table.get_table_name(n) for n in imaging - included if not table.get_region(n)}
    if unsorted and not unsorted <= {
        source.name for source in assembly.sources if source.conventions
    }:
        return "measures"
    if builtin["volumes"] and builtin["thickness"]:
        return "both"
    preference = ("volumes", "thickness", "area", "measures")
    return next((name for name in preference if builtin[name]), "all")


def read_features(
    table: JoinedTable, names: Collection[str], explicit: Collection[str]
) -> tuple[dict[str, ValueArray], dict[str, str]]:
    """Return the values of the usable columns, and the exclusion reason of each other one."""
    values, reasons, counters, half_steps = {}, {}, [], []
    leading = table.get_leading_columns()
    for name, column in table.read_columns(names).items():
        if column.dtype == object:
            column = unify_spelling(column)
            reason = _find_text_exclusion(name, set(column) - {""}, len(column), name in explicit)
        else:
            minimum, maximum = np.fmin.reduce(column), np.fmax.reduce(column)
            reason = "empty" if np.isnan(minimum) else "constant" if minimum == maximum else None
            exempt = reason or name in explicit or table.columns[name][0].is_imaging
            is_first = name in leading
            if not exempt and _is_row_counter(table, name, column, maximum - minimum, is_first):
                counters.append(name)
            if not exempt and minimum == 0 and not column[0] % 0.5 > 0 and 0.5 in column:
                half_steps.append(name)
        if reason:
            reasons[name] = reason
        else:
            values[name] = column
    # More than three such columns are rank-transformed features, not row numbers.
    reasons |= dict.fromkeys(counters if len(counters) <= 3 else (), InferredRole.ROW_NUMBER.value)
    ratings = _find_dementia_ratings({name: values[name] for name in half_steps})
    reasons |= dict.fromkeys(
        ratings if len(ratings) < len(values) else (), InferredRole.SCORE.value
    )
    return {name: column for name, column in values.items() if name not in reasons}, reasons


def _find_dementia_ratings(columns: Mapping[str, ValueArray]) -> list[str]:
    """Return those of `columns`, which all contain 0.5, that have the CDR's uneven scale."""
    known = {name: column[~np.isnan(column)] for name, column in columns.items()}
    names = [
        name for name in known if len(known[name]) >= 20 and np.isin(known[name], _CDR_SCALE).all()
    ]
    # In a mildly impaired cohort no rating exceeds 1, but there are five domains with a 0.5.
    is_uneven = len(names) >= 5 or any(known[name].max() > 1 for name in names)
    return names if is_uneven and len(known) / 2 <= len(names) <= 12 else []


def _find_text_exclusion(name: str, levels: set[str], n_rows: int, explicit: bool) -> str | None:
    if len(levels) < 2:
        return "constant" if levels else "empty"
    if explicit and len(levels) > _MAX_EXPLICIT_LEVELS:
        raise StudyError(
            f"Column {name!r} is text with {len(levels):,} distinct values, too many for a "
            f"category (at most {_MAX_EXPLICIT_LEVELS}). Convert it to numbers, or do not list it."
        )
    if explicit:
        return None
    if all(level.lower() in _FORM_STATES for level in levels):
        return InferredRole.FORM_STATUS.value
    if all(map(is_date, levels)):
        return InferredRole.TIME.value
    return "text with many values" if len(levels) > min(_MAX_LEVELS, max(3, n_rows / 2)) else None


def _is_row_counter(
    table: JoinedTable, name: str, values: FloatArray, span: float, is_first: bool
) -> bool:
    """Return whether the column has unique integers that are dense, or first in their table."""
    column = table.columns[name][0]
    n_rows = len(column.cells)
    if not (len(values) >= 8 and len(values) - 1 <= span and values[0] % 1 == 0):
        return False
    leads = is_first and n_rows >= 20
    if not (leads or span < 2 * n_rows):
        return False
    unfiltered = replace(table, row_indices={column.table_name: np.arange(n_rows)})
    numbers = unfiltered.read_unchecked_numbers(name)
    numbers = numbers[~np.isnan(numbers)]
    max_span = np.inf if leads else 2 * len(numbers) if len(numbers) >= 30 else len(numbers)
    is_unique = len(set(numbers)) == len(numbers)
    return bool((numbers % 1 == 0).all() and is_unique and np.ptp(numbers) < max_span)


@dataclass(frozen=True)
class CovariateColumns:
    """The resolved names of the site, head size and confound columns."""

    site: str | None
    head_size: str | None
    confounds: tuple[str, ...]
    sets: Mapping[str, FeatureSetConfig]  # with the column names of their corrections resolved

    @classmethod
    def from_config(cls, data: DataConfig, table: JoinedTable, label: str) -> CovariateColumns:
        def find_confounds(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(table.column_index.require_columns(names, "`confounds` (--confounds)"))

        def resolve_set(config: FeatureSetConfig) -> FeatureSetConfig:
            head_size = config.head_size and _find_head_size_column(table, config.head_size)
            names = config.confounds and find_confounds(config.confounds)
            return config.model_copy(update={"head_size": head_size, "confounds": names})

        covariates = cls(
            data.site and table.column_index.require_column(data.site, "`site` (--site)"),
            _find_head_size_column(table, data.head_size) if data.head_size else None,
            find_confounds(data.confounds),
            {name: resolve_set(config) for name, config in data.features.items()},
        )
        if purpose := covariates.purposes.get(label):
            raise StudyError(f"The label {label!r} cannot also be {purpose}.")
        return covariates

    @property
    def all_confounds(self) -> list[str]:
        per_set = (name for config in self.sets.values() for name in config.confounds or ())
        return list(dict.fromkeys((*self.confounds, *per_set)))

    @property
    def all_head_sizes(self) -> list[str]:
        names = (self.head_size, *(config.head_size for config in self.sets.values()))
        return list(dict.fromkeys(str(name) for name in names if name))

    @property
    def purposes(self) -> dict[str, str]:
        purposes = dict.fromkeys(self.all_confounds, "a confound")
        purposes |= {self.site: "the site"} if self.site else {}
        return purposes | dict.fromkeys(self.all_head_sizes, "the head size")

    @property
    def confounds_only_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.site, *self.confounds))))

    def read_values(self, table: JoinedTable) -> dict[str, ValueArray]:
        # A site is categorical even if its codes are numbers.
        site_columns = {self.site, *table.find_by_role(InferredRole.SITE)}
        sites = [name for name in self.purposes if name in site_columns]
        others = [name for name in self.all_confounds if name not in sites]
        values, unusable = read_features(table, others, others)
        for name, reason in unusable.items():
            message = (
                f"The confound {name!r} is {reason} in the selected rows. "
                "Remove it from `confounds` (--confounds)."
            )
            notices = describe_suspected_categories(table, [name], ["None"])
            raise StudyError(" ".join([message, *notices]))
        values |= {name: read_category(table, name) for name in sites}
        values |= {name: read_head_size(table, name) for name in self.all_head_sizes}
        for name, column in values.items():
            if is_missing(column).all():
                raise StudyError(f"Column {name!r}, {self.purposes[name]}, is empty. Name another.")
        return values

    def build_confounds_only_set(
        self, configured: Mapping[str, FeatureSetConfig]
    ) -> dict[str, FeatureSetConfig]:
        """Return the feature set of only the site and confounds, by name; empty without any."""
        existing = configured.get(CONFOUNDS_SET)
        if existing is not None and existing.columns != self.confounds_only_columns:
            raise StudyError(
                f"The name {CONFOUNDS_SET!r} in `features` is reserved for the set that `site` "
                "and `confounds` add. Rename that set, or delete it to have it regenerated."
            )
        if not self.confounds_only_columns:
            return {}
        options = {"columns": self.confounds_only_columns, "space": {"embeddings": {"none": {}}}}
        return {CONFOUNDS_SET: existing or FeatureSetConfig.model_validate(options)}


def _find_head_size_column(table: JoinedTable, option: bool | str) -> str:
    if option is not True:
        return table.column_index.require_column(str(option), "`head_size`")
    if not (candidates := table.find_by_role(InferredRole.HEAD_SIZE)):
        raise StudyError(
            "`head_size: true` found no intracranial volume (eTIV, ICV or IntraCranialVol). "
            "Name the column, as in `head_size: COLUMN`, or add the table that has it."
        )
    return HEAD_SIZE_COLUMN if HEAD_SIZE_COLUMN in candidates else candidates[0]


def read_category(table: JoinedTable, name: str, levels: Iterable[str] = ()) -> TextArray:
    """Return a categorical column. A model's `levels`, such as "None", are never missing."""
    return unify_spelling(table.read_text(name, levels))


def read_head_size(table: JoinedTable, name: str) -> FloatArray:
    values = table.read_numbers(name)
    return np.where(values == 0, np.nan, values)


def read_valid_columns(
    names: Iterable[str], read: Callable[[str], ValueArray]
) -> dict[str, ValueArray]:
    """Return `read(name)` for each optional column, skipping empty and invalid ones."""
    values = {}
    for name in names:
        with suppress(StudyError):
            if not is_missing(column := read(name)).all():
                values[name] = column
    return values


def read_descriptive_columns(
    table: JoinedTable, data: DataConfig, label: str
) -> dict[str, ValueArray]:
    """Return the columns of `describe`, or else the default demographics and clinical scores."""

    def read_column(name: str) -> ValueArray:
        column = table.read_column(name)
        return unify_spelling(column) if column.dtype == object else column

    if data.describe is not None:
        names = table.column_index.require_columns(data.describe, "`describe`")
        return {name: read_column(name) for name in names}
    names = [name for name in table.columns if name != label and is_described_by_default(name)]
    return read_valid_columns(names, read_column)
