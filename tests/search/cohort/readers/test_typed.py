import struct

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import scipy.io

from search.cohort.columns import cast_to_text
from search.cohort.readers.files import read_raw_table
from search.config.data import TableConfig
from search.config.messages import StudyError

R_INTEGER_NA = -(2**31)
R_DOUBLE_NA = np.array([0x7FF00000000007A2]).view(float)


def serialize_r(values, **attributes):
    """Serialize an array, or a list of strings or serialized objects, in R's XDR format."""
    if isinstance(values, np.ndarray):
        code, dtype = (14, ">f8") if values.dtype == float else (13, ">i4")
        body = values.astype(dtype).tobytes()
    elif isinstance(values[0], str):
        code, body = 16, b"".join(map(serialize_r_string, values))
    else:
        code, body = 19, b"".join(values)
    for name, value in attributes.items():
        body += struct.pack(">2i", 0x402, 1) + serialize_r_string(name.rstrip("_"))
        body += value if isinstance(value, bytes) else serialize_r(value)
    flags = code | (0x200 if attributes else 0) | (0x100 if "class_" in attributes else 0)
    return struct.pack(">2i", flags, len(values)) + body + struct.pack(">i", 254) * bool(attributes)


def serialize_r_string(text):
    return struct.pack(">2i", 0x8009, len(text.encode())) + text.encode()


def write_rds(path, columns):
    names, vectors = map(list, zip(*columns, strict=True))
    row_names = {"row.names": np.array([R_INTEGER_NA, -3])}
    frame = serialize_r(vectors, names=names, class_=["data.frame"], **row_names)
    path.write_bytes(b"X\n" + struct.pack(">3i", 2, 0x40000, 0x20300) + frame)
    return path


def read_cells(path, **options):
    raw = read_raw_table(TableConfig(path=path, **options), path.name)
    cells = (cast_to_text(column).to_pylist() for column in raw.columns)
    return list(zip(raw.headers, cells, strict=True)), raw.value_labels


@pytest.mark.filterwarnings("error")
def test_r_vectors_are_decoded(tmp_path):
    integers = np.array([7, -(2**63), 2**60 + 1])
    columns = [
        ("x", serialize_r(np.r_[1.5, R_DOUBLE_NA, 3])),
        ("x", serialize_r(np.array([4, 5, R_INTEGER_NA]))),
        ("big", serialize_r(integers.view(float), class_=["integer64"])),
        ("day", serialize_r(np.array([R_INTEGER_NA, 1, 365]), class_=["IDate", "Date"])),
        ("sex", serialize_r(np.array([2, R_INTEGER_NA, 1]), levels=["F", "M"], class_=["factor"])),
        ("fa", serialize_r(np.arange(6.0), dim=np.array([3, 2]))),
    ]
    assert read_cells(write_rds(tmp_path / "table.rds", columns))[0] == [
        ("x", ["1.5", None, "3"]),
        ("x", ["4", "5", None]),
        ("big", ["7", None, str(2**60 + 1)]),
        ("day", [None, "1970-01-02", "1971-01-01"]),
        ("sex", ["M", None, "F"]),
        ("fa.1", ["0", "1", "2"]),
        ("fa.2", ["3", "4", "5"]),
    ]


def test_labelled_r_vectors_equal_spss(tmp_path):
    frame = pd.DataFrame({"dx": [1.0, 0, 1], "years": [12.0, 99, 98], "score": [-4.0, 5, 6]})
    labels = {"dx": {0: "AD", 1: "CN"}, "years": {98: "Refused", 99: "Unknown"}}
    missing = {"years": [99], "score": [{"lo": -9, "hi": -1}]}
    path = tmp_path / "table.sav"
    pyreadstat.write_sav(frame, path, variable_value_labels=labels, missing_ranges=missing)
    attributes = {
        "dx": {},
        "years": {"na_values": np.array([99.0])},
        "score": {"na_range": np.array([-9.0, -1])},
    }
    for name, codes in labels.items():
        values = np.array(list(codes), float)
        attributes[name]["labels"] = serialize_r(values, names=list(codes.values()))
    columns = [
        (name, serialize_r(frame[name].to_numpy(), class_=["haven_labelled"], **attributes[name]))
        for name in frame
    ]
    assert read_cells(write_rds(tmp_path / "table.rds", columns)) == read_cells(path)


@pytest.mark.parametrize(("top", "left"), [(0, 0), (3, 2)])
def test_workbook_with_merged_cells_and_a_hidden_sheet(top, left, tmp_path):
    rows = [
        ["id", "Caudate", None, "Putamen", None],
        [None, "Left", "Right", "Left", "Right"],
        ["P1", 1, 2, 3, 4],
        [None, 5, 6, 7, "#REF!"],
    ]
    book = openpyxl.Workbook()
    for row, column in np.ndindex(4, 5):
        book.active.cell(top + row + 1, left + column + 1, rows[row][column])
    for first_row, first_column, last_row, last_column in [(1, 2, 1, 3), (3, 1, 4, 1)]:
        book.active.merge_cells(
            None, top + first_row, left + first_column, top + last_row, left + last_column
        )
    hidden = book.create_sheet("lookups")
    hidden.sheet_state = "hidden"
    hidden.append(["code", "meaning"])
    hidden.append([1, "CN"])
    book.save(path := tmp_path / "book.xlsx")
    assert read_cells(path)[0] == [
        ("id", ["P1", "P1"]),
        ("Caudate_Left", ["1", "5"]),
        ("Caudate_Right", ["2", "6"]),
        ("Putamen_Left", ["3", "7"]),
        ("Putamen_Right", ["4", "#REF!"]),
    ]
    assert read_cells(path, sheet="lookups")[0] == [("code", ["1"]), ("meaning", ["CN"])]


@pytest.mark.parametrize(
    ("text", "headers"),
    [
        ("id,a,a,b,b\n,L,R,L,R\n", ["id", "a_L", "a_R", "b_L", "b_R"]),
        (",L,,R,\nid,a,b,a,b\n", ["id", "L_a", "L_b", "R_a", "R_b"]),
        ("Title,,,,\nid,a,b,a,b\n", ["id", "a", "b", "a", "b"]),
        ("id,a,b,c,\nP0,NA,NA,NA,late\n", ["id", "a", "b", "c", ""]),
        ("id,a,b,c,\nPa,yes,yes,no,late\nPb,no,yes,no,\n", ["id", "a", "b", "c", ""]),
    ],
)
def test_two_header_rows_are_joined_only_if_names_repeat(text, headers, save_table):
    columns, _ = read_cells(save_table(text + "P1,1,2,3,4\nP2,5,6,7,8\n"))
    assert [header for header, _ in columns] == headers


def test_unsupported_format_and_option_are_named(tmp_path):
    scipy.io.savemat(tmp_path / "table.mat", {"X": np.eye(3)})
    with pytest.raises(StudyError, match="is a MATLAB file"):
        read_cells(tmp_path / "table.mat")
    pyreadstat.write_por(pd.DataFrame({"X": [1.0]}), tmp_path / "table.por")
    with pytest.raises(StudyError, match="Remove the table's `encoding`"):
        read_cells(tmp_path / "table.por", encoding="latin1")
