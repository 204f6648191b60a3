"""Small files that expand beyond the limits, read under a 2 GB limit on address space."""

import gzip
import io
import struct
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

N_ROWS = 200_000
LONG_TEXT = "x" * 32_000
SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
from search.cohort import load_cohort
from search.config.data import DataConfig
from search.config.messages import StudyError
for path in sys.argv[1:]:
    try:
        print(path, len(load_cohort(DataConfig(tables=path, label="group")).ids))
    except StudyError as error:
        print(error)
"""


def write_workbook(path, rows, merged=""):
    """Write the XML `rows` with no <dimension>, and LONG_TEXT as the only shared string."""
    openpyxl.Workbook().save(template := io.BytesIO())
    members = {
        "xl/sharedStrings.xml": f"<sst><si><t>{LONG_TEXT}</t></si></sst>",
        "xl/worksheets/sheet1.xml": f"<worksheet><sheetData>{rows}</sheetData>{merged}</worksheet>",
    }
    with zipfile.ZipFile(template) as source, zipfile.ZipFile(path, "w", 8) as archive:
        for name in {*source.namelist(), *members}:
            archive.writestr(name, members.get(name) or source.read(name))


def write_expanding_files(directory):
    cell = '<c t="s"><v>0</v></c>'
    write_workbook(directory / "shared.xlsx", f"<row>{cell * 2}</row>" * (N_ROWS // 2))
    corners = f'<row r="1">{cell}</row><row r="{N_ROWS}"><c r="{{}}{N_ROWS}"><v>1</v></c></row>'
    write_workbook(directory / "sparse.xlsx", corners.format("XFD"))
    merged = f'<mergeCells><mergeCell ref="A1:A{N_ROWS}"/></mergeCells>'
    write_workbook(directory / "merged.xlsx", corners.format("B"), merged)

    column = pa.DictionaryArray.from_arrays(np.zeros(N_ROWS, np.int32), [LONG_TEXT])
    pq.write_table(pa.table({"x": column}), directory / "dictionary.parquet")
    pq.write_table(pa.table({"x": column}), directory / "plain.parquet", store_schema=False)

    header = b"X\n" + struct.pack(">5i", 2, 0x40000, 0x20300, 14, 250_000_000)
    zeros = gzip.compress(header) + gzip.compress(bytes(40_000_000), 6) * 50
    (directory / "zeros.rds").write_bytes(zeros)

    codes = pd.DataFrame({"x": np.ones(N_ROWS, np.int8)})
    codes.to_stata(directory / "labels.dta", value_labels={"x": {1: LONG_TEXT[:30_000]}})
    texts = pd.DataFrame({"x": ["marker"] * 1000})
    texts.to_stata(stream := io.BytesIO(), version=117, convert_strl=["x"])
    short, long = (struct.pack("<I", len(s) + 1) + s for s in (b"marker", b"x" * 2_500_000))
    (directory / "strl.dta").write_bytes(stream.getvalue().replace(short, long))

    line = gzip.compress((b"1" + b"|" * 2000 + b"\n") * 1000)
    (directory / "bars.csv.gz").write_bytes(gzip.compress(b"a|" * 2000 + b"b\n") + line * 70)
    return sorted(directory.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
def test_expanding_files_are_refused_and_a_valid_file_is_read(subject_table, tmp_path):
    paths = write_expanding_files(tmp_path)
    subject_table.to_parquet(valid := tmp_path / "valid.parquet")
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *paths, valid], text=True)
    *errors, last_line = output.splitlines()
    for path, error in zip(paths, errors, strict=True):
        assert error.startswith(path.name)
        assert "limit" in error
    assert last_line == f"{valid} 40"
