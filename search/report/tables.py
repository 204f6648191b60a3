"""The data of the report's tables. Cells hold plain text, which the templates escape."""

import csv
import io
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from search.storage.files import FORMULA_PATTERN
from search.wording.formatting import MISSING_MARK, SYNTHETIC_MARK


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""  # CSS classes
    span: int = 1
    superscript: str = ""  # explained in the table's note
    anchor: str = ""  # of the section that the cell links to


@dataclass(frozen=True)
class Row:
    cells: Sequence[Cell | str]
    style: str = ""  # CSS classes


@dataclass(frozen=True)
class ReportTable:
    header: Sequence[Cell | str]
    rows: Sequence[Row]
    n_label_columns: int = 1  # leading columns that hold text, and are aligned left
    group_header: Sequence[Cell | str] = ()  # above `header`, spanning groups of columns


# A row's cells by heading. In a pair of headings, the first names a group of columns.
type NamedCells = dict[str | tuple[str, str], Cell | str]


def build_table(
    records: Sequence[NamedCells], n_label_columns: int = 1, styles: Sequence[str] = ()
) -> ReportTable | None:
    """Return a table without the columns that are entirely missing, or None if it has no rows.

    `styles` has the CSS classes of each row.
    """
    if not records:
        return None
    keys = [
        key
        for key in dict.fromkeys(key for record in records for key in record)
        if any(_get_text(record.get(key, MISSING_MARK)) != MISSING_MARK for record in records)
    ]
    groups, header = zip(*(k if isinstance(k, tuple) else ("", k) for k in keys), strict=True)
    group_header = [Cell(name, span=len(list(columns))) for name, columns in groupby(groups)]
    rows = [
        Row([record.get(key, MISSING_MARK) for key in keys], style)
        for record, style in zip(records, styles or [""] * len(records), strict=True)
    ]
    return ReportTable(header, rows, n_label_columns, group_header if any(groups) else ())


def group_cells(group: str, cells: Mapping[str, Cell | str]) -> NamedCells:
    """Return `cells` under the shared heading `group`."""
    return {(group, heading): cell for heading, cell in cells.items()}


def encode_csv_url(table: ReportTable, synthetic: bool) -> str:
    """Return a data URL with `table` as CSV, as it is displayed."""
    rows = [table.group_header, table.header, *(row.cells for row in table.rows)]
    if synthetic:
        rows.append([SYNTHETIC_MARK])
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [field for cell in row for field in _to_csv_fields(cell)] for row in rows if row
    )
    return f"data:text/csv;base64,{b64encode(buffer.getvalue().encode('utf-8-sig')).decode()}"


def _to_csv_fields(cell: Cell | str) -> list[str]:
    """Return fields in which a spreadsheet parses negative numbers, and evaluates no formula."""
    text = re.sub(r"^−(?=[0-9.]+$)", "-", _get_text(cell).replace("\r", "\n"))
    if re.match(FORMULA_PATTERN, text):
        text = f"'{text}"
    return [text] if isinstance(cell, str) else [text, *[""] * (cell.span - 1)]


def _get_text(cell: Cell | str) -> str:
    return cell if isinstance(cell, str) else cell.text
