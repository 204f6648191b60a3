"""Inferred and declared missing-value codes, value labels, censored cells and mixed units."""

import re
import shlex

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from search.cohort import load_cohort, load_new_subjects, read_frame_columns
from search.config.messages import StudyError

N_ROWS = 120


@pytest.fixture
def table(make_noise_table):
    rng = np.random.default_rng(1)
    return make_noise_table(N_ROWS, 5).assign(
        tenure=rng.integers(8, 21, N_ROWS) * 1.0,
        rating=rng.integers(1, 4, N_ROWS) * 1.0,
        weight=rng.normal(85, 9, N_ROWS).round(),
    )


def parse_suggestion(error, flag):
    """Return the values that the error's suggestion passes to `flag`, as a shell splits them."""
    words = shlex.split(re.search(rf"\(({flag}[ =].*?)\)[.;]", str(error.value))[1])
    return [word.removeprefix(f"{flag}=") for word in words if word != flag]


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("tenure", [99] * 3),
        ("tenure", [-4] * 6 + [88] * 4),
        ("tenure", [95, 96, 97, 98] * 2),
        ("rating", [-818] * 4 + [-3] * 8 + [-1] * 8),
        ("m0", [-9999]),
        ("m0", [888.8]),
        ("m0", [99.9999] * 70),
    ],
)
def test_codes_are_read_as_empty_cells(column, cells, table, load_tables, assert_same_cohort):
    coded, empty = table.copy(), table.copy()
    coded.loc[: len(cells) - 1, column], empty.loc[: len(cells) - 1, column] = cells, np.nan
    cohort = load_tables(coded)
    assert_same_cohort(cohort, load_tables(empty))
    assert set(cohort.data.missing) == {f"{column}={cell}" for cell in cells}
    assert f"{cells[0]} in {column}" in cohort.notices[0]
    reloaded = load_cohort(cohort.data)
    assert_same_cohort(reloaded, cohort)
    assert reloaded.data.missing == cohort.data.missing
    for entries in (cohort.data.missing, {column: "*"}):
        assert list(load_tables(coded, not_missing=entries).table[column]) == list(coded[column])


def test_new_subjects_get_the_codes_of_their_column_only(table, load_tables):
    table.loc[:9, "tenure"] = 99
    data = load_tables(table).data
    new = table[:1].assign(weight=99.0).rename(columns={"tenure": "TENURE"})
    for values in (
        load_new_subjects(data, [new], ["tenure", "weight"], {}).table,
        read_frame_columns(new, ["tenure", "weight"], {}, None, data.missing),
    ):
        np.testing.assert_array_equal(values, [[np.nan, 99]])


def test_new_codes_are_reported_and_never_validated(table, load_tables):
    data = load_tables(table, label="weight").data
    table.loc[:3, ["weight", "m0"]] = 999
    new = load_new_subjects(data, [table], ["m0", "m1"], {})
    assert list(new.labels == "") == list(table["weight"] == 999)
    assert list(new.table["m0"]) == list(table["m0"])
    assert "999 in m0 (4 cells)" in new.notices[-1]


def test_row_of_codes_has_no_measures(make_noise_table, load_tables, get_row_reasons):
    table = make_noise_table()
    table.iloc[3, 2:] = 99.9999
    assert get_row_reasons(load_tables(table)) == {"P0003": "no measures"}


def test_code_of_one_column_is_recognized_in_another(table, load_tables):
    table.loc[0, "rating"] = -1
    assert load_tables(table).data.missing == ()
    table.loc[:9, "m0"] = -1
    assert set(load_tables(table).data.missing) == {"m0=-1", "rating=-1"}


@pytest.mark.parametrize(("column", "code"), [("rating", 9), ("m0", 32767), ("weight", 999)])
def test_doubtful_code_raises_with_options_that_work(column, code, table, load_tables):
    table.loc[:9, column] = code
    table, name = table.rename(columns={column: f"the {column}"}), f"the {column}"
    options = {"label": "the weight" if column == "weight" else "group"}
    with pytest.raises(StudyError, match=f"{code} in {name}") as error:
        load_tables(table, missing=-7, **options)
    entries = parse_suggestion(error, "--missing")
    assert entries == ["-7", f"{name}={code}"]
    cohort = load_tables(table, missing=entries, **options)
    assert cohort.table.isna().sum().sum() + len(cohort.excluded_rows) == 10
    cohort = load_tables(table, not_missing=parse_suggestion(error, "--not-missing"), **options)
    assert cohort.table.isna().sum().sum() + len(cohort.excluded_rows) == 0
    assert len(load_tables(table, where={name: {"below": code}}, **options).ids) == N_ROWS - 10


def test_copied_rows_do_not_make_an_outlier_a_code(table, load_tables):
    table.loc[:5, ["m0", "m1"]] = 32767, 10.12345
    assert load_tables(table).table["m0"][0] == 32767


def test_unknown_column_in_missing_raises(table, load_tables):
    with pytest.raises(StudyError, match=r"`missing`.*'tenrue'"):
        load_tables(table, missing={"tenrue": [99]})


def test_not_missing_overrules_only_the_same_entry(table, load_tables):
    table.loc[:9, "tenure"] = 99
    assert load_tables(table, missing="tenure=99", not_missing="tenure=99").data.missing == ()
    with pytest.raises(StudyError, match="Both `missing` and `not_missing`"):
        load_tables(table, missing=99, not_missing="weight=99")


def test_where_matches_a_code_that_is_missing(table, load_tables):
    table.loc[:9, "tenure"] = 99
    for condition in ({"other_than": 99}, {"min": 8}):
        assert len(load_tables(table, where={"tenure": condition}).ids) == N_ROWS - 10


def test_options_match_float32_cells(table, load_tables):
    table.loc[:9, "m0"] = 10.1234
    table = table.astype({"m0": "float32"})
    assert load_tables(table, missing=10.1234).table["m0"].isna().sum() == 10
    for condition in (10.1234, {"min": 10.1234, "max": 10.1234}):
        assert len(load_tables(table, where={"m0": condition}).ids) == 10


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_options_match_codes_and_value_labels(suffix, table, load_tables, tmp_path):
    table = table.assign(group=np.resize([1.0, 2.0, 9.0], N_ROWS))
    table.loc[:2, "tenure"], table.loc[3:4, "tenure"] = 21, 22
    labels = {
        "group": {1: "CN", 2: "AD", 9: "Not assessed"},
        "tenure": {8: "8 or fewer", 21: "Unknown", 22: "Doctorate"},
    }
    path = tmp_path / f"table.{suffix}"
    getattr(pyreadstat, f"write_{suffix}")(table, path, variable_value_labels=labels)
    assert load_tables(path).data.missing == ("tenure=21",)
    cohort = load_tables(path, missing="doctorate")
    assert cohort.table["tenure"].isna().sum() == 5
    assert load_cohort(cohort.data).data.missing == cohort.data.missing
    values = read_frame_columns(table, ["tenure"], {}, None, cohort.data.missing)
    assert values["tenure"].isna().sum() == 5
    for options in (
        {"missing": {"group": 9}},
        {"missing": "Not assessed"},
        {"where": {"group": [1, 2]}},
        {"where": {"group": {"max": 2}}},
    ):
        assert list(load_tables(path, **options).classes) == ["AD", "CN"]
    assert len(load_tables(path, where={"tenure": {"other_than": "Doctorate"}}).ids) == N_ROWS - 2


@pytest.mark.parametrize(("factor", "n_cells"), [(1e-3, 5), (1e3, 60), (10, 30)])
def test_mixed_units_raise(factor, n_cells, table, load_tables):
    table.loc[: n_cells - 1, "m1"] *= factor
    with pytest.raises(StudyError, match=f"{n_cells} cells.*mixed in m1") as error:
        load_tables(table)
    cohort = load_tables(table, not_missing=parse_suggestion(error, "--not-missing"))
    assert list(cohort.table["m1"]) == list(table["m1"])


def test_censored_cells_are_their_limit_but_bands_are_categories(table, load_tables):
    table = table.astype({"m0": str}).assign(band=np.repeat(["<65", ">=65"], N_ROWS // 2))
    table.loc[:1, "m0"] = "<7.5", "> 13"
    cohort = load_tables(table, include="band")
    assert list(cohort.table["m0"][:2]) == [7.5, 13]
    assert set(cohort.table["band"]) == {"<65", ">=65"}
    assert "limit: 2 in 'm0'" in cohort.notices[0]


def test_long_text_columns_keep_their_rows(make_noise_table, load_tables, save_table):
    table = make_noise_table(10_050, 3)
    table.loc[5, "m1"] = 999
    features = save_table(table.drop(columns="group")[:19:-1], "features.csv")
    cohort = load_tables(table[["id", "group"]][:-10], features)
    expected = table.set_index("id").loc[cohort.ids, ["m0", "m1", "m2"]]
    np.testing.assert_array_equal(cohort.table, expected)


@pytest.mark.parametrize("n_rows", [20, 80, 1000])
def test_clean_columns_have_no_codes(n_rows, load_tables):
    rng, shape = np.random.default_rng(0), (n_rows, 15)
    z = rng.normal(size=shape)
    blocks = [
        np.exp(3 + 1.5 * z).round(),
        np.where(rng.random(shape) < 0.6, 0, 50 + 5 * z),
        rng.negative_binomial(1, 0.05, shape),
        np.minimum(30, 28 + 3 * z).round(),
        np.minimum(99, 80 + 15 * z).round(),
        rng.random(shape) < 0.03,
        (4 + 3 * z).round(),
        rng.choice([-2, -1, 1, 2], shape),
        rng.choice([1, 2, 4, 8], shape),
    ]
    table = pd.DataFrame(np.hstack(blocks)).add_prefix("m")
    cohort = load_tables(table.assign(group=np.resize(["CN", "AD"], n_rows)))
    assert cohort.data.missing == ()
    assert not cohort.table.isna().any(axis=None)


def test_cached_numbers_equal_those_of_a_shuffled_long_table(load_tables, save_table):
    rng = np.random.default_rng(0)
    ids, values = np.arange(10_000), rng.normal(50, 5, (10_000, 3)).round(2)
    values[::97, 0], values[::89, 1] = np.nan, -4
    labels = pd.DataFrame({"id": ids, "group": np.array(["CN", "AD"])[ids % 2]})
    scans = (
        pd.DataFrame(values, columns=["u", "v", "w"]).assign(id=ids).sample(frac=1, random_state=0)
    )
    cohort = load_tables(save_table(labels), save_table(scans, "scans.csv", na_rep="NA"))
    expected = np.where(values == -4, np.nan, values)[cohort.ids.astype(int)]
    np.testing.assert_array_equal(cohort.table[["u", "v", "w"]], expected)
