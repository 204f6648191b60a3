"""Read each table of a study, and apply the registered dialects."""

import re
from collections.abc import Callable, Collection
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from search.cohort.columns import (
    BoolArray,
    CellArray,
    Column,
    cast_to_text,
    normalize_text,
    parse_text,
    take_cells,
)
from search.cohort.dialects import DIALECTS
from search.cohort.dialects.base import SourceTable
from search.cohort.joined_table import JoinedTable
from search.cohort.model import ExclusionLog, Region
from search.cohort.names.inference import InferredRole, infer_role, is_age
from search.cohort.names.regions import OPTIONAL_STRUCTURES, recognize_region
from search.cohort.readers.files import read_raw_table
from search.cohort.readers.freesurfer import is_freesurfer_id_header, is_segmentation_header
from search.cohort.readers.raw_table import RawTable, check_table_shape
from search.cohort.readers.typed import read_frame
from search.config.data import DataConfig, TableConfig
from search.config.messages import StudyError

_SUMMARY_ROW = re.compile(r"((grand )?totals?|sum|mean|average|median|sd|std|stdev):?", re.I)
_CAPPED_AGE = r"^\s*(89|90)\+\s*$"  # the BIDS notation
_AMBIGUOUS_VISIT_HEADERS = ("ses", "tp")  # also socioeconomic status and total protein


def read_sources(
    data: DataConfig, log: ExclusionLog, model_columns: Collection[str] = ()
) -> list[SourceTable]:
    """Read `data.tables`. No dialect may consume the label, the id or `model_columns`."""
    required_columns = {data.label, *model_columns, *(key.column for key in data.id or ())}
    sources: list[SourceTable] = []
    for number, options in enumerate(data.tables, 1):
        name = options.path.name if options.path else f"table {number}"
        for suffix in (options.sheet or number, number):
            if any(source.name == name for source in sources):
                name += f" ({suffix})"
        sources.append(_read_source(options, name, data.missing, required_columns, log))
    sources = _resolve_ambiguous_visits(sources)
    for dialect in DIALECTS:
        sources = dialect.prepare_study(sources, data, log)
    return sources


def decode_frame(frame: pd.DataFrame, missing_codes: tuple[str, ...]) -> JoinedTable:
    """Decode `frame` as `read_sources` would, but keep every row, in order."""
    name, raw = "the table", read_frame(frame)
    dialects = [dialect for dialect in DIALECTS if dialect.applies_to_frames]
    for dialect in dialects:
        raw = dialect.reshape(raw, name, ())
    table = build_table(raw, name, None, missing_codes)
    for dialect in dialects:
        table = dialect.decode_table(table, name)
    return table


def _read_source(
    options: TableConfig,
    name: str,
    missing_codes: tuple[str, ...],
    required_columns: Collection[str],
    log: ExclusionLog,
) -> SourceTable:
    raw = read_raw_table(options, name)
    log.headers += raw.headers
    if not raw.columns or len(raw.columns[0]) == 0:
        raise StudyError(f"{name} has no rows. Export it again.")
    check_table_shape(name, len(raw.columns[0]), len(raw.columns))
    for dialect in DIALECTS:
        raw = dialect.reshape(raw, name, required_columns)
    log.rows += [(name, row, reason) for row, reason in raw.skipped_rows]
    log.columns += [(name, column, reason) for column, reason in raw.skipped_columns]
    table = _drop_non_data_rows(build_table(raw, name, options.decimal, missing_codes), name, log)
    headers = (columns[0].header.lower() for columns in table.columns.values())
    is_bids = raw.format == "TSV" and "participant_id" in headers
    format_name = "BIDS participants" if is_bids else raw.format
    source = SourceTable(name, format_name, options, table, (len(table), len(table.columns)))
    for dialect in DIALECTS:
        source = dialect.prepare_source(source, log)
    return source


def build_table(
    raw: RawTable, table_name: str, decimal: str | None, missing_codes: tuple[str, ...]
) -> JoinedTable:
    """Give each column of `raw` its standard name, region and role. `decimal` is the user's."""
    headers = [*(normalize_text(first).lstrip("# ") for first in raw.headers[:1]), *raw.headers[1:]]
    is_segmentation = any(map(is_segmentation_header, headers[:1]))
    decimal_fields = (decimal or raw.decimal, decimal is not None)
    columns: dict[str, tuple[Column, ...]] = {}
    for index, (raw_header, cells) in enumerate(zip(headers, raw.columns, strict=True)):
        header, name, region, role = _parse_header(raw_header, is_segmentation)
        if not header:
            if cast_to_text(cells).null_count == len(cells):
                continue
            header, name, region, role = _parse_header(f"unnamed {index + 1}", False)
        if index < 2 and is_freesurfer_id_header(header):
            # With `--inputs`, FreeSurfer writes row numbers in place of ids.
            role = InferredRole.ROW_NUMBER if _counts_from_zero(cells) else InferredRole.ID
        if not isinstance(cells, np.ndarray) and is_age(header):
            cells = pc.replace_substring_regex(cells, _CAPPED_AGE, r"\1")
        zero_is_missing = region is not None and region.name not in OPTIONAL_STRUCTURES
        column = Column(
            table_name, header, cells, region, role, bool(region), zero_is_missing, *decimal_fields
        )
        if value_labels := raw.value_labels.get(raw_header):
            column = column._replace(value_labels=value_labels)
        columns[name] = (*columns.get(name, ()), column)
    rows = np.arange(len(raw.columns[0]) if raw.columns else 0)
    return JoinedTable.from_columns(columns, {table_name: rows}, missing_codes)


@lru_cache(maxsize=1 << 16)
def _parse_header(
    header: str, in_segmentation: bool
) -> tuple[str, str, Region | None, InferredRole | None]:
    """Return the normalized header, its standard name, and its region or else its role."""
    header = normalize_text(header)
    for dialect in DIALECTS:
        if recognized := dialect.recognize_header(header):
            break
    name, region = recognized or recognize_region(header, in_segmentation)
    return header, name, region, None if region else infer_role(name)


def _counts_from_zero(cells: CellArray) -> bool:
    values = list(filter(None, parse_text(cast_to_text(cells))))
    return values == list(map(str, range(len(values))))


def _resolve_ambiguous_visits(sources: list[SourceTable]) -> list[SourceTable]:
    """Remove the visit role from numeric `ses` and `tp` columns that are constant per subject."""

    def is_visit(table: JoinedTable, name: str) -> bool:
        text = table.read_raw_text(name)
        if np.isnan(table.read_unchecked_numbers(name)[text != ""]).all():
            return True
        id_columns = table.find_by_role(InferredRole.SUBJECT, InferredRole.ID)[:5]
        id_arrays = map(table.read_raw_text, id_columns or [next(iter(table.columns))])
        return any((pd.Series(text).groupby(ids).nunique() > 1).any() for ids in id_arrays)

    ambiguous = [
        (source.table, name)
        for source in sources
        for name in source.table.find_by_role(InferredRole.VISIT)
        if name.lower() in _AMBIGUOUS_VISIT_HEADERS
    ]
    confirmed = {name.lower() for table, name in ambiguous if is_visit(table, name)}
    rejected = {name for _, name in ambiguous if name.lower() not in confirmed}

    def clear_roles(source: SourceTable) -> SourceTable:
        columns = dict(source.table.columns)
        for name in rejected & columns.keys():
            columns[name] = tuple(column._replace(inferred_role=None) for column in columns[name])
        return source.with_columns(columns)

    return list(map(clear_roles, sources)) if rejected else sources


def _find_rows_equal_to(table: JoinedTable, get_expected: Callable[[Column], str]) -> BoolArray:
    """Return a mask of the rows in which every cell is its column's expected text."""
    rows = np.arange(len(table))
    for column, *_ in table.columns.values():
        cells = pc.utf8_trim_whitespace(cast_to_text(take_cells(column.cells, rows)).fill_null(""))
        rows = rows[pc.equal(cells, get_expected(column)).to_numpy()]
        if len(rows) == 0:  # usually after the first few columns
            break
    return np.isin(np.arange(len(table)), rows)


def _drop_non_data_rows(table: JoinedTable, name: str, log: ExclusionLog) -> JoinedTable:
    """Drop empty rows, repeated header rows and trailing summary rows."""
    is_header = _find_rows_equal_to(table, lambda column: column.header)
    log.exclude_rows(name, (f"row {i + 1}" for i in is_header.nonzero()[0]), "repeats the header")
    keep = ~is_header & ~_find_rows_equal_to(table, lambda _: "")
    if not keep.any():
        raise StudyError(f"{name} has a header but no rows. Export it again.")
    last_rows = np.flatnonzero(keep)[:0:-1][:6]
    cells = cast_to_text(next(iter(table.columns.values()))[0].cells)
    for row, cell in zip(last_rows, parse_text(cells.take(last_rows)), strict=True):
        if not _SUMMARY_ROW.fullmatch(cell) or pc.sum(pc.equal(cells, cell)).as_py() != 1:
            break
        keep[row] = False
        log.exclude_rows(name, [cell], "a summary row")
    return table.take(keep)
