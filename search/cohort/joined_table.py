"""A lazily parsed view of joined input tables, and row filters on it.

A column is parsed only when it is read. An unused column therefore costs nothing, and an invalid
cell in an unused column or an excluded row raises no error.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from search.cohort.columns import (
    N_THREADS,
    BoolArray,
    CellArray,
    Column,
    ColumnIndex,
    FloatArray,
    ParsedNumbers,
    TextArray,
    ValueArray,
    cast_columns,
    cast_to_text,
    is_number_like,
    map_distinct,
    mask_numeric_codes,
    match_values,
    normalize_text,
    normalize_value,
    parse_numbers,
    parse_text,
    resolve_spelling,
    round_to_float32,
    split_scope,
    take_cells,
)
from search.cohort.model import Region
from search.cohort.names.inference import InferredRole
from search.config.data import Condition
from search.config.messages import StudyError, Suggestion

# Rejected even in a single new row, which has no other values to be compared with.
_UNAMBIGUOUS_CODES = frozenset({-999.0, -9999.0, -99999.0, -999999.0})
_CELLS_PER_BATCH = 20_000
_MAX_CELL_LENGTH, _MAX_CODES = 60, 12  # in a message
_get_batch_key = operator.attrgetter("table_name", "decimal", "is_numeric")
_MAX_MAGNITUDE = 1e30  # beyond any measurement; some programs write their maximum for missing
_BOUNDS = {  # option -> (comparison, description of a value that fails it)
    "min": (operator.ge, "under {:g}"),
    "max": (operator.le, "over {:g}"),
    "above": (operator.gt, "{:g} or less"),
    "below": (operator.lt, "{:g} or more"),
}


class InvalidCellError(StudyError):
    """Raised for a cell of a numeric column that is not a usable number."""

    header: str


@dataclass(frozen=True)
class JoinedTable:
    """Aligned rows of one or more tables. Columns that share a name are merged when read."""

    columns: Mapping[str, tuple[Column, ...]]
    row_indices: Mapping[str, NDArray[np.int64]]  # into each source table; -1 if unmatched
    missing_codes: tuple[str, ...]  # CODE or COLUMN=CODE, as is `not_missing`
    column_index: ColumnIndex
    not_missing: tuple[str, ...] = ()

    @classmethod
    def from_columns(
        cls,
        columns: Mapping[str, tuple[Column, ...]],
        rows: Mapping[str, NDArray[np.int64]],
        missing: tuple[str, ...],
    ) -> Self:
        return cls(columns, rows, missing, ColumnIndex(columns))

    def get_leading_columns(self) -> set[str]:
        """Return the name of the first column of each source table."""
        return self.column_index.leading_columns

    def __len__(self) -> int:
        return len(next(iter(self.row_indices.values())))

    def take(self, selection: NDArray) -> Self:
        indices = {table: rows[selection] for table, rows in self.row_indices.items()}
        return replace(self, row_indices=indices)

    def is_matched(self, tables: Iterable[str]) -> BoolArray:
        """Return a mask of the rows that have a match in all of `tables`."""
        return np.logical_and.reduce([self.row_indices[table] >= 0 for table in tables])

    def with_columns(self, columns: Mapping[str, tuple[Column, ...]]) -> Self:
        return replace(self, columns=columns, column_index=ColumnIndex(columns))

    def cache_numbers(self, names: Iterable[str]) -> Self:
        """Return the table with the plainly numeric columns among `names` parsed once."""

        def parse_cells(name: str, codes: tuple[str, ...]) -> tuple[Column, ...]:
            first, *duplicates = self.columns[name]
            if duplicates or first.is_numeric or len(first.cells) > 3 * len(self):
                return self.columns[name]
            rows = np.arange(len(first.cells))
            parsed = parse_numbers(
                first.cells, rows, first.decimal, first.decimal_is_explicit, codes
            )
            return (first._replace(cells=parsed.values) if parsed.invalid is None else first,)

        codes = {name: self._get_codes(self.columns[name][0]) for name in names}
        with ThreadPoolExecutor(N_THREADS) as executor:  # Arrow releases the interpreter lock
            cached = dict(zip(codes, executor.map(parse_cells, codes, codes.values()), strict=True))
        return replace(self, columns={**self.columns, **cached})

    def get_region(self, name: str) -> Region | None:
        return self.columns[name][0].region

    def get_inferred_role(self, name: str) -> InferredRole | None:
        return self.columns[name][0].inferred_role

    def find_by_role(self, *roles: InferredRole) -> list[str]:
        return [name for name, role in self.column_index.inferred_roles.items() if role in roles]

    def get_table_name(self, name: str) -> str:
        return self.columns[name][0].table_name

    @cached_property
    def _in_order(self) -> dict[str, bool]:
        indices = self.row_indices.items()
        return {name: (rows == np.arange(len(rows))).all() for name, rows in indices}

    def get_typed_cells(self, column: Column) -> CellArray:
        rows = self.row_indices[column.table_name]
        is_identity = self._in_order[column.table_name] and len(rows) == len(column.cells)
        return column.cells if is_identity else take_cells(column.cells, rows)

    def get_text_cells(self, column: Column) -> pa.ChunkedArray:
        return cast_to_text(self.get_typed_cells(column))

    def read_raw_text(self, name: str) -> TextArray:
        """Return each row's first non-missing text, without applying `missing_codes`."""
        first, *duplicates = map(parse_text, map(self.get_text_cells, self.columns[name]))
        for duplicate in duplicates:
            first = np.where(first == "", duplicate, first)
        return first

    def read_text(self, name: str, categories: Iterable[str] = ()) -> TextArray:
        """Return text, with "" for missing. `categories` such as "None" are kept as values."""
        first, *duplicates = self.columns[name]
        categories = (*categories, *self.column_index.select_entries(self.not_missing, first))
        text = parse_text(self.get_text_cells(first), self._get_codes(first), categories)
        for duplicate in duplicates:
            other = parse_text(
                self.get_text_cells(duplicate), self._get_codes(duplicate), categories
            )
            differs = (text != other) & (text != "") & (other != "")
            left, right = (map_distinct(normalize_value, side[differs]) for side in (text, other))
            differs[differs] = left != right
            self._check_no_conflict(name, duplicate, differs)
            text = np.where(text == "", other, text)
        return text

    def read_listed_text(self, name: str, condition: Condition) -> TextArray:
        """Return `read_text`, with the cells that `condition` lists spelled as it lists them.

        A listed value matches its code and its value label, even if it is a missing-value code.
        """
        text, first = self.read_text(name), self.columns[name][0]
        raw = self.read_raw_text(name)
        for value in (*(condition.values or ()), *(condition.other_than or ())):
            text[match_values(raw, first.add_value_labels((value,))) & (raw != "")] = value
        return text

    def read_range_numbers(self, name: str, strict: bool = True) -> FloatArray:
        """Return the numbers that a range is compared with: the codes, if cells hold labels."""
        first = self.columns[name][0]
        if first.value_labels and not first.is_numeric:
            codes = {text: code for code, text in first.value_labels.items()}
            return map_distinct(lambda text: codes.get(text, np.nan), self.read_text(name), float)
        return self.read_numbers(name) if strict else self.read_unchecked_numbers(name)

    def is_measurement(self, name: str, value: float) -> bool:
        """Return whether `not_missing` lists `value`, or `*`, for the column."""
        return self._is_exempt(self.columns[name][0], value)

    def _is_exempt(self, column: Column, value: float) -> bool:
        listed = self.column_index.select_entries(self.not_missing, column)
        return "*" in listed or bool(np.isnan(mask_numeric_codes(np.array([value]), listed)[0]))

    def _get_codes(self, column: Column) -> tuple[str, ...]:
        return self.column_index.select_entries(self.missing_codes, column)

    def count_read_as_missing(self, name: str, word: str) -> int:
        """Count the cells equal to `word` that are missing only by the default spellings."""
        first = self.columns[name][0]
        cells, codes = self.get_text_cells(first), self._get_codes(first)
        kept = self.column_index.select_entries(self.not_missing, first)
        differs = parse_text(cells, codes, (*kept, word)) != parse_text(cells, codes, kept)
        return int(differs.sum())

    def read_numbers(self, name: str) -> FloatArray:
        return self.read_matrix([name])[0]

    def read_matrix(self, names: Sequence[str], keep_zeros: Collection[str] = ()) -> FloatArray:
        """Return numbers, shape (n_columns, n_rows). In `keep_zeros`, 0 is never missing."""
        matrix = np.empty((len(names), len(self)))
        for row, name in zip(matrix, names, strict=True):
            first = self.columns[name][0]
            row[:] = self._check_parsed(first, self._parse_column(first))
        return self._merge_duplicates(matrix, names, keep_zeros)

    def read_column(self, name: str) -> ValueArray:
        return self.read_columns([name])[name]

    def read_columns(self, names: Collection[str]) -> dict[str, ValueArray]:
        """Return each column as numbers if most of its cells are numeric, or else as text."""
        matrix = np.empty((len(names), len(self)))
        numeric: list[str] = []
        values = {}
        primaries = [self.columns[name][0] for name in names]
        parsed_columns = self.parse_columns(primaries)
        for name, first, parsed in zip(names, primaries, parsed_columns, strict=True):
            if self.is_text(name, parsed):
                values[name] = self.read_text(name)
            else:
                matrix[len(numeric)] = self._check_parsed(first, parsed)
                numeric.append(name)
        merged = self._merge_duplicates(matrix[: len(numeric)], numeric)
        values.update(zip(numeric, merged, strict=True))
        return {name: values[name] for name in names}

    def read_unchecked_numbers(self, name: str) -> FloatArray:
        """Return numbers, with NaN instead of an error for non-numeric cells."""
        return self._parse_column(self.columns[name][0]).values

    def is_missing(self, name: str) -> BoolArray:
        """Return a mask of the rows without a value; a region's 0 counts as missing."""
        missing = np.ones(len(self), bool)
        for column in self.columns[name]:
            values, invalid, *_ = self._parse_column(column)
            missing &= np.isnan(values) | ((values == 0) & (column.region is not None))
            missing &= True if invalid is None else ~invalid
        return missing

    def columns_differ(self, first: Column, second: Column) -> bool:
        left, right = (self._parse_column(column).values for column in (first, second))
        return bool((_differ_beyond_rounding(left, right) & (left != 0) & (right != 0)).any())

    def _parse_column(self, column: Column) -> ParsedNumbers:
        codes = self._get_codes(column)
        if column.is_numeric:
            parsed = ParsedNumbers(self.get_typed_cells(column))
        else:
            rows, decimal = self.row_indices[column.table_name], column.decimal
            parsed = parse_numbers(column.cells, rows, decimal, column.decimal_is_explicit, codes)
        return parsed._replace(values=mask_numeric_codes(parsed.values, codes)) if codes else parsed

    def parse_columns(self, columns: Sequence[Column]) -> Iterator[ParsedNumbers]:
        """Parse `columns`, casting short ones in batches to amortize Arrow's call overhead."""
        for (table, decimal, is_numeric), group in groupby(columns, _get_batch_key):
            similar, rows = list(group), self.row_indices[table]
            size = max(1, _CELLS_PER_BATCH // max(1, len(similar[0].cells)))
            for batch in (similar[start : start + size] for start in range(0, len(similar), size)):
                cells = [column.cells for column in batch]
                matrix = cast_columns(cells, decimal) if len(batch) > 1 and not is_numeric else None
                if matrix is None:
                    yield from map(self._parse_column, batch)
                else:
                    matrix = np.where(rows < 0, np.nan, matrix[:, rows])
                    for values, column in zip(matrix, batch, strict=True):
                        yield ParsedNumbers(mask_numeric_codes(values, self._get_codes(column)))

    def is_text(self, name: str, parsed: ParsedNumbers) -> bool:
        if parsed.invalid is None or self.columns[name][0].is_imaging:
            return False
        # Bands such as <65 and >=65 are categories.
        is_other = parsed.invalid if parsed.censored is None else parsed.invalid | parsed.censored
        if is_other.sum() <= np.count_nonzero(~np.isnan(parsed.values) & ~is_other):
            return False
        distinct = set(self.read_text(name)) - {""}
        return sum(map(is_number_like, distinct)) <= max(10, len(distinct) / 2)

    def _merge_duplicates(
        self, matrix: FloatArray, names: Sequence[str], keep_zeros: Collection[str] = ()
    ) -> FloatArray:
        """Validate `matrix`, and fill its missing values from columns of the same name."""
        primaries = [self.columns[name][0] for name in names]
        self._check_and_mask(matrix, primaries, [name in keep_zeros for name in names])
        for index, name in enumerate(names):
            for duplicate in self.columns[name][1:]:
                other = np.array([self._check_parsed(duplicate, self._parse_column(duplicate))])
                self._check_and_mask(other, [duplicate], [name in keep_zeros])
                differs = _differ_beyond_rounding(matrix[index], other[0])
                self._check_no_conflict(name, duplicate, differs)
                matrix[index] = np.where(np.isnan(matrix[index]), other[0], matrix[index])
        return matrix

    def _check_and_mask(
        self, matrix: FloatArray, columns: Sequence[Column], keep_zeros: Sequence[bool]
    ) -> None:
        """Reject undeclared missing-value codes, and set the zeros of absent regions to NaN."""
        minimum = np.fmin.reduce(matrix, axis=1, initial=1.0)
        maximum = np.fmax.reduce(matrix, axis=1, initial=1.0)
        for index in np.flatnonzero(may_contain_missing_codes(minimum, maximum)).tolist():
            self._check_no_missing_codes(columns[index], matrix[index])
        for index in np.flatnonzero(minimum <= 0).tolist():
            if columns[index].zero_is_missing and not keep_zeros[index]:
                matrix[index, matrix[index] == 0] = np.nan

    def _check_parsed(self, column: Column, parsed: ParsedNumbers) -> FloatArray:
        if parsed.invalid is not None and parsed.invalid.any():
            self._raise_invalid_cell(column, parsed.invalid, "not a finite number")
        if parsed.ambiguous is not None and parsed.ambiguous.any():
            cell, location = self.locate_cell(column, parsed.ambiguous)
            raise StudyError(
                f"{location} is {cell!r}, which could be read with a decimal mark or as thousands.",
                "Correct it, or give the table's mark: {path: ..., decimal: ','} or '.'.",
            )
        return parsed.values

    def _check_no_missing_codes(self, column: Column, values: FloatArray) -> None:
        if (infinite := np.isinf(values)).any():
            self._raise_invalid_cell(column, infinite, "not a finite number")
        if (huge := np.abs(values) > _MAX_MAGNITUDE).any():
            self._raise_invalid_cell(column, huge, "too large for a measurement")
        minimum = np.fmin.reduce(values)
        is_isolated = not ((values > minimum) & (values < minimum / 10)).any()
        if minimum in _UNAMBIGUOUS_CODES and is_isolated and not self._is_exempt(column, minimum):
            _, location = self.locate_cell(column, values == minimum)
            declare = Suggestion("missing", [*self.missing_codes, f"{minimum:.0f}"])
            raise StudyError(
                f"{location} is {minimum:.0f}, probably a code for a missing value.",
                t"Declare it under {declare}.",
            )

    def _raise_invalid_cell(self, column: Column, invalid: BoolArray, problem: str) -> None:
        cell, location = self.locate_cell(column, invalid)
        distinct = self.get_text_cells(column).filter(invalid).unique()[: _MAX_CODES + 1]
        codes = [normalize_text(text) for text in distinct.to_pylist()]
        declare = Suggestion("missing", [*self.missing_codes, *codes])
        # An entry with "=" would name a column.
        is_declarable = len(codes) <= _MAX_CODES and not any(
            len(code) > _MAX_CELL_LENGTH or split_scope(code)[0] for code in codes
        )
        error = InvalidCellError(
            f"{location} is {cell!r}, {problem} ({invalid.sum()} such in the column).",
            t"Correct it, list it under {declare if is_declarable else '`missing`'}, or list the "
            t"column under `exclude` (--exclude).",
        )
        error.header = column.header
        raise error

    def locate_cell(self, column: Column, mask: BoolArray) -> tuple[str, str]:
        """Return the text of the first cell in `mask`, and its location for a message."""
        row = int(self.row_indices[column.table_name][mask].min())
        location = f"Column {column.header!r} of {column.table_name}, in data row {row + 1},"
        cell = cast_to_text(column.cells[row : row + 1])[0].as_py()
        return cell.strip()[:_MAX_CELL_LENGTH], location

    def _check_no_conflict(self, name: str, duplicate: Column, differs: BoolArray) -> None:
        if not differs.any():
            return
        first = self.columns[name][0]
        row = int(differs.argmax())
        cell, location = self.locate_cell(duplicate, np.arange(len(self)) == row)
        advice = (
            "Rename or delete one of them."
            if duplicate.table_name == first.table_name
            else "Correct it, keep only one with a table's `columns`, or give a table a `prefix`."
        )
        raise StudyError(
            f"{location} is {cell!r}, but another column {first.header!r}, in {first.table_name}, "
            f"has {self.get_text_cells(first)[row].as_py()!r} for the same row ({differs.sum()} "
            "such).",
            f"{advice}",
        )


def may_contain_missing_codes(minimum: FloatArray, maximum: FloatArray) -> BoolArray:
    """Return a mask of the columns whose range admits an undeclared missing-value code."""
    return (minimum <= max(_UNAMBIGUOUS_CODES)) | (maximum > _MAX_MAGNITUDE)


def _differ_beyond_rounding(left: FloatArray, right: FloatArray) -> BoolArray:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.abs(left - right) > 1e-4 * np.abs(left)


def match_listed_values(text: TextArray, values: Iterable[str]) -> BoolArray:
    present = set(text)
    return match_values(text, [resolve_spelling(value, present) for value in values])


def evaluate_condition(
    condition: Condition, text: TextArray, read_numbers: Callable[[], FloatArray]
) -> BoolArray:
    """Return a mask of the cells that satisfy `condition`. Only a range calls `read_numbers`."""
    satisfied = np.ones(len(text), bool)
    if condition.values:
        satisfied &= match_listed_values(text, condition.values)
    if condition.other_than:
        satisfied &= ~match_listed_values(text, condition.other_than)
    for name, (compare, _) in _BOUNDS.items():
        if (bound := getattr(condition, name)) is not None:
            numbers = read_numbers()
            numbers = np.where(numbers == round_to_float32(bound), bound, numbers)
            satisfied &= compare(numbers, bound)
    return satisfied


def match_rows(table: JoinedTable, where: Mapping[str, Condition]) -> BoolArray:
    """Return a mask of the rows that satisfy `where`, ignoring columns that `table` lacks."""
    matches = np.ones(len(table), bool)
    for column, condition in where.items():
        if name := table.column_index.find_column(column):
            read_numbers = partial(table.read_range_numbers, name, strict=False)
            text = table.read_listed_text(name, condition)
            matches &= evaluate_condition(condition, text, read_numbers)
    return matches


def describe_condition_failure(condition: Condition) -> str:
    """Describe a cell that fails `condition`, for example "under 60"."""
    clauses = [f"not {' or '.join(condition.values)}"] if condition.values else []
    clauses += condition.other_than or ()
    clauses += [
        failure.format(bound)
        for name, (_, failure) in _BOUNDS.items()
        if (bound := getattr(condition, name)) is not None
    ]
    return " or ".join(clauses)
