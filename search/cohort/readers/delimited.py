"""Read delimited text, decompressing it according to the file's suffix."""

import csv
import io
from collections import Counter
from pathlib import Path

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from search.cohort.columns import infer_decimal_mark
from search.cohort.readers.raw_table import (
    N_HEAD_ROWS,
    RawTable,
    check_table_shape,
    check_table_size,
    find_headers,
    sample_cells,
)
from search.config.messages import StudyError

_FORMATS = {"\t": "TSV", ";": "CSV with semicolons", "|": "text with bars", ",": "CSV"}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_CHUNK_BYTES = 1 << 24


def read_delimited(path: Path, name: str, encoding: str | None, decimal: str | None) -> RawTable:
    """Read every cell as text. The separator is inferred, as are options that are None."""
    n_lines = _check_limits(path, name)
    with pa.input_stream(path) as stream:
        content = _convert_to_utf8(stream.read(), name, encoding)
    lines = _read_head_lines(content)
    separator = _infer_separator(lines, name)
    if separator == " ":
        content = b"\n".join(b" ".join(line.split()) for line in content.splitlines())
        lines = _read_head_lines(content)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line_numbers = zip(*((row, reader.line_num) for row in reader), strict=True)
    header_index, headers = find_headers(name, rows)
    headers = _align_headers(headers, rows[header_index + 1 :])
    check_table_shape(name, n_lines - N_HEAD_ROWS, len(headers))
    n_header_lines = line_numbers[header_index]
    offset = len("".join(lines[:n_header_lines]).encode())
    if separator == "," and _has_space_before_quote(content):
        content, offset = _strip_spaces_before_quotes(content[offset:]), 0
    columns, skipped = _parse_body(content, offset, separator, len(headers), name, n_header_lines)
    decimal = decimal or _infer_decimal(columns, separator, name)
    return RawTable(_FORMATS.get(separator, "text with spaces"), headers, columns, decimal, skipped)


def _check_limits(path: Path, name: str) -> int:
    """Return the line count. The file is read in chunks, so an oversized one is never loaded."""
    check_table_size(name, path.stat().st_size)
    n_bytes = n_lines = n_columns = 0
    with pa.input_stream(path) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            if n_bytes == 0:
                head = chunk.split(b"\n" if b"\n" in chunk else b"\r", 10)[:10]
                # Commas come last, as they may be decimal marks.
                middle_line = head[len(head) // 2]
                separator = next((s for s in (b"\t", b";", b"|") if s in middle_line), b",")
                n_columns = 1 + max(line.count(separator) for line in head)
            n_bytes += len(chunk)
            n_newlines = int(np.count_nonzero(np.frombuffer(chunk, "u1") == ord("\n")))
            n_line_ends = n_newlines or chunk.count(b"\r")
            n_lines += n_line_ends
            check_table_size(name, n_bytes)
            check_table_shape(name, n_lines - N_HEAD_ROWS, n_columns)
            if n_line_ends == 0 and len(chunk) == _CHUNK_BYTES:
                raise StudyError(
                    f"{name} has a line that exceeds the limit of {_CHUNK_BYTES >> 20} MB. Check "
                    "that it is a table, or save it as Parquet."
                )
    return n_lines


def _convert_to_utf8(content: bytes, name: str, encoding: str | None) -> bytes:
    if not content or content.isspace():
        raise StudyError(f"{name} is empty. Export it again.")
    if encoding is None and content.isascii() and b"\0" not in content[:80]:
        return content  # decoding would copy a large file
    # With a sample of one character, the library takes the first encoding that decodes the file.
    # With more, it scores the text as prose, and prefers Windows-1252 for some valid UTF-8.
    match = charset_normalizer.from_bytes(
        content,
        cp_isolation=[encoding] if encoding else _ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=100,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match)[:20]:
        raise StudyError(
            f"{name} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, nor an Excel "
            "or Parquet file. Save it as CSV in UTF-8 or, if it is compressed, end its name in "
            ".gz, .bz2 or .zip.",
            "For another encoding, set this table's `encoding`.",
        )
    return content if match.encoding == "utf_8" and not match.bom else str(match).encode()


def _read_head_lines(content: bytes) -> list[str]:
    """Return up to N_HEAD_ROWS complete lines; fewer if they are very long."""
    for n_bytes in (1 << 16, 1 << 18, 1 << 20, 1 << 22, _CHUNK_BYTES):
        lines = content[:n_bytes].splitlines(keepends=True)
        if n_bytes >= len(content):
            break
        lines = lines[:-1]
        if len(lines) >= N_HEAD_ROWS or sum(len(line) > 1000 for line in lines) >= 4:
            break
    return [line.decode() for line in lines[:N_HEAD_ROWS]]


def _infer_separator(lines: list[str], name: str) -> str:
    """Return the separator that splits the most lines into the same number of cells."""
    lines = [line.strip(" \r\n") + "\n" for line in lines if line.strip() and line[0] != "#"]

    def count_consistent_lines(separator: str) -> int:
        try:
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        except csv.Error:  # with the wrong separator, a line exceeds the limit on cell size
            return 0
        widths = Counter(len(row) for row in rows if len(row) > 1)
        # The header may have one cell more or fewer than the body.
        return max((widths[n - 1] + widths[n] + widths[n + 1] for n in widths), default=0)

    scores = {separator: count_consistent_lines(separator) for separator in _FORMATS}
    best_score = max(scores.values())
    if 2 * best_score < len(lines) and count_consistent_lines(" ") > best_score:
        return " "
    if best_score == 0:
        raise StudyError(
            f"{name} has only one column. Save it with commas, tabs or semicolons between "
            "columns, and without quotes around whole lines."
        )
    # Prefer the less common separators: commas also occur in titles and as decimal marks.
    return next(separator for separator, score in scores.items() if score >= 0.75 * best_score)


def _align_headers(headers: list[str], body: tuple[list[str], ...]) -> list[str]:
    """Pad or trim `headers` for trailing separators, and for R's row names, which have none."""
    widths = Counter(len(row) for row in body if len(row) > 1)
    if not widths:
        return headers
    width = widths.most_common(1)[0][0]
    if width == len(headers) + 1:
        has_trailing_separator = not any(row[-1].strip() for row in body if len(row) == width)
        return [*headers, ""] if has_trailing_separator else ["", *headers]
    return headers if "".join(headers[width:]).strip() else headers[:width]


def _has_space_before_quote(content: bytes) -> bool:
    # A search for one byte is much faster than for three, and most numeric tables have no space.
    first_space = content.find(b" ", 0, _CHUNK_BYTES)
    return first_space > 0 and content.find(b', "', first_space - 1, _CHUNK_BYTES) >= 0


def _strip_spaces_before_quotes(content: bytes) -> bytes:
    """Rewrite the CSV, as Arrow does not recognize a quote that follows a space."""
    output = io.StringIO()
    lines = io.StringIO(content.decode(), newline="")
    csv.writer(output).writerows(csv.reader(lines, skipinitialspace=True))
    return output.getvalue().encode()


def _parse_body(
    content: bytes, offset: int, separator: str, n_columns: int, name: str, n_header_lines: int
) -> tuple[list[pa.ChunkedArray], tuple[tuple[str, str], ...]]:
    """Return the text columns of `content[offset:]`, and (line, reason) for each skipped line."""
    if not content[offset : offset + (1 << 20)].strip():
        raise StudyError(f"{name} has a header but no rows. Export it again.")
    skipped: list[tuple[str, str]] = []
    invalid_rows = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f"{separator} \t\x1a\0"):
            return "skip"
        if row.text.startswith("#") or (row.actual_columns == 1 and "\n" not in row.text):
            skipped.append((row.text[:40], "a line of text, not a row of the table"))
            return "skip"
        invalid_rows.append(row)
        return "error"

    names = list(map(str, range(n_columns)))
    block_size = min(max(1 << 22, 2000 * n_columns), 1 << 28)  # cache-sized, but with many rows
    has_quotes = b'"' in content
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content)[offset:],
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=block_size),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=has_quotes,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        if not invalid_rows:
            raise
        row = invalid_rows[0]
        raise StudyError(
            f"Row {row.number + n_header_lines} of {name} has {row.actual_columns} cells, but the "
            f"header has {n_columns}: {row.text[:60]!r}. Check for an extra separator, an unclosed "
            "quote or a truncated file."
        ) from None
    columns = table.columns
    if has_quotes and table.num_rows + len(skipped) < content.count(b"\n", offset):
        _check_quotes_closed(columns, separator, name)
    return columns, tuple(skipped)


def _check_quotes_closed(columns: list[pa.ChunkedArray], separator: str, name: str) -> None:
    for cells in columns:
        for cell in cells.filter(pc.match_substring(cells, "\n")).to_pylist():
            if cell.count(separator) >= max(2, len(columns) - 1):
                raise StudyError(
                    f"An unclosed quote at {cell[:40]!r} merges rows of {name} into one cell. "
                    "Close or remove the quote."
                )


def _infer_decimal(columns: list[pa.ChunkedArray], separator: str, name: str) -> str | None:
    mark = infer_decimal_mark(sample_cells(columns))
    if separator == ";" and mark == "?.":
        raise StudyError(
            f"In {name}, the point in a number such as 1.234 could be a thousands separator.",
            "Set this table's decimal mark in a study file: {path: ..., decimal: '.'} or ','.",
        )
    if separator == ";" and mark == "?,":
        return ","  # semicolons are the separator where the comma is the decimal mark
    return mark if mark in (".", ",") else None
