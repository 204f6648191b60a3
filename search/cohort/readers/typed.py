"""Read formats whose cells have types: DataFrame, Parquet, Excel, SPSS, Stata, SAS and R."""

import datetime
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from search.cohort.columns import (
    MAX_EXACT_INTEGER,
    CellArray,
    build_text_column,
    infer_decimal_mark,
)
from search.cohort.readers import decoders
from search.cohort.readers.raw_table import (
    MAX_ROWS,
    MAX_WORKBOOK_BYTES,
    N_HEAD_ROWS,
    RawTable,
    check_table_shape,
    check_table_size,
    find_headers,
    get_decoding_limit,
    sample_cells,
)
from search.config.data import TableConfig
from search.config.messages import StudyError
from search.config.options import suggest_name

# Suffix -> (format name, function of pyreadstat).
_READSTAT_FORMATS = {
    ".sav": ("SPSS", "read_sav"), ".zsav": ("SPSS", "read_sav"), ".por": ("SPSS", "read_por"),
    ".dta": ("Stata", "read_dta"), ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS", "read_xport"),
}  # fmt: skip
STATISTICAL_SUFFIXES = (*_READSTAT_FORMATS, ".rds", ".rda", ".rdata")


def read_frame(
    frame: pd.DataFrame, decimal: str | None = None, format_name: str = "DataFrame"
) -> RawTable:
    """Convert `frame`. Numeric columns stay numeric; `decimal` applies only to text."""
    # Extracting all float columns as one block is much faster than one at a time.
    float_mask = [dtype == np.float64 for dtype in frame.dtypes.tolist()]
    floats = iter((frame if all(float_mask) else frame.loc[:, float_mask]).to_numpy().T)
    levels = _get_index_columns(frame)
    columns = [_convert_to_cells(_convert_to_arrow(level)) for level in levels] + [
        next(floats) if is_float else _convert_to_cells(_convert_to_arrow(frame.iloc[:, index]))
        for index, is_float in enumerate(float_mask)
    ]
    return _build_raw_table(format_name, _format_headers(frame, levels), columns, decimal)


def get_frame_headers(frame: pd.DataFrame) -> list[str]:
    """Return the headers that `read_frame` produces: index levels first, then the columns."""
    return _format_headers(frame, _get_index_columns(frame))


def convert_to_arrow_table(frame: pd.DataFrame) -> pa.Table:
    """Return a table for which `read_parquet` gives the same cells as `read_frame(frame)`."""
    levels = _get_index_columns(frame)
    columns = [*levels, *(values for _, values in frame.items())]
    return pa.table(list(map(_convert_to_arrow, columns)), names=_format_headers(frame, levels))


def read_parquet(path: Path, name: str, decimal: str | None) -> RawTable:
    """Read a Parquet file, after checking its metadata against the size limits."""
    import pyarrow.parquet  # slow to import, and rarely needed

    with pyarrow.parquet.ParquetFile(path) as file:
        metadata = file.metadata
        check_table_shape(name, metadata.num_rows, metadata.num_columns)
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        check_table_size(name, sum(group.total_byte_size for group in row_groups))
    table = _run_decoder("parquet", path, name, "Parquet")
    check_table_size(name, table.nbytes)
    headers = [re.sub(r"^__index_level_\d+__$", "", header) for header in table.column_names]
    columns = list(map(_convert_to_cells, table.columns))
    return _build_raw_table("Parquet", headers, columns, decimal)


def _run_decoder(key: str, path: Path, name: str, format_name: str, *arguments: object) -> Any:
    """Return the result of `decoders.DECODERS[key]`. Raise MemoryError past the decoding limit."""
    check_table_size(name, path.stat().st_size)
    process = subprocess.run(
        [sys.executable, "-P", decoders.__file__],
        input=pickle.dumps((key, get_decoding_limit(path), (str(path), *arguments))),
        capture_output=True,
        check=False,
        # Arrow's default allocator and BLAS threads reserve address space that they do not use.
        env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"},
    )
    if process.returncode in (decoders.OUT_OF_MEMORY_STATUS, -signal.SIGABRT, -signal.SIGKILL):
        raise MemoryError
    if process.returncode:
        log_tail = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        result, error = None, f"the decoder exited with status {process.returncode} {log_tail}"
    else:
        result, error = pickle.loads(process.stdout)
    if error and "limit exceeded" in error:  # calamine, for a sparse worksheet
        raise MemoryError
    if error:
        is_encoding_error = re.search("encod|codec|byte seq", error)
        if key == "workbook":
            raise StudyError(
                f"{name} is not a workbook that can be read ({error}). If it is an archive, end "
                "its name in .zip; otherwise save it again as .xlsx or CSV."
            )
        raise StudyError(
            f"{name} could not be read in the format of {format_name}: {error.strip()}. Check that "
            "it is complete, or export it as CSV.",
            "Alternatively, set the table's `encoding`." if is_encoding_error else "",
        )
    return result


def _count_characters(columns: Iterable[Any]) -> int:
    """Return the length of all text cells, counting a shared string once per cell."""
    untyped = (cells for cells in columns if getattr(cells, "dtype", "O") == "O")
    return sum(len(cell) for cells in untyped for cell in cells if isinstance(cell, str))


def _get_index_columns(frame: pd.DataFrame) -> list[pd.Index]:
    """Return the index levels that are named or hold text, unless they duplicate a column."""
    return [
        level
        for level in map(frame.index.get_level_values, range(frame.index.nlevels))
        if (level.name is not None or pd.api.types.is_string_dtype(level))
        and not (level.name in frame.columns and level.equals(pd.Index(frame[level.name])))
    ]


def _format_headers(frame: pd.DataFrame, levels: Sequence[pd.Index]) -> list[str]:
    names = (*(level.name or "" for level in levels), *frame.columns.tolist())
    return ["_".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in names]


def _format_cell(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < MAX_EXACT_INTEGER:
        return str(int(cell))
    if isinstance(cell, datetime.datetime) and cell is not pd.NaT:
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)


def _convert_to_arrow(values: Iterable[object]) -> pa.ChunkedArray:
    try:
        cells = pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError:  # mixed types, or integers wider than 64 bits
        return build_text_column(map(_format_cell, values))
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def _convert_to_cells(cells: pa.ChunkedArray) -> CellArray:
    """Return float64 for numbers that it represents exactly, and text otherwise."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    is_integer = pa.types.is_integer(cells.type)
    if is_integer or pa.types.is_floating(cells.type):
        numbers = cells.cast(pa.float64(), safe=False).to_numpy()
        if not (is_integer and (np.abs(numbers) >= MAX_EXACT_INTEGER).any()):
            return numbers
    if is_integer or cells.type in (pa.string(), pa.large_string()):
        return cells.cast(pa.string())
    return build_text_column(map(_format_cell, cells.to_pylist()))


def _resolve_decimal_mark(text: pa.ChunkedArray, decimal: str | None) -> str | None:
    """Return `decimal`, or else the unambiguous mark of the numbers that are stored as `text`."""
    mark = decimal or (infer_decimal_mark(text) if len(text) else None)
    return mark if mark in (".", ",") else None


def _build_raw_table(
    format_name: str, headers: Sequence[str], columns: Sequence[CellArray], decimal: str | None
) -> RawTable:
    text = sample_cells([cells for cells in columns if not isinstance(cells, np.ndarray)])
    return RawTable(format_name, headers, columns, _resolve_decimal_mark(text, decimal))


def read_workbook(path: Path, name: str, sheet: str | None, decimal: str | None) -> RawTable:
    """Read the worksheet `sheet`, or else the only visible one that holds a table, as text."""
    sheets = _run_decoder("workbook", path, name, "Excel", sheet)
    if sheet is None:
        tables = [title for title, rows in sheets.items() if len(rows) > 1 and len(rows[0]) > 1]
        sheet = select_member(tables, name, None, "sheet") if tables else next(iter(sheets), None)
    cells = sheets[select_member(list(sheets), name, sheet, "sheet")]
    check_table_shape(name, len(cells), len(cells[0]) if cells else 0)
    check_table_size(name, _count_characters(cells), MAX_WORKBOOK_BYTES)
    text = [cell for row in cells[:500] for cell in row[:500] if isinstance(cell, str)]
    mark = _resolve_decimal_mark(build_text_column(text), decimal)

    def format_with_mark(cell: object) -> str:
        formatted = _format_cell(cell)
        return formatted.replace(".", mark or ".") if isinstance(cell, float) else formatted

    rows = [list(map(format_with_mark, row)) for row in cells]
    header_index, headers = find_headers(name, rows[:N_HEAD_ROWS])
    columns = [build_text_column(column[1:]) for column in zip(*rows[header_index:], strict=True)]
    return RawTable("Excel", headers, columns, mark)


def read_statistical(path: Path, name: str, options: TableConfig) -> RawTable:
    """Read a file of SPSS, Stata, SAS or R. `options.sheet` selects a data frame of a workspace."""
    format_name, reader = _READSTAT_FORMATS.get(path.suffix.lower(), ("R", None))
    if reader == "read_por" and options.encoding:
        raise StudyError(
            f"{name} is an SPSS portable file, which defines its own character set.",
            "Remove the table's `encoding`.",
        )
    if reader:
        arguments = (reader, options.encoding, MAX_ROWS + 1)
        (decoded,) = _run_decoder("readstat", path, name, format_name, *arguments).values()
    else:
        frames = _run_decoder("r", path, name, format_name, options.encoding)
        decoded = frames[select_member(list(frames), name, options.sheet, "data frame")]
    check_table_shape(name, len(decoded[0][1]) if decoded else 0, len(decoded))
    columns = []
    for _, cells, labels in decoded:
        # If every value has a label, the column is a category, not a measurement with codes.
        is_category = labels and pd.Series(cells, dtype=object).dropna().isin(labels).all()
        columns.append(list(map(labels.get, cells)) if is_category else cells)
    check_table_size(name, _count_characters(columns))
    columns = [_convert_to_cells(_convert_to_arrow(cells)) for cells in columns]
    raw = _build_raw_table(format_name, [column[0] for column in decoded], columns, options.decimal)
    return replace(raw, value_labels={header: labels for header, _, labels in decoded if labels})


def select_member(members: list[str], name: str, requested: str | None, noun: str) -> str:
    """Return the `requested` or only member of the file `name`. Errors call a member `noun`."""
    if not members:
        raise StudyError(f"{name} contains no {noun}. Save one in it, or export the table as CSV.")
    if requested is not None and requested not in members:
        raise StudyError(f"{name} has no {noun} {requested!r}. {suggest_name(requested, members)}")
    if requested is None and len(members) > 1:
        raise StudyError(
            f"{name} contains several {noun}s: {', '.join(members[:12])}.",
            f"Select each in a study file: tables: [{{path: {name!r}, sheet: {members[0]!r}}}].",
        )
    return requested or members[0]
