import bz2
import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from search.cohort import load_cohort
from search.cohort.readers import raw_table
from search.cohort.readers.delimited import read_delimited
from search.config.data import DataConfig
from search.config.messages import StudyError


def edit_lines(table, change):
    return "\n".join(change(table.to_csv(index=False).splitlines())) + "\n"


def format_thousands(table, decimal, group):
    size = table["size"].map("{:,.1f}".format).str.translate({44: group, 46: decimal})
    return table.assign(size=size).to_csv(index=False, sep=";", decimal=decimal)


FILE_VARIANTS = {
    "tabs": lambda t: t.to_csv(index=False, sep="\t"),
    "spaces": lambda t: t.to_string(index=False),
    "decimal commas": lambda t: t.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": lambda t: t.to_csv(index=False, decimal=","),
    "thousands with points": lambda t: format_thousands(t, ",", "."),
    "thousands with commas": lambda t: format_thousands(t, ".", ","),
    "byte-order mark": lambda t: t.to_csv(index=False).encode("utf-8-sig"),
    "UTF-16": lambda t: t.to_csv(index=False, sep="\t").encode("utf-16"),
    "Windows-1252": lambda t: t.to_csv(index=False, lineterminator="\r\n").encode("cp1252"),
    "true minus": lambda t: t.to_csv(index=False).replace("-", "−"),
    "Parquet": lambda t: t.to_parquet(),
    "title": lambda t: edit_lines(t, lambda rows: ["Cohort, final; v2", "", *rows]),
    "padded title": lambda t: edit_lines(t, lambda rows: ["Cohort,,,,,,,", ",,,,,,,", *rows]),
    "empty rows": lambda t: edit_lines(t, lambda rows: [*rows[:9], "", ",,,,,,,", " ", *rows[9:]]),
    "header again": lambda t: edit_lines(t, lambda rows: [*rows[:9], rows[0], *rows[9:]]),
    "total": lambda t: edit_lines(t, lambda rows: [*rows, "Total,,,1,2,3,4,5", "Source: clinic"]),
    "stray spaces": lambda t: t.to_csv(index=False).replace(",", " , "),
    "trailing separator": lambda t: edit_lines(
        t, lambda rows: [rows[0], *(r + "," for r in rows[1:])]
    ),
    "row names of R": lambda t: t.set_axis(range(1, 41)).to_csv(index_label=False),
    "index of pandas": lambda t: t.to_csv(),
    "rows reversed": lambda t: t[::-1].to_csv(index=False),
    "label case": lambda t: t.to_csv(index=False).replace("Control", "CONTROL ", 3),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_equal_the_clean_file(
    variant, subject_table, load_tables, save_table, assert_same_cohort
):
    clean = load_tables(save_table(subject_table, "clean.csv"))
    assert clean.feature_sets == {"all": ("town", "size", "depth", "tilt", "pace", "load")}
    assert list(clean.table["size"]) == list(subject_table["size"])
    assert_same_cohort(load_tables(save_table(FILE_VARIANTS[variant](subject_table))), clean)


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2)])
def test_compressed_file_equals_the_uncompressed_table(
    suffix, library, subject_table, load_tables, save_table, assert_same_cohort
):
    compressed = library.compress(subject_table.to_csv(index=False).encode())
    assert_same_cohort(
        load_tables(save_table(compressed, f"table.csv.{suffix}")), load_tables(subject_table)
    )
    with pytest.raises(StudyError, match="could not be read"):
        load_tables(save_table(compressed[:-30], f"table.csv.{suffix}"))
    with pytest.raises(StudyError, match=r"end its name in \.gz"):
        load_tables(save_table(compressed, "table.csv"))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.text("aZ1-_?(#éüÉÅµ±°€–", min_size=1), min_size=4, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_encoding_is_detected_for_any_text(tmp_path_factory, words, encoding):
    path = tmp_path_factory.mktemp("encodings") / "table.csv"
    path.write_bytes("{},{}\n{},{}\n1,1\né,1\n".format(*words).encode(encoding))
    raw = read_delimited(path, path.name, None, None)
    assert raw.columns[0][-1].as_py() == "é"


def test_explicit_encoding_is_used(subject_table, load_tables, save_table):
    path = save_table(subject_table.replace("Malmö", "Łódź"), encoding="cp1250")
    assert set(load_tables({"path": path, "encoding": "cp1250"}).table["town"]) == {
        "Zürich",
        "Łódź",
    }


def test_encoding_is_detected_from_the_last_row(subject_table, load_tables, save_table):
    table = pd.concat([subject_table] * 50, ignore_index=True).drop(columns="id")
    table = table.assign(town=["Bern"] * 1999 + ["Zürich"], note="x" * 6000)
    cohort = load_tables(save_table(table, encoding="cp1252"))
    assert set(cohort.table["town"]) == {"Bern", "Zürich"}


def test_workbook_with_a_title_equals_the_frame(
    subject_table, load_tables, tmp_path, assert_same_cohort
):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        subject_table.to_excel(book, sheet_name="scans", index=False, startrow=2, startcol=1)
        book.sheets["scans"]["A1"] = "Our cohort"
    assert_same_cohort(load_tables(path), load_tables(subject_table))
    with pd.ExcelWriter(path, mode="a") as book:
        subject_table[:20].to_excel(book, sheet_name="old", index=False)
    with pytest.raises(StudyError, match="several sheets: scans, old"):
        load_tables(path)
    assert len(load_tables({"path": path, "sheet": "old"}).ids) == 20


def test_decimal_mark_of_text_cells_in_a_workbook_is_inferred(
    subject_table, load_tables, tmp_path, assert_same_cohort
):
    subject_table = subject_table.assign(count=(subject_table["size"] * 10).round())
    pasted = {"size": subject_table["size"].astype(str).str.replace(".", ",")}
    pasted["count"] = subject_table["count"].map("{:,.0f}".format).str.replace(",", ".")
    subject_table.assign(**pasted).to_excel(tmp_path / "book.xlsx", index=False)
    assert_same_cohort(load_tables(tmp_path / "book.xlsx"), load_tables(subject_table))


@pytest.mark.parametrize("kind", ["frame", "Parquet", "Excel"])
def test_decimal_option_applies_only_to_text_cells(kind, subject_table, load_tables, tmp_path):
    frame = subject_table[["id", "group", "depth"]].assign(x=[f"1,{n}" for n in range(201, 321, 3)])
    table = {"frame": frame} if kind == "frame" else {"path": tmp_path / "table.xlsx"}
    if kind != "frame":
        (frame.to_excel if kind == "Excel" else frame.to_parquet)(table["path"], index=False)
    with pytest.raises(StudyError, match="decimal mark"):
        load_tables(table)
    cohort = load_tables(table | {"decimal": ","})
    assert (list(cohort.table["depth"]), cohort.table["x"][0]) == (
        list(subject_table["depth"]),
        1.201,
    )


def test_frame_is_not_mutated_and_its_index_is_a_column(
    subject_table, load_tables, assert_same_cohort
):
    frame = subject_table.set_index("id").astype({"group": "category"})
    before = frame.copy()
    assert_same_cohort(load_tables(frame), load_tables(subject_table))
    pd.testing.assert_frame_equal(frame, before)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(-900, 1e30), min_size=4, max_size=12, unique=True))
def test_numbers_are_read_exactly(values):
    frame = pd.DataFrame({"group": "a", "x": values})
    for table in (frame, frame.assign(x=[repr(value) for value in values])):
        assert (
            list(
                load_cohort(
                    DataConfig(tables=table, label="group", include="x", not_missing="x=*")
                ).table["x"]
            )
            == values
        )


@pytest.mark.parametrize(
    "spelling", ["", " ", "NA", "n/a", "NaN", "NULL", "None", ".", "-", "#N/A"]
)
def test_spellings_of_missing(spelling, subject_table, load_tables, save_table, get_row_reasons):
    table = subject_table.astype(str)
    table.loc[0, "size"] = table.loc[1, "group"] = table.loc[2, "town"] = spelling
    cohort = load_tables(save_table(table))
    assert cohort.table.isna().sum().sum() == 2
    assert get_row_reasons(cohort) == {"0002": "blank label"}
    assert list(cohort.classes) == ["Control", "Patient"]


def test_none_and_minus_are_categories_next_to_their_opposites(subject_table, load_tables):
    assert set(load_tables(subject_table.assign(group=["None", "Mild"] * 20)).labels) == {
        "None",
        "Mild",
    }
    assert set(load_tables(subject_table.assign(group=["-", "+"] * 20)).labels) == {"-", "+"}


def test_category_named_none_produces_a_notice(subject_table, load_tables):
    subject_table = subject_table.assign(drug=np.repeat(["None", "SSRI"], 20))
    assert any(
        "20 cells of 'drug' hold 'None'" in notice for notice in load_tables(subject_table).notices
    )
    assert load_tables(subject_table, missing="None").notices == ()
    for options in ({"confounds": "drug"}, {"where": {"drug": {"other_than": "None"}}}):
        with pytest.raises(StudyError, match="not_missing"):
            load_tables(subject_table, **options)
    assert list(load_tables(subject_table, not_missing="none").table["drug"]) == list(
        subject_table["drug"]
    )
    assert len(load_tables(subject_table, not_missing="None", where={"drug": "None"}).ids) == 20


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("inf", "row 4, is 'inf', not a finite"),
        ("see notes", "row 4, is 'see notes'.*--missing"),
        ("2,451", "decimal mark or as thousands"),
        ("-1.8e308", "row 4, is '-1.8e308', not a finite"),
        ("-1.7976931348623157e308", "row 4, is .* too large for a measure"),
        ("9.96921e+36", "too large for a measure.*--missing"),
    ],
)
def test_invalid_cell_is_located_in_the_error(
    cell, message, subject_table, load_tables, save_table
):
    table = subject_table.astype(str)
    table.loc[3, "depth"] = cell
    with pytest.raises(StudyError, match=f"'depth' of table.csv.*{message}"):
        load_tables(save_table(table))
    assert "depth" not in load_tables(save_table(table), exclude="depth").table
    assert np.isnan(load_tables(save_table(table), missing=cell).table["depth"][3])


def test_numbers_with_units_raise(subject_table, load_tables):
    with pytest.raises(StudyError, match="not a finite number"):
        load_tables(subject_table.assign(size=subject_table["size"].astype(str) + " mm"))


def test_negative_numbers_in_parentheses_raise(subject_table, load_tables):
    with pytest.raises(StudyError, match=r"'tilt'.*not a finite number"):
        load_tables(subject_table.assign(tilt=[f"({n}.5)" for n in range(40)]))


def test_ambiguous_decimal_mark_raises(subject_table, load_tables, save_table):
    table = subject_table[["id", "group"]].assign(x=[f"1.{n}" for n in range(201, 321, 3)])
    path = save_table(table, sep=";")
    with pytest.raises(StudyError, match="decimal mark"):
        load_tables(path)
    assert load_tables({"path": path, "decimal": "."}).table["x"][0] == 1.201
    assert load_tables({"path": path, "decimal": ","}, include="x").table["x"][0] == 1201


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text.splitlines()[0], "no rows"),
        (lambda text: text[:-25], "Row 41 .* truncated"),
        (lambda text: text.replace("0007,", "0007,1,"), "Row 8 .* 9 cells"),
        (lambda text: text.replace("\n0008", '\n"0008'), "quote"),
        (lambda text: text.encode("utf-16-le"), "not text"),
        (lambda text: bytes(range(256)) * 9, "not text"),
        (lambda text: b"PAR1" + text.encode(), "could not be read"),
        (lambda text: b"PK\x03\x04" + text.encode(), "not a workbook"),
    ],
)
def test_corrupt_file_raises(corrupt, message, subject_table, load_tables, save_table):
    with pytest.raises(StudyError, match=message):
        load_tables(save_table(corrupt(subject_table.to_csv(index=False))))


def test_missing_file_raises(load_tables, tmp_path):
    with pytest.raises(StudyError, match=r"no file .*absent"):
        load_tables(tmp_path / "absent*.csv")


def test_tables_exceeding_the_limits_raise(load_tables, save_table, tmp_path):
    with pytest.raises(StudyError, match="rows, and the limit is 500,000"):
        load_tables(
            save_table(
                gzip.compress(b"group,x\n" + b"a,1\n" * 2 * raw_table.MAX_ROWS), "long.csv.gz"
            )
        )
    with pytest.raises(StudyError, match="columns, and the limit is 250,000"):
        load_tables(save_table(("x," * raw_table.MAX_COLUMNS + "x\n") * 3))
    with (tmp_path / "sparse.csv").open("wb") as file:
        file.truncate(raw_table.MAX_BYTES + 1)
    with pytest.raises(StudyError, match="limit of 1,500 MB"):
        load_tables(tmp_path / "sparse.csv")
    with pytest.raises(StudyError, match="limit of 16 MB"):
        load_tables(save_table(gzip.compress(b"0" * (1 << 24)) * 200, "endless.csv.gz"))
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "corner"
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(StudyError, match="the limit is"):
        load_tables(tmp_path / "far.xlsx")


@pytest.mark.parametrize("suffix", ["sav", "dta", "xpt", "rds", "RData", "zip"])
def test_statistical_formats_and_archives_equal_the_frame(
    suffix, subject_table, load_tables, tmp_path, assert_same_cohort
):
    import pyreadstat
    import rdata

    subject_table.loc[3, "size"] = np.nan
    path = tmp_path / f"table.{suffix}"
    coded = subject_table.assign(group=[1.0, 2.0] * 20)
    labels = {"variable_value_labels": {"group": {1: "Control", 2: "Patient"}, "pace": {99: "no"}}}
    plain = subject_table.astype(dict.fromkeys(("id", "group", "town"), object))
    if suffix in ("sav", "dta"):
        getattr(pyreadstat, f"write_{suffix}")(coded, path, **labels)
    elif suffix == "xpt":
        pyreadstat.write_xport(subject_table, path)
    elif suffix == "rds":
        rdata.write_rds(path, plain.astype({"group": "category"}))
    elif suffix == "RData":
        rdata.write_rda(path, {"people": plain, "n": 3})
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("export/people.csv", subject_table.to_csv(index=False))
            archive.writestr("__MACOSX/export/._people.csv", "")
    assert_same_cohort(load_tables(path), load_tables(subject_table))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(StudyError, match="could not be read"):
        load_tables(path)


def test_archive_with_several_files_requires_sheet(
    subject_table, load_tables, tmp_path, assert_same_cohort
):
    with zipfile.ZipFile(path := tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.csv", subject_table[["id", "group"]].to_csv(index=False))
        archive.writestr("b.parquet", subject_table.drop(columns="group").to_parquet())
    with pytest.raises(StudyError, match=r"several files: a\.csv, b\.parquet"):
        load_tables(path)
    assert_same_cohort(
        load_tables(*({"path": path, "sheet": s} for s in ("a.csv", "b.parquet"))),
        load_tables(subject_table),
    )
