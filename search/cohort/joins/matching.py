"""Outer-join two tables by id, never by row position."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from search.cohort.columns import BoolArray, TextArray, map_distinct
from search.cohort.joined_table import JoinedTable
from search.cohort.joins.ids import (
    RowIdentifier,
    check_ids_not_rounded,
    concatenate_ids,
    count_distinct,
    extract_subject,
    extract_time_point,
    has_sessions,
    is_repeated,
    normalize_ids,
    read_key,
    strip_leading_zeros,
    take_ids,
)
from search.cohort.model import ExclusionLog
from search.cohort.names.inference import InferredRole, infer_role
from search.cohort.names.regions import normalize_name
from search.cohort.readers.freesurfer import is_freesurfer_id_header
from search.cohort.readers.raw_table import check_table_shape
from search.config.data import KeyConfig
from search.config.messages import StudyError

_ZERO_PADDED = re.compile(r"\n0\d")


@dataclass(frozen=True)
class IdConflict:
    """Rows of one table that share an id, with no column to distinguish them."""

    table_name: str
    identifier_name: str
    ids: TextArray  # shape (n_joined_rows,); "" where there is no conflict
    keys: TextArray  # the normalized ids
    source_rows: NDArray[np.int64]  # each joined row's index in that table

    def take(self, rows: NDArray[np.int64]) -> Self:
        ids, keys = take_ids(self.ids, rows), take_ids(self.keys, rows)
        return replace(self, ids=ids, keys=keys, source_rows=self.source_rows[rows])

    def check_unique(self) -> None:
        """Raise StudyError if two of the conflicting rows are still present."""
        rows = pd.DataFrame({"id": self.ids, "key": self.keys, "source_row": self.source_rows})
        rows = rows[self.ids != ""].drop_duplicates("source_row")
        if len(duplicates := rows[rows["key"].duplicated()]):
            raise StudyError(
                f"{self.table_name} has conflicting rows for {duplicates['id'].iloc[0]!r}: the "
                f"same {self.identifier_name!r} has different values "
                f"({duplicates['key'].nunique()} such ids).",
                "Delete the wrong rows or, if they are visits, name the columns that distinguish "
                "them in every table: `id: [SUBJECT, VISIT]` (--id SUBJECT VISIT).",
            )


@dataclass(frozen=True)
class KeyedTable:
    """A table with its row ids. After a join it includes the rows that only some sources have."""

    table: JoinedTable
    identifiers: Sequence[RowIdentifier]
    ids: TextArray | None  # None if there is no identifier
    conflicts: Sequence[IdConflict] = ()  # an error only if the study uses their rows

    @property
    def name(self) -> str:
        return " and ".join(self.table.row_indices)


@dataclass(frozen=True)
class _JoinKey:
    """One candidate key on which the table `keyed` could be joined."""

    keyed: KeyedTable
    identifier: RowIdentifier
    ids: TextArray
    keys: TextArray  # the normalized ids
    distinct: set[str]
    visit_column: str | None = None  # appended to the identifier's values
    is_shortened: bool = False  # to the time point or subject within the identifier's values
    is_unpadded: bool = False  # leading zeros were removed from `keys`


def join_tables(
    left: KeyedTable, right: KeyedTable, time_column: str | None, log: ExclusionLog
) -> KeyedTable:
    """Return the outer join on the pair of keys that matches the most ids."""
    for keyed in (left, right):
        _check_has_identifier(keyed)
    left_key, right_key = _select_join_keys(left, right, time_column)
    _check_join_keys(left_key, right_key)
    conflict_key, conflict = _find_conflict(left_key, right_key)
    if left_key.is_unpadded:
        log.notices.append(f"The ids of {right.name} were matched without leading zeros.")

    left_rows, right_rows = _match_rows(left_key.keys, right_key.keys)
    matched = (left_rows >= 0) & (right_rows >= 0)
    columns = dict(left.table.columns)
    for name, occurrences in right.table.columns.items():
        columns[name] = columns.get(name, ()) + occurrences
    row_indices = {
        name: np.where(rows >= 0, indices[rows], -1)
        for keyed, rows in ((left, left_rows), (right, right_rows))
        for name, indices in keyed.table.row_indices.items()
    }
    check_table_shape(f"The join of {left.name} and {right.name}", int(matched.sum()), len(columns))
    table = JoinedTable.from_columns(columns, row_indices, left.table.missing_codes)

    assert left.ids is not None and right.ids is not None
    # Rows keep the id of their first join, unless another id distinguishes more of them.
    left_ids, rows = left_key.identifier.values, left_rows[matched]
    is_first_join = len(left.table.row_indices) == 1
    if not is_first_join or count_distinct(left_ids[rows]) < count_distinct(left.ids[rows]):
        left_ids = left.ids
    ids, fallback_ids = take_ids(left_ids, left_rows), take_ids(right.ids, right_rows)
    if count_distinct(fallback_ids[matched]) > count_distinct(ids[matched]):
        ids, fallback_ids = fallback_ids, ids
    conflicts = [earlier.take(left_rows) for earlier in left.conflicts]
    if conflict:
        conflicts.append(conflict.take(left_rows if conflict_key is left_key else right_rows))
    identifiers = _join_identifiers(left_key, right_key, left_rows, right_rows)
    return KeyedTable(table, identifiers, np.where(ids == "", fallback_ids, ids), conflicts)


def _list_join_keys(
    keyed: KeyedTable, identifiers: Sequence[RowIdentifier], other: KeyedTable, time: str | None
) -> Iterator[_JoinKey]:
    """Yield each identifier as it is, shortened, and combined with each visit or time column."""
    table, find = keyed.table, keyed.table.column_index.find_column
    times = (find(time) if time else None, *table.find_by_role(InferredRole.TIME))
    shared_times = filter(other.table.column_index.find_column, dict.fromkeys(filter(None, times)))
    names = [*table.find_by_role(InferredRole.VISIT), *shared_times][:3]
    visits = {name: read_key(table, KeyConfig(column=name), "`time`") for name in names}
    for identifier in identifiers:
        variants: list[tuple[TextArray, str | None, bool]] = [(identifier.values, None, False)]
        if has_sessions(identifier.values):
            for shorten in (extract_time_point, extract_subject):
                variants.append((map_distinct(shorten, identifier.values), None, True))
        for name, values in visits.items():
            if all(find(key.column) != name for key in identifier.keys):
                variants.append((concatenate_ids([identifier.values, values]), name, False))
        for ids, visit_column, is_shortened in variants:
            keys = normalize_ids(ids)
            yield _JoinKey(
                keyed, identifier, ids, keys, set(keys) - {""}, visit_column, is_shortened
            )


def _select_join_keys(
    left: KeyedTable, right: KeyedTable, time_column: str | None
) -> tuple[_JoinKey, _JoinKey]:
    has_explicit = any(identifier.is_explicit for identifier in left.identifiers)
    right_identifiers = [i for i in right.identifiers if i.is_explicit] or right.identifiers
    left_keys = list(_list_join_keys(left, left.identifiers, right, time_column))
    right_keys = list(_list_join_keys(right, right_identifiers, left, time_column))
    has_repeats = any(is_repeated(keys[0].keys).any() for keys in (left_keys, right_keys))

    def score_pair(pair: tuple[_JoinKey, _JoinKey]) -> int:
        # If subjects have several rows, a match that includes the visit has more weight.
        weight = 10 if has_repeats and pair[0].visit_column and pair[1].visit_column else 1
        return weight * len(pair[0].distinct & pair[1].distinct)

    pairs = [
        pair for pair in product(left_keys, right_keys) if _are_compatible(*pair, has_explicit)
    ]
    # Spreadsheets drop leading zeros.
    pairs += [(_unpad_key(a), _unpad_key(b)) for a, b in pairs if _can_ignore_padding(a, b)]
    return max(pairs, key=score_pair)


def _are_compatible(left: _JoinKey, right: _JoinKey, has_explicit: bool) -> bool:
    if left.is_shortened and right.is_shortened:
        return False
    if (first := left.visit_column) and (second := right.visit_column):
        are_visits = infer_role(first) is infer_role(second) is InferredRole.VISIT
        if not are_visits and normalize_name(first) != normalize_name(second):
            return False
    names = {normalize_name(key.identifier.display_name) for key in (left, right)}
    are_equivalent = len(names) == 1 or (left.identifier.is_subject and right.identifier.is_subject)
    return left.identifier.is_explicit or are_equivalent or not has_explicit


def _can_ignore_padding(*keys: _JoinKey) -> bool:
    """Return whether just one key has leading zeros, and does not need them to be unique."""
    padded = [key.distinct for key in keys if _ZERO_PADDED.search("\n" + "\n".join(key.distinct))]
    return len(padded) == 1 and len(set(map(strip_leading_zeros, padded[0]))) == len(padded[0])


def _unpad_key(key: _JoinKey) -> _JoinKey:
    keys = map_distinct(strip_leading_zeros, key.keys)
    return replace(key, keys=keys, distinct=set(keys) - {""}, is_unpadded=True)


def _check_has_identifier(keyed: KeyedTable) -> None:
    if keyed.identifiers:
        return
    for name in filter(is_freesurfer_id_header, keyed.table.find_by_role(InferredRole.ROW_NUMBER)):
        raise _build_row_number_error(keyed, name)
    raise StudyError(
        f"Tables are joined by id, but no id column was found in {keyed.name}.",
        "Name it with `id` (--id), or set it for that table: {path: ..., id: COLUMN}.",
    )


def _check_join_keys(left: _JoinKey, right: _JoinKey) -> None:
    """Raise StudyError if the ids are rounded, mostly unmatched, or only row numbers."""
    check_ids_not_rounded(left.identifier)
    check_ids_not_rounded(right.identifier)
    n_matched = len(left.distinct & right.distinct)
    if 2 * n_matched < max(1, min(len(left.distinct), len(right.distinct))):
        raise StudyError(
            f"Only {n_matched:,} ids match, which is under half: {_describe_key(left, right)}, "
            f"and {_describe_key(right, left)}.",
            "Name the correct column with `id` (--id), or set it per table in a study file: "
            "{path: ..., id: {column: COLUMN, pattern: '(.*)_suffix'}}.",
        )
    for key, other in ((left, right), (right, left)):
        # Joining zero-based to one-based numbers would give each subject the next one's row.
        is_shifted = "0" in key.distinct - other.distinct and str(len(key.keys)) in other.distinct
        if is_shifted and list(key.keys) == list(map(str, range(len(key.keys)))):
            raise _build_row_number_error(key.keyed, key.identifier.display_name)


def _describe_key(key: _JoinKey, other: _JoinKey) -> str:
    unmatched = dict.fromkeys(filter(None, key.ids[~pd.Index(key.keys).isin(other.distinct)]))
    examples = ", ".join(map(repr, list(unmatched)[:3])) or "none"
    name = " + ".join(filter(None, (key.identifier.display_name, key.visit_column)))
    return f"{name!r} of {key.keyed.name} has {len(key.distinct):,}, such as {examples}"


def _build_row_number_error(keyed: KeyedTable, column: str) -> StudyError:
    return StudyError(
        f"{column!r} of {keyed.name} only numbers the rows from 0, so it does not identify "
        "subjects. Put the subject ids in that column. FreeSurfer writes them with --subjects or "
        "--subjectsfile, but not with --inputs."
    )


def _find_conflict(*keys: _JoinKey) -> tuple[_JoinKey, IdConflict] | tuple[None, None]:
    """Return a key with repeated ids and its conflict. One table may repeat ids for visits."""
    shared = keys[0].distinct & keys[1].distinct
    repeats = []
    for key in keys:
        rows = is_repeated(key.keys)
        rows[rows] = [value in shared for value in key.keys[rows]]
        if rows.any():
            repeats.append((key, rows))
    if not repeats or (len(repeats) == 1 and _are_visits(*repeats[0], len(shared))):
        return None, None
    key, rows = min(repeats, key=lambda repeat: count_distinct(repeat[0].keys[repeat[1]]))
    ids, source_rows = np.where(rows, key.ids, ""), np.arange(len(rows))
    conflict = IdConflict(key.keyed.name, key.identifier.display_name, ids, key.keys, source_rows)
    left_counts, right_counts = (pd.Series(k.keys[k.keys != ""]).value_counts() for k in keys)
    if left_counts.mul(right_counts).sum() > 10 * (left_counts.sum() + right_counts.sum()):
        conflict.check_unique()  # fail before the join, which would be quadratic in size
    return key, conflict


def _are_visits(key: _JoinKey, repeated: BoolArray, n_shared: int) -> bool:
    """Return whether another column distinguishes the `repeated` rows, or many ids repeat."""
    if key.visit_column:
        return False
    table = key.keyed.table
    time_columns = table.find_by_role(InferredRole.VISIT, InferredRole.TIME)[:5]
    columns = [identifier.values for identifier in key.keyed.identifiers]
    columns += map(table.read_raw_text, time_columns)
    is_unique = any(not is_repeated((key.keys + "\n" + c)[repeated]).any() for c in columns)
    return is_unique or count_distinct(key.keys[repeated]) > max(2, 0.3 * n_shared)


def _match_rows(left: TextArray, right: TextArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each outer-join row's index in `left` and in `right`, or -1. "" matches nothing."""
    keys = np.concatenate([left, right])
    codes = pd.factorize(keys)[0]
    is_missing = keys == ""
    codes[is_missing] = -1 - np.arange(is_missing.sum())
    left_frame, right_frame = (
        pd.DataFrame({"key": part, "row": np.arange(len(part))})
        for part in np.split(codes, [len(left)])
    )
    pairs = left_frame.merge(right_frame, on="key", how="outer").fillna(-1)
    return pairs["row_x"].to_numpy(np.int64), pairs["row_y"].to_numpy(np.int64)


def _join_identifiers(
    left: _JoinKey, right: _JoinKey, left_rows: NDArray[np.int64], right_rows: NDArray[np.int64]
) -> list[RowIdentifier]:
    """Return the identifiers of both tables, reindexed to the joined rows."""
    used = left.identifier.take(left_rows)
    if is_repeated(used.values[(left_rows >= 0) & (right_rows >= 0)]).any():
        used = replace(used, is_subject=True)  # one id has several scans
    if not (left.visit_column or left.is_shortened or right.visit_column):
        # Fill in the right table's ids, so that a third table can match rows that only it has.
        used = replace(used, values=np.where(left_rows >= 0, used.values, right.ids[right_rows]))
    has_explicit = any(identifier.is_explicit for identifier in left.keyed.identifiers)
    return [used if i is left.identifier else i.take(left_rows) for i in left.keyed.identifiers] + [
        replace(i.take(right_rows), is_explicit=has_explicit and i is right.identifier)
        for i in right.keyed.identifiers
    ]
