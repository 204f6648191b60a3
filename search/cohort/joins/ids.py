"""Find the columns that identify rows, and normalize ids for comparison."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import islice
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from search.cohort.columns import BoolArray, TextArray, is_date, is_number_like, map_distinct
from search.cohort.joined_table import JoinedTable
from search.cohort.names.inference import DIRECTORY_ID_COLUMN, InferredRole, infer_role
from search.cohort.readers.freesurfer import is_freesurfer_id_header
from search.config.data import DataConfig, KeyConfig
from search.config.messages import StudyError

ID_OPTION, SUBJECT_OPTION = "`id` (--id)", "`subject` (--subject)"  # as errors name them
_SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?[eE]\+\d{1,2}")
_INTEGER_AS_FLOAT = re.compile(r"(\d+)[.,]0+")
_SESSION_SUFFIX = re.compile(r"_ses-.*", re.I)
_LEADING_ZEROS = re.compile(r"(?<![^_])0+(?=\d+(?![^_]))")


@dataclass(frozen=True)
class RowIdentifier:
    """One column, or a combination of columns, that may identify the rows of a table."""

    keys: tuple[KeyConfig, ...]
    values: TextArray  # shape (n_rows,); "" is missing
    is_explicit: bool = False  # named by the study, or matched to such an identifier in a join
    is_subject: bool = False  # it identifies subjects, not scans

    @property
    def display_name(self) -> str:
        return " + ".join(key.column for key in self.keys)

    def take(self, rows: NDArray[np.int64]) -> Self:
        return replace(self, values=take_ids(self.values, rows))


def take_ids(ids: TextArray, rows: NDArray[np.int64]) -> TextArray:
    """Return `ids[rows]`, with "" where the index is -1."""
    return np.where(rows >= 0, ids[rows], "")


def normalize_ids(ids: Iterable[str]) -> TextArray:
    """Return keys that are equal for two spellings of one id, such as `sub-A01` and `a01`."""
    # Processing a single string is many times faster. Ids contain no newlines.
    lines = unicodedata.normalize("NFKC", "\n".join(["", *ids])).casefold()
    return np.array(lines.replace("\nsub-", "\n").replace("_ses-", "_").split("\n")[1:], object)


def strip_leading_zeros(key: str) -> str:
    """Remove the leading zeros from each numeric, underscore-separated part of `key`."""
    return _LEADING_ZEROS.sub("", key)


def extract_time_point(row_id: str) -> str:
    """Return the time point in FreeSurfer's `<time point>.long.<subject>`, or else `row_id`."""
    return row_id.partition(".long.")[0]


def extract_subject(row_id: str) -> str:
    """Return the subject in a FreeSurfer longitudinal id or a BIDS id, or else `row_id`."""
    return _SESSION_SUFFIX.sub("", row_id.rpartition(".long.")[2])


def has_sessions(ids: TextArray) -> bool:
    """Return whether any id names a FreeSurfer longitudinal run or a BIDS session."""
    lines = "\n".join(ids).lower()
    return ".long." in lines or "_ses-" in lines


def count_distinct(values: TextArray) -> int:
    """Return the number of distinct non-missing values."""
    return len(set(values) - {""})


def is_repeated(values: TextArray) -> BoolArray:
    """Return a mask of all occurrences of the non-missing values that occur more than once."""
    return pd.Series(values, dtype=object).duplicated(keep=False).to_numpy() & (values != "")


def concatenate_ids(parts: Sequence[TextArray]) -> TextArray:
    """Join `parts` elementwise with "_". The result is missing where any part is."""
    ids = parts[0]
    for part in parts[1:]:
        ids = np.where((ids != "") & (part != ""), ids + "_" + part, "")
    return ids


def check_ids_not_rounded(identifier: RowIdentifier) -> None:
    """Raise StudyError if an id is in scientific notation, and so has lost digits."""
    candidates = identifier.values if "+" in "".join(identifier.values) else ()
    if rounded := next(filter(_SCIENTIFIC_NOTATION.fullmatch, candidates), None):
        raise StudyError(
            f"The id {rounded!r} in {identifier.display_name!r} was rounded as a number, and has "
            "lost digits. Export the table again with that column as text.",
            "Alternatively, set another `id` (--id).",
        )


def _restore_integer_id(text: str) -> str:
    """Undo a spreadsheet's conversion of an id to a float, if no digit was lost."""
    if not text[:1].isdigit():
        return text
    if _SCIENTIFIC_NOTATION.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        is_exact = len(number.as_tuple().digits) > number.adjusted() or number < 10**6
        return str(int(number)) if is_exact and number < 10**15 and number % 1 == 0 else text
    match = _INTEGER_AS_FLOAT.fullmatch(text)
    return match[1] if match else text


def extract_pattern(values: TextArray, pattern: str) -> TextArray:
    """Return the capture groups of `pattern` in each value, or "" where it does not match."""
    regex = re.compile(pattern)

    def extract_groups(value: str) -> str:
        match = regex.fullmatch(value) or regex.search(value)
        return "_".join(filter(None, match.groups())) if match and value else ""

    return map_distinct(extract_groups, values)


def read_key(table: JoinedTable, key: KeyConfig, option: str, lenient: bool = False) -> TextArray:
    """Return the values of `key.column`, reduced to the groups of `key.pattern` where it matches.

    Unless `lenient`, the pattern must match half of the values. Errors name the `option`.
    """
    values = table.read_raw_text(table.column_index.require_column(key.column, option))
    if any(character in "".join(values) for character in ".,+"):
        values = map_distinct(_restore_integer_id, values)
    if key.pattern is None:
        return values
    extracted = extract_pattern(values, key.pattern)
    unmatched = (extracted == "") & (values != "")
    if unmatched.sum() > (values != "").sum() / 2 and not lenient:
        raise StudyError(
            f"The pattern '{key.pattern}' of {option} does not match most values of "
            f"{key.column!r}, such as {values[unmatched][0]!r}.",
            "Correct the pattern.",
        )
    return np.where(unmatched, values, extracted)


def find_identifiers(
    table: JoinedTable, table_keys: Sequence[KeyConfig] | None, data: DataConfig, lenient: bool
) -> list[RowIdentifier]:
    """Return the candidate identifiers, most likely first. `table_keys` override `data.id`."""
    find = table.column_index.find_column

    def read_identifier(keys: Sequence[KeyConfig], option: str = ID_OPTION) -> RowIdentifier:
        values = concatenate_ids([read_key(table, key, option, lenient) for key in keys])
        is_subject = keys[0] == data.subject or infer_role(keys[0].column) is InferredRole.SUBJECT
        return RowIdentifier(tuple(keys), values, is_subject=is_subject and len(keys) == 1)

    study_keys = data.id or ()
    keys = table_keys or (study_keys if all(find(key.column) for key in study_keys) else ())
    explicit = [replace(read_identifier(keys), is_explicit=True)] if keys else []
    inferred = _infer_identifiers(table, find(data.label))
    if data.subject and find(data.subject.column):
        inferred.append(read_identifier([data.subject], SUBJECT_OPTION))
    parts = [key for key in keys or study_keys if infer_role(key.column) is not InferredRole.SITE]
    if len(parts) > 1:
        # In a composite id, the subject is the part with the most distinct values.
        time_roles = (InferredRole.VISIT, InferredRole.TIME)
        parts = [key for key in parts if infer_role(key.column) not in time_roles]
        if candidates := [read_identifier([key]) for key in parts if find(key.column)]:
            best = max(candidates, key=lambda part: (part.is_subject, count_distinct(part.values)))
            inferred.append(replace(best, is_subject=True))
    elif len(keys) > len(parts) > 0:
        # A number that restarts at each site is no identifier without the site.
        inferred = [other for other in inferred if other.display_name != find(parts[0].column)]
    return explicit + inferred


def find_text_columns(table: JoinedTable, coded: bool = True) -> list[str]:
    """Return up to 20 text columns; if `coded`, only those of codes (`S01`) or first in a table."""
    leading = table.get_leading_columns()

    def is_text(name: str) -> bool:
        if (column := table.columns[name][0]).is_numeric:
            return False
        cell = (column.cells[0].as_py() or "0").strip()
        if is_number_like(cell) or is_date(cell):
            return False
        return not coded or name in leading or any(map(str.isdigit, cell))

    return list(islice(filter(is_text, islice(table.columns, 2000)), 20))


def _infer_identifiers(table: JoinedTable, label: str | None) -> list[RowIdentifier]:
    """Return the columns whose name or values suggest an id, most likely first."""
    by_name = table.find_by_role(InferredRole.SUBJECT, InferredRole.ID)[:20]
    open_roles = (None, InferredRole.ROW_NUMBER)
    by_value = [n for n in find_text_columns(table) if table.get_inferred_role(n) in open_roles]
    ranked = []
    for name in (name for name in (*by_name, *by_value) if name != label):
        key = KeyConfig(column=name)
        values = read_key(table, key, ID_OPTION)
        n_ids, n_present = count_distinct(values), int((values != "").sum())
        is_subject = table.get_inferred_role(name) is InferredRole.SUBJECT
        is_certain = name.casefold() in ("id", DIRECTORY_ID_COLUMN) or is_freesurfer_id_header(name)
        sample = list(filter(None, values[:200]))
        if name in by_value:
            is_id = n_ids >= 0.9 * len(table) and sum(map(is_number_like, sample)) < len(sample) / 2
        else:
            # A column `patient` may hold yes and no, and a column `PID` a measurement.
            threshold = 2 if is_subject or is_certain else max(2, n_present / 2)
            n_decimals = sum(bool(re.fullmatch(r"-?\d+\.\d+", value)) for value in sample)
            is_id = n_ids > threshold or n_ids == len(table)
            is_id &= n_present > len(table) / 2 and n_decimals <= len(sample) / 2
        if is_id:
            rank = (
                n_ids < n_present,
                not is_certain,
                name in by_value,
                is_subject,
                name.casefold(),
            )
            ranked.append((rank, RowIdentifier((key,), values, is_subject=is_subject)))
    identifiers = [identifier for _, identifier in sorted(ranked, key=lambda pair: pair[0])]
    if any(identifier.is_subject for identifier in identifiers):
        return identifiers
    # A column `id` that ranks below the id of a scan, because it repeats, is the subject.
    return [
        replace(identifier, is_subject=identifier.display_name.casefold() == "id" and index > 0)
        for index, identifier in enumerate(identifiers)
    ]
