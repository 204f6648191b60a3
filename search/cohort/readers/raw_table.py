"""The result of every reader, header detection, and the limits on table size."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from search.cohort.columns import MISSING_SPELLINGS, CellArray, is_number
from search.config.messages import StudyError

MAX_ROWS = 500_000
MAX_COLUMNS = 250_000
MAX_CELLS = 120_000_000
MAX_BYTES = 1_500_000_000  # after decompression
MAX_WORKBOOK_BYTES = 400_000_000  # lower, as every cell of a workbook becomes a Python object
N_HEAD_ROWS = 60  # the number of leading rows that are searched for the header


@dataclass(frozen=True)
class RawTable:
    """The headers and unparsed cells of one file."""

    format: str
    headers: Sequence[str]
    columns: Sequence[CellArray]
    decimal: str | None = None
    skipped_rows: tuple[tuple[str, str], ...] = ()  # (row, reason)
    skipped_columns: tuple[tuple[str, str], ...] = ()  # (column, reason)
    value_labels: Mapping[str, Mapping[float | str, str]] = field(default_factory=dict)  # by header


def check_table_shape(name: str, n_rows: int, n_columns: int) -> None:
    """Raise StudyError if the table `name` exceeds the limit on columns, rows or cells."""
    for count, limit, unit, reducible in (
        (n_columns, MAX_COLUMNS, "columns", "columns"),
        (n_rows, MAX_ROWS, "rows", "rows"),
        (n_rows * n_columns, MAX_CELLS, "cells", "rows and columns"),
    ):
        if count > limit:
            raise StudyError(
                f"{name} has at least {count:,} {unit}, and the limit is {limit:,}. "
                f"Save a table of only the {reducible} that the study needs."
            )


def check_table_size(name: str, n_bytes: int, limit: int = MAX_BYTES) -> None:
    """Raise StudyError if the uncompressed size `n_bytes` exceeds `limit`."""
    if n_bytes > limit:
        raise StudyError(
            f"{name} exceeds the limit of {limit // 10**6:,} MB when uncompressed. "
            "Save only the rows and columns that the study needs, or save it as Parquet."
        )


def get_decoding_limit(path: Path) -> int:
    """Return the bytes of memory that decoding the binary file `path` may allocate."""
    return min(10**9 + 200 * path.stat().st_size, 8 * 10**9)


def sample_cells(columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Return up to 6,000 cells from evenly spaced columns, to infer the number format."""
    sampled = columns[:: max(1, len(columns) // 200)]
    n_rows = 6000 // max(1, len(sampled))
    chunks = [chunk for cells in sampled for chunk in cells[:n_rows].chunks]
    return pa.chunked_array(chunks, pa.string())


def find_headers(name: str, rows: Sequence[Sequence[str]]) -> tuple[int, list[str]]:
    """Return the index of the last header row, and the headers, which may span two rows."""
    index = _find_header_row(name, rows)
    for lower in (index, index + 1):
        if 0 < lower < len(rows) - 1 and (headers := _join_headers(*rows[lower - 1 : lower + 2])):
            return lower, headers
    headers = list(rows[index])
    # Under a row of group names, a column that is in no group may be named in that row only.
    upper = rows[index - 1] if index else ()
    if len(upper) == len(headers) and sum(map(bool, upper)) > 1 and not _has_digit(upper):
        headers = [header or above for header, above in zip(headers, upper, strict=True)]
    return index, headers


def _has_digit(cells: Sequence[str]) -> bool:
    return re.search(r"\d", "".join(cells)) is not None


def _join_headers(upper: Sequence[str], lower: Sequence[str], body: Sequence[str]) -> list[str]:
    """Return joined headers if the groups in `upper` distinguish the names that `lower` repeats."""
    upper, lower = list(map(str.strip, upper)), list(map(str.strip, lower))
    counts = Counter(filter(None, lower))
    if len(upper) != len(lower) or max(counts.values(), default=0) < 2:
        return []
    if any(is_number(cell) or cell.lower() in MISSING_SPELLINGS for cell in counts):
        return []
    groups = list(accumulate(upper, lambda previous, cell: cell or previous, initial=""))[1:]
    group_sizes = Counter(group for group, cell in zip(groups, lower, strict=True) if cell)
    headers = [
        f"{group}_{cell}" if group and counts[cell] > 1 else cell or above
        for group, above, cell in zip(groups, upper, lower, strict=True)
    ]
    names = list(filter(None, headers))
    has_group = any(group and size > 1 for group, size in group_sizes.items())
    # In a row of data, text is followed by text; a header is followed by numbers.
    below = [cell for cell, name in zip(body, lower, strict=False) if counts[name] > 1 and cell]
    is_header = not below or any(map(is_number, map(str.strip, below)))
    return headers if has_group and is_header and len(set(names)) == len(names) else []


def _find_header_row(name: str, rows: Sequence[Sequence[str]]) -> int:
    """Return the index of the header, which may follow a title, notes or a row of group names."""
    values = [list(filter(None, map(str.strip, row))) for row in rows]
    max_width = max(map(len, values), default=0)
    if max_width == 0:
        raise StudyError(f"{name} is empty. Export it again.")

    def is_wide(index: int) -> bool:
        # A column of row names has an empty header.
        return bool(values[index]) and (
            len(values[index]) + (not rows[index][0].strip()) >= 0.7 * max_width
        )

    def is_text(index: int) -> bool:
        return not any(map(is_number, values[index]))

    header, *others = filter(is_wide, range(len(rows)))
    # A note such as "Exported,2026-01-31" is as wide as a narrow table, but an empty row follows.
    for index in others[:7]:
        follows_empty_row = not values[index - 1] and is_text(index)
        if max_width <= 3 and follows_empty_row and not _has_digit(values[index]):
            return index if index + 1 < len(rows) and values[index + 1] else header
    below = header + 1
    if below in others and is_text(below) and len(set(values[header])) < len(set(values[below])):
        return below
    return header
