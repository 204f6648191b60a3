"""Resolve the paths in `tables`, and dispatch each to the reader of its format."""

import csv
import glob
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import pyarrow as pa

from search.cohort.readers import typed
from search.cohort.readers.delimited import read_delimited
from search.cohort.readers.freesurfer import read_subject_directories
from search.cohort.readers.raw_table import (
    RawTable,
    check_table_shape,
    check_table_size,
    get_decoding_limit,
)
from search.config.data import MAX_TABLES, TableConfig
from search.config.messages import StudyError

_READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error, csv.Error, pa.ArrowException)
_PARQUET_SIGNATURE = b"PAR1"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_UNSUPPORTED_SIGNATURES = {
    b"MATLAB 5.0": "MATLAB", b"MATLAB 7.3": "MATLAB", b"\x93NUMPY": "NumPy", b"\x89HDF": "HDF5",
    b"ARROW1": "Feather", b"\x80\x04\x95": "pickle", b"\x80\x05\x95": "pickle",
}  # fmt: skip


def find_matching_paths(path: Path) -> list[Path]:
    """Return `path` if it exists, or else the sorted matches of it as a glob pattern."""
    if path.exists():
        return [path]
    # Existing directories are taken literally, as their names may contain brackets.
    root = next(parent for parent in path.absolute().parents if parent.is_dir())
    pattern = str(path.absolute().relative_to(root))
    matches = sorted(root / match for match in glob.glob(pattern, root_dir=root))  # noqa: PTH207
    if not matches:
        raise StudyError(
            f"There is no file {path}. Check its name; in a study file, paths are relative to "
            "that file."
        )
    return matches


def expand_table_patterns(tables: Sequence[TableConfig]) -> tuple[TableConfig, ...]:
    """Return one table per matching file. A pattern of subject directories stays one table."""
    expanded = []
    for table in tables:
        paths = find_matching_paths(table.path) if table.path else []
        if not paths or any(path.is_dir() for path in paths):
            expanded.append(table)
        else:
            expanded += [table.model_copy(update={"path": path}) for path in paths]
    if len(expanded) > MAX_TABLES:
        raise StudyError(
            f"`tables` matches {len(expanded):,} files, and the limit is {MAX_TABLES}. Combine "
            "them into fewer tables."
        )
    return tuple(expanded)


def read_raw_table(table: TableConfig, name: str) -> RawTable:
    """Read a DataFrame, a file or subject directories. Errors call the table `name`."""
    if table.path is None:
        check_table_shape(name, *table.frame.shape)
        return typed.read_frame(table.frame, table.decimal)
    try:
        if directories := [path for path in find_matching_paths(table.path) if path.is_dir()]:
            return read_subject_directories(directories, name)
        if not table.path.is_file():
            raise StudyError(f"{name} is not a regular file. Save the table to a file first.")
        read = _read_archive if table.path.suffix.lower() == ".zip" else _read_file
        return read(table.path, table, name)
    except MemoryError:
        raise StudyError(
            f"{name} expands to more than fits in memory: the limit is "
            f"{get_decoding_limit(table.path) // 10**6:,} MB for a binary file of its size, or "
            "less if this process has less. Save only the rows and columns that the study needs, "
            "as CSV."
        ) from None
    except _READ_ERRORS as error:
        raise StudyError(
            f"{name} could not be read: {error}. Check that it is complete and readable, or export "
            "it again."
        ) from None


def _read_file(path: Path, table: TableConfig, name: str) -> RawTable:
    if path.suffix.lower() in typed.STATISTICAL_SUFFIXES:
        return typed.read_statistical(path, name, table)
    with path.open("rb") as stream:
        signature = stream.read(64)
    for prefix, format_name in _UNSUPPORTED_SIGNATURES.items():
        is_npz = format_name == "NumPy" and path.suffix.lower() == ".npz"
        if is_npz or signature.startswith(prefix):
            raise StudyError(
                f"{name} is a {format_name} file, which is not a supported format. Export one "
                "table with a header row, as CSV or Parquet."
            )
    if signature.startswith(_PARQUET_SIGNATURE):
        return typed.read_parquet(path, name, table.decimal)
    if signature.startswith(_WORKBOOK_SIGNATURES):
        return typed.read_workbook(path, name, table.sheet, table.decimal)
    return read_delimited(path, name, table.encoding, table.decimal)


def _read_archive(path: Path, table: TableConfig, name: str) -> RawTable:
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as directory:
        members = [info.filename for info in archive.infolist() if not info.is_dir()]
        # macOS adds hidden files to archives.
        members = [member for member in members if not PurePosixPath(member).name.startswith(".")]
        requested = None
        # With a single member, `sheet` may instead name a worksheet within it.
        if len(members) > 1 or table.sheet in members:
            requested, table = table.sheet, table.model_copy(update={"sheet": None})
        member = typed.select_member(members, name, requested, "file")
        check_table_size(name, archive.getinfo(member).file_size)
        try:
            extracted = archive.extract(member, directory)
        except RuntimeError as error:  # encryption, or an unsupported compression method
            raise StudyError(f"{name} could not be extracted: {error}. Extract it first.") from None
        return _read_file(Path(extracted), table, name)
