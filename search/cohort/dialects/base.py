"""The dialect protocol, and the source tables that dialects transform."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import zip_longest
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from search.cohort.columns import BoolArray, CellArray, Column, TextArray
from search.cohort.joined_table import JoinedTable
from search.cohort.model import ExclusionLog
from search.cohort.names.regions import NamedRegion
from search.cohort.readers.raw_table import RawTable, check_table_shape
from search.config.data import DataConfig, TableConfig
from search.config.messages import StudyError


class RowAnnotation(Enum):
    """A kind of text that is attached to individual rows."""

    FILE = auto()  # the file of origin, in a stacked table
    EXCLUSION = auto()  # the reason to exclude the row
    WARNING = auto()  # the reason to flag the row


@dataclass(frozen=True)
class StudyConventions:
    """The conventions that all tables of one data source, such as ADNI, share."""

    subject_column: str  # the join key
    visit_column: str  # holds visit codes that count from the first visit
    excluded_labels: Mapping[str, str]  # label -> the reason why it is not a class
    label_codes: Mapping[str, Mapping[str, str]]  # column -> numeric code -> label


@dataclass(frozen=True)
class SourceTable:
    """One input table before joining, with the metadata that dialects have attached."""

    name: str
    format: str
    options: TableConfig
    table: JoinedTable
    shape: tuple[int, int]  # as read
    is_imaging: bool = False  # its regions are the features, however few there are
    uses_later_scans: bool = False  # its features were computed from a subject's later scans too
    supplies_derived_column: bool = False  # a column of another table was derived from it
    conventions: StudyConventions | None = None
    # Each array is indexed by the rows as they were read, before any `take`.
    row_annotations: Mapping[RowAnnotation, TextArray] = field(default_factory=dict)

    def take(self, rows: BoolArray) -> Self:
        return replace(self, table=self.table.take(rows))

    def with_columns(self, columns: Mapping[str, tuple[Column, ...]]) -> Self:
        return replace(self, table=self.table.with_columns(columns))

    def get_annotations(self, kind: RowAnnotation, table: JoinedTable) -> TextArray:
        """Return the annotation or "" for each row of `table`, which includes this source."""
        if kind not in self.row_annotations:
            return np.full(len(table), "", object)
        return np.append(self.row_annotations[kind], "")[table.row_indices[self.name]]


class Dialect:
    """The hooks that `search.cohort.sources` calls, in this order, on every registered dialect.

    A dialect overrides those that it needs, and returns tables of other dialects unchanged.
    """

    marker_columns: tuple[str, ...] = ()  # identify the dialect, so a model's input must keep them
    subject_id_patterns: tuple[str, ...] = ()  # group 1 is certainly the subject within a row id
    applies_to_frames = True  # whether it acts on a DataFrame that is passed to a model

    def reshape(self, raw: RawTable, name: str, required_columns: Collection[str]) -> RawTable:
        """Return `raw` with one row per scan, and `required_columns` still present."""
        return raw

    def recognize_header(self, header: str) -> NamedRegion | None:
        """Return the standard name and region of a header that only this dialect uses."""
        return None

    def prepare_source(self, source: SourceTable, log: ExclusionLog) -> SourceTable:
        """Return `source` after the steps that depend on no other table."""
        return source

    def prepare_study(
        self, sources: list[SourceTable], data: DataConfig, log: ExclusionLog
    ) -> list[SourceTable]:
        """Return `sources` after the steps that depend on all tables of the study."""
        return sources

    def decode_table(self, table: JoinedTable, name: str) -> JoinedTable:
        """Decode a model's input as the `prepare` hooks would, but keep every row."""
        return table

    def may_need_decoding(self, table: JoinedTable) -> bool:
        """Return whether, judging by the headers, `reshape` or `decode_table` may change cells."""
        return False


def stack_sources(sources: Sequence[SourceTable]) -> SourceTable:
    """Concatenate the rows of `sources`, and annotate each row with its file."""
    name = " + ".join(source.name for source in sources)
    tables = [source.table for source in sources]
    row_counts = list(map(len, tables))
    n_rows = sum(row_counts)
    check_table_shape(name, n_rows, len(tables[0].columns))
    columns = {}
    for column_name in dict.fromkeys(key for table in tables for key in table.columns):
        occurrences = zip_longest(*(table.columns.get(column_name, ()) for table in tables))
        columns[column_name] = tuple(_stack_column(name, tables, parts) for parts in occurrences)
    annotations = {
        kind: np.concatenate([source.get_annotations(kind, source.table) for source in sources])
        for kind in RowAnnotation
    }
    files = annotations[RowAnnotation.FILE]
    source_names = np.repeat(np.array([source.name for source in sources], object), row_counts)
    return replace(
        sources[0],
        name=name,
        table=JoinedTable.from_columns(columns, {name: np.arange(n_rows)}, tables[0].missing_codes),
        shape=(sum(source.shape[0] for source in sources), len(columns)),
        uses_later_scans=any(source.uses_later_scans for source in sources),
        row_annotations=annotations
        | {RowAnnotation.FILE: np.where(files == "", source_names, files)},
    )


def _stack_column(
    name: str, tables: Sequence[JoinedTable], parts: Sequence[Column | None]
) -> Column:
    """Concatenate one column. `parts` has None for each table that lacks it."""
    present = [part for part in parts if part]
    decimal_marks = {part.decimal for part in present if not part.is_numeric} - {None}
    if len(decimal_marks) > 1:
        raise StudyError(f"{name} use different decimal marks. Save them with the same mark.")
    decimal = next(iter(decimal_marks), None)
    is_numeric = all(part.is_numeric for part in present)

    def get_cells(table: JoinedTable, part: Column | None) -> CellArray:
        if is_numeric:
            return table.get_typed_cells(part) if part else np.full(len(table), np.nan)
        if part is None:
            return pa.chunked_array([pa.nulls(len(table), "string")])
        text = table.get_text_cells(part)
        return pc.replace_substring(text, ".", decimal or ".") if part.is_numeric else text

    pieces: list = list(map(get_cells, tables, parts, strict=True))
    if is_numeric:
        cells = np.concatenate(pieces)
    else:
        cells = pa.chunked_array([chunk for text in pieces for chunk in text.chunks], pa.string())
    template = max(reversed(present), key=lambda part: part.region is not None)
    return template._replace(table_name=name, cells=cells, decimal=decimal)
