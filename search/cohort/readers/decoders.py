"""Decode binary formats, as a script in a child process whose address space is limited.

Compression, shared strings and sparse ranges let a small file expand without bound, and the native
libraries abort when an allocation fails. For a fast start, this script imports only one library.
"""

import contextlib
import importlib
import pickle
import resource
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import psutil

OUT_OF_MEMORY_STATUS = 3
type DecodedColumn = tuple[str, Any, Mapping[float | str, str]]  # header, cells, value labels


def decode_parquet(path: str) -> Any:
    """Return an Arrow table, with dictionary columns expanded and nested ones as text."""
    import pyarrow as pa
    import pyarrow.parquet

    def expand_column(cells: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        if pa.types.is_nested(cells.type):
            return pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()])
        return cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells

    table = pyarrow.parquet.ParquetFile(path, pre_buffer=False).read(use_threads=False)
    return pa.table(list(map(expand_column, table.columns)), names=table.column_names)


def decode_workbook(path: str, requested: str | None) -> dict[str, list[list[object]]]:
    """Return each worksheet's rows; empty unless it is `requested` or, by default, visible."""
    import python_calamine as calamine

    with open(path, "rb") as stream:  # noqa: PTH123
        workbook = calamine.CalamineWorkbook.from_filelike(stream)
    sheets: dict[str, list[list[object]]] = {title: [] for title in workbook.sheet_names}
    for metadata in workbook.sheets_metadata:
        is_visible = metadata.visible == calamine.SheetVisibleEnum.Visible
        if not (is_visible if requested is None else metadata.name == requested):
            continue
        try:
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
            merged_ranges = sheet.merged_cell_ranges
        except calamine.MergedCellsNotSupported:  # OpenDocument
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            merged_ranges = []
        rows = sheets[metadata.name] = [
            [cell.value if isinstance(cell, calamine.CellError) else cell for cell in row]
            for row in sheet.iter_rows(preserve_errors=True)
        ]
        # `iter_rows` starts at the first row of the sheet, and at its first non-empty column.
        first_column = sheet.start[1] if sheet.start else 0
        for (top, left), (bottom, _) in merged_ranges:
            if 0 <= (column := left - first_column) < sheet.width:
                for row in rows[top + 1 : bottom + 1]:
                    row[column] = rows[top][column]
        del rows[: sheet.start[0] if sheet.start else 0]
    return sheets


def decode_readstat(
    path: str, reader: str, encoding: str | None, row_limit: int
) -> dict[str, list[DecodedColumn]]:
    """Return the only table of an SPSS, Stata or SAS file, read by pyreadstat's `reader`."""
    import pyreadstat

    read = getattr(pyreadstat, reader)
    options = {"encoding": encoding} if encoding else {}
    columns, metadata = read(path, output_format="dict", row_limit=row_limit, **options)
    labels = metadata.variable_value_labels
    return {"": [(header, cells, labels.get(header, {})) for header, cells in columns.items()]}


def decode_r(path: str, encoding: str | None) -> dict[str, list[DecodedColumn]]:
    """Return the columns of each data frame in an R file, by the frame's name."""
    import rdata

    # Whole frames are not converted by rdata, which drops columns whose names repeat.
    convert = rdata.conversion.SimpleConverter({}, default_encoding=encoding or "utf-8").convert
    root: Any = rdata.parser.parse_file(path).object
    objects = {"": root}
    while root.info.type.name == "LIST":  # a workspace is a linked list
        objects[str(convert(root.tag))], root = root.value
    if root.info.type.name == "VEC" and not _is_r_frame(root, convert):
        names = _get_r_attributes(root, convert).get("names", ())
        objects |= zip(map(str, names), root.value, strict=False)
    frames = {}
    for name, node in objects.items():
        if _is_r_frame(node, convert):
            frames[name] = list(_decode_r_columns("", node, convert))
            row_names = _get_r_attributes(node, convert)["row.names"].tolist()
            is_default = row_names == list(map(str, range(1, len(row_names) + 1)))
            if not is_default and isinstance(row_names[0], str):
                frames[name].insert(0, ("", row_names, {}))
    return frames


def _get_r_attributes(node: Any, convert: Callable[[Any], Any]) -> dict[str, Any]:
    return convert(node.attributes) if node.attributes else {}


def _is_r_frame(node: Any, convert: Callable[[Any], Any]) -> bool:
    is_list = node.info.type.name == "VEC"
    return is_list and "data.frame" in _get_r_attributes(node, convert).get("class", ())


def _decode_r_columns(
    header: str, node: Any, convert: Callable[[Any], Any]
) -> Iterator[DecodedColumn]:
    """Yield the columns of a vector, matrix or data frame, named as R's `write.csv` does."""
    import numpy as np

    attributes = _get_r_attributes(node, convert)
    classes = set(attributes.get("class", ()))
    if "data.frame" in classes:
        for name, child in zip(attributes.get("names", ()), node.value, strict=True):
            yield from _decode_r_columns(f"{header}.{name}" if header else name, child, convert)
        return
    cells: Any
    if node.info.type.name == "STR":
        cells = np.array(list(map(convert, node.value)), object)
        if any(isinstance(cell, bytes) for cell in cells):
            raise UnicodeError(f"column '{header}' has text in another encoding")
    elif node.info.type.name == "VEC":
        cells = np.array([str(np.squeeze(convert(item))) for item in node.value], object)
        cells[cells == "None"] = None
    elif node.info.type.name in ("LGL", "CPLX"):
        cells = np.array(node.value.tolist(), object)
    elif "integer64" in classes:  # the bits of an int64 in a double; the minimum is NA
        cells = np.array(np.ma.masked_equal(node.value.view(np.int64), -(2**63)).tolist(), object)
    else:
        cells = np.ma.filled(node.value.astype(float), np.nan)
        cells[np.isnan(cells)] = np.nan  # R's NA is a signalling NaN, for which NumPy warns
    # haven keeps the user-defined missing values of SPSS, which pyreadstat masks.
    if "na_values" in attributes:
        cells[np.isin(cells, attributes["na_values"])] = np.nan
    if (bounds := attributes.get("na_range")) is not None:
        cells[(cells >= bounds[0]) & (cells <= bounds[1])] = np.nan
    if "factor" in classes:
        levels = np.array([None, *attributes["levels"].tolist()], object)
        cells = levels[np.nan_to_num(cells).astype(int)]
    elif classes & {"Date", "POSIXct"}:
        cells = (cells * (86_400 if "Date" in classes else 1)).astype("datetime64[s]")
    labels = {}
    codes: Any = attributes.get("labels")
    if hasattr(codes, "dim_0"):  # a named vector
        labels = dict(zip(codes.values.tolist(), codes.dim_0.values.tolist(), strict=True))
    shape = attributes.get("dim", [len(cells)])
    columns = cells.reshape(int(np.prod(shape[1:])), shape[0])
    dimnames = attributes.get("dimnames", [None])
    names = list(dimnames.values() if isinstance(dimnames, dict) else dimnames)[-1]
    if names is None or len(shape) != 2:
        names = range(1, len(columns) + 1)
    for name, column in zip(names, columns, strict=True):
        yield f"{header}.{name}" if len(columns) > 1 else str(header), column, labels


class Decoder(NamedTuple):
    library: str
    decode: Callable[..., Any]


DECODERS = {
    "parquet": Decoder("pyarrow.parquet", decode_parquet),
    "workbook": Decoder("python_calamine", decode_workbook),
    "readstat": Decoder("pyreadstat", decode_readstat),
    "r": Decoder("rdata", decode_r),
}


def main() -> None:
    """Unpickle (key of DECODERS, max_bytes, arguments); pickle (result, error message)."""
    key, max_bytes, arguments = pickle.load(sys.stdin.buffer)
    importlib.import_module(DECODERS[key].library)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    inherited, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + max_bytes
    if inherited == resource.RLIM_INFINITY or limit < inherited:
        with contextlib.suppress(ValueError):  # macOS may reject the limit
            resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))
    try:
        pickle.dump((DECODERS[key].decode(*arguments), None), sys.stdout.buffer)
    except MemoryError:
        sys.exit(OUT_OF_MEMORY_STATUS)
    except Exception as error:  # these libraries raise arbitrary exceptions for a corrupt file
        pickle.dump((None, str(error) or type(error).__name__), sys.stdout.buffer)


if __name__ == "__main__":
    main()
