"""Build a cohort's DataFrames, and format its overview for the terminal."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
import pandas as pd

from search.cohort.columns import BoolArray, TextArray, ValueArray, match_values
from search.cohort.dialects.base import SourceTable
from search.cohort.joined_table import JoinedTable
from search.cohort.model import Cohort, ExclusionLog, Role
from search.cohort.names.inference import InferredRole
from search.cohort.roles.assignment import ColumnRole, RoleAssignment
from search.config.messages import format_count

_MAX_LISTED, _MAX_COLUMNS, _MAX_FEATURES = 6, 12, 300  # names shown per line
_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")
_LEFT_SIDE = re.compile(r"(?<![A-Za-z])(?:[Ll]eft|LEFT|lh|LH|L|l)(?![a-z])")
_RIGHT_SIDE = {"Left": "Right", "left": "right", "LEFT": "RIGHT", "lh": "rh", "LH": "RH", "L": "R"}


def build_value_table(values: Mapping[str, ValueArray]) -> pd.DataFrame:
    """Return `values` as a DataFrame, numeric columns first and in one block for speed."""
    numeric = [name for name, column in values.items() if column.dtype != object]
    text = {
        name: np.where(column == "", np.nan, column)
        for name, column in values.items()
        if column.dtype == object
    }
    n_rows = len(next(iter(values.values())))
    matrix = np.array([values[name] for name in numeric], float).reshape(len(numeric), n_rows)
    numbers = pd.DataFrame(matrix.T, columns=numeric, copy=False)
    return pd.concat([numbers, pd.DataFrame(text, dtype=object)], axis=1) if text else numbers


def build_source_table(
    sources: Sequence[SourceTable], table: JoinedTable, matched: BoolArray
) -> pd.DataFrame:
    rows = []
    for source in sources:
        n_matched = len(set(table.row_indices[source.name][matched]) - {-1})
        rows.append((source.name, source.format, *source.shape, n_matched))
    return pd.DataFrame(rows, columns=["table", "format", "rows", "columns", "matched"])


def build_excluded_rows(log: ExclusionLog) -> pd.DataFrame:
    return pd.DataFrame(log.rows, columns=["table", "id", "reason"])


def build_column_table(
    log: ExclusionLog, table: JoinedTable, column_roles: Mapping[str, ColumnRole]
) -> pd.DataFrame:
    rows = [
        (column.table_name, name, role.value, reason)
        for name, (role, reason) in column_roles.items()
        for column in table.columns[name]
    ]
    rows += [(source, name, Role.UNUSED.value, reason) for source, name, reason in log.columns]
    return pd.DataFrame(rows, columns=["table", "column", "role", "reason"], dtype=object)


def describe_unused_tables(
    sources: Sequence[SourceTable], table: JoinedTable, roles: RoleAssignment, used: Collection[str]
) -> list[str]:
    """Return a notice for each table that only restricts the rows, which is rarely intended."""
    names = {
        *filter(None, map(table.column_index.find_column, used)),
        *roles.find_columns(Role.FEATURE),
        *roles.find_columns(Role.LABEL),
    }
    contributing = {column.table_name for name in names for column in table.columns[name]}
    return [
        f"{source.name} gives no feature and no label. List the columns to use under "
        "`include` (--include), or remove the table."
        for source in sources
        if source.name not in contributing and not source.supplies_derived_column
    ]


def build_flagged_rows(ids: TextArray, reasons: Mapping[str, BoolArray]) -> pd.DataFrame:
    rows = [(row_id, reason) for reason, mask in reasons.items() for row_id in ids[mask]]
    return pd.DataFrame(rows, columns=["id", "reason"])


def is_synthetic(table: JoinedTable) -> bool:
    markers = table.find_by_role(InferredRole.SYNTHETIC_MARKER)
    return any(match_values(table.read_raw_text(name), ["true", "1"]).any() for name in markers)


def format_overview(cohort: Cohort, verbose: bool) -> Iterator[str]:
    """Yield lines that describe `cohort`; `verbose` adds every column and exclusion reason."""
    for source in cohort.sources.itertuples() if verbose else ():
        joined = f", {source.matched:,} matched" if len(cohort.sources) > 1 else ""
        yield (
            f"Read {source.table} ({source.format}): {source.rows:,} rows, "
            f"{source.columns:,} columns{joined}"
        )
        # A stacked table is named after its parts, whose columns may have been excluded earlier.
        tables = [source.table, *str(source.table).split(" + ")]
        yield from _format_columns(cohort.columns[cohort.columns["table"].isin(tables)])
    yield f"Cohort: {len(cohort.ids):,} rows of {len(set(cohort.subjects)):,} subjects"
    flagged = cohort.flagged_rows
    for title, frame, listed in (
        ("Rows left out", cohort.excluded_rows, verbose),
        ("Rows flagged, and kept", flagged, verbose or len(flagged) <= _MAX_LISTED),
    ):
        if len(frame):
            yield f"{title}: {len(frame):,}{'' if listed else ' (`check` says why)'}"
        for reason, names in frame.groupby("reason", sort=False)["id"] if listed else ():
            yield f"  {len(names):,} {reason}: {_join_truncated(names, _MAX_LISTED)}"
    if not verbose:
        yield f"Columns that are not features: {len(cohort.excluded_columns):,} (`check` says why)"
    for name, columns in cohort.feature_sets.items() if verbose else ():
        count = format_count(len(columns), "column")
        yield f"Feature set {name}: {count}: {_join_truncated(columns, _MAX_LISTED)}"


def _format_columns(columns: pd.DataFrame) -> Iterator[str]:
    is_feature = columns["role"] == Role.FEATURE
    features = columns.loc[is_feature, "column"].tolist()
    if features:
        listed = _join_truncated(abbreviate_names(features), _MAX_FEATURES)
        yield f"  {format_count(len(features), 'feature')}: {listed}"
    for reason, names in columns[~is_feature].groupby("reason", sort=False)["column"]:
        count = f" ({len(names):,})" if len(names) > _MAX_COLUMNS else ""
        listed = _join_truncated(abbreviate_names(names.tolist()), _MAX_COLUMNS)
        yield f"  {reason}{count}: {listed}"


def abbreviate_names(names: Sequence[str]) -> list[str]:
    """Return `names` as brace expansions: `m{1..9}`, `{lh,rh}_{cuneus,insula}_thickness`."""
    return _merge_shared_affixes(_merge_hemispheres(_merge_number_ranges(names)))


def _merge_number_ranges(names: Sequence[str]) -> list[str]:
    runs: dict[tuple[str, str], list[str]] = {}
    for name in names:
        match = _NUMBERED.fullmatch(name)
        runs.setdefault((match[1], match[3]) if match else (name, "\n"), []).append(
            match[2] if match else "0"
        )
    merged = []
    for (prefix, suffix), numbers in runs.items():
        for _, pairs in groupby(enumerate(numbers), lambda pair: int(pair[1]) - pair[0]):
            run = [number for _, number in pairs]
            run = [f"{{{run[0]}..{run[-1]}}}"] if len(run) > 2 else run
            merged += [prefix] if suffix == "\n" else [prefix + number + suffix for number in run]
    return merged


def _merge_hemispheres(names: Sequence[str]) -> list[str]:
    merged = dict(zip(names, names, strict=True))
    for name in names:
        if name in merged and (side := _LEFT_SIDE.search(name)):
            prefix, suffix = name[: side.start()], name[side.end() :]
            right = _RIGHT_SIDE.get(side[0], "r")
            if merged.pop(prefix + right + suffix, None):
                merged[name] = f"{prefix}{{{side[0]},{right}}}{suffix}"
    return list(merged.values())


def _merge_shared_affixes(names: Sequence[str]) -> list[str]:
    middles: dict[tuple[str, str], list[str]] = {}
    for name in names:
        match = re.fullmatch(
            r"(\{\w+,\w+\}[-_ ]?|[lr]h_)([^{]+?)(_(?:thickness|volume|area))?", name
        )
        affixes = (match[1], match[3] or "") if match else (name, "")
        middles.setdefault(affixes, []).append(match[2] if match else "")
    return [
        prefix + (f"{{{','.join(parts)}}}" if len(parts) > 1 else parts[0]) + suffix
        for (prefix, suffix), parts in middles.items()
    ]


def _join_truncated(names: Iterable[str], max_items: int) -> str:
    names = list(map(str, names))
    return ", ".join(names[:max_items]) + (", ..." if len(names) > max_items else "")
