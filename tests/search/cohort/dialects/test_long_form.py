import itertools

import numpy as np
import pandas as pd
import pytest

from search.cohort import CORTICAL_REGIONS, load_new_subjects
from search.config.messages import StudyError


@pytest.fixture
def parcels(make_noise_table):
    names = [
        f"{s}_{n}_{m}"
        for s in ("lh", "rh")
        for n in CORTICAL_REGIONS[:3]
        for m in ("thickness", "volume")
    ]
    return make_noise_table(20, names).assign(age=np.arange(20) + 60)


def melt_parcels(table, keys=("id", "group", "age")):
    long = table.melt(list(keys)).sample(frac=1, random_state=0)
    long[["hemi", "roi", "measure"]] = long["variable"].str.split("_", expand=True)
    return long


LONG_FORMS = {
    "variable and value": lambda long: long.iloc[:, :-3],
    "labels in any case": lambda long: long.iloc[:, :-3].assign(
        group=long["group"].mask(
            long["variable"].str.contains("lh_bank"), long["group"].str.lower()
        )
    ),
    "side, region and measure": lambda long: long.drop(columns="variable"),
    "a column for each measure": lambda long: (
        long.pivot(index=["id", "group", "age", "hemi", "roi"], columns="measure", values="value")
        .reset_index()
        .rename(columns={"thickness": "ThickAvg", "volume": "GrayVol", "roi": "StructName"})
        .assign(SegId=lambda t: pd.factorize(t["StructName"])[0])
    ),
}


@pytest.mark.parametrize("layout", LONG_FORMS)
def test_long_form_equals_wide_form(layout, parcels, load_tables, save_table):
    wide, long = load_tables(parcels), LONG_FORMS[layout](melt_parcels(parcels))
    for table in (long, save_table(long)):
        cohort = load_tables(table)
        assert list(map(str.upper, cohort.labels)) == list(wide.labels)
        pd.testing.assert_frame_equal(cohort.table, wide.table, check_like=True)
    new_subject = load_new_subjects(
        cohort.data, [long[long["id"] == "P0003"]], list(wide.regions), {}
    )
    assert new_subject.table.iloc[0].tolist() == wide.table[list(wide.regions)].iloc[3].tolist()


def test_long_form_separates_visits_and_rejects_conflicting_values(parcels, load_tables):
    visits = parcels.assign(
        id=parcels["id"].to_numpy()[np.arange(20) % 10], visit=[1] * 10 + [2] * 10
    )
    long = melt_parcels(visits, ("id", "visit", "group", "age")).iloc[:, :-3]
    assert (len(load_tables(long).ids), len(set(load_tables(long).subjects))) == (20, 10)
    with pytest.raises(StudyError, match="two rows with different values"):
        load_tables(long.drop(columns="visit"))


def test_categorical_region_column_does_not_trigger_a_pivot(subject_table, load_tables):
    cohort = load_tables(
        subject_table.assign(lesion=["hippocampus", "hippocampus", "insula", "insula"] * 10)
    )
    assert (len(cohort.ids), len(cohort.feature_sets["all"])) == (40, 7)


@pytest.mark.parametrize(
    ("variable", "value", "names"),
    [("name", "value", list("abc")), ("Assay", "NPX", list("abc")), ("roi", "volume", [4, 17, 53])],
)
def test_long_form_with_arbitrary_variables(variable, value, names, make_noise_table, load_tables):
    table = make_noise_table(40, names)
    cohort = load_tables(table.melt(["id", "group"], var_name=variable, value_name=value))
    np.testing.assert_array_equal(cohort.table, table[names])


@pytest.mark.parametrize(
    ("keys", "first_levels"),
    [
        (("bundleID", "segmentID"), ("Left Cingulum", "Right Cingulum", "Left Thalamus")),
        (("tract", "node"), ("q", "r", "s")),
        (("name", "position"), ("q", "r", "s")),
    ],
)
def test_long_form_pivots_on_all_key_columns(keys, first_levels, make_noise_table, load_tables):
    names = [f"{a}_{b}" for a, b in itertools.product(first_levels, range(4))]
    wide = make_noise_table(20, names)
    long = wide.melt(["id", "group"]).sample(frac=1, random_state=0)
    long[list(keys)] = long.pop("variable").str.split("_", expand=True)
    cohort = load_tables(long)
    np.testing.assert_array_equal(cohort.table[names], wide[names])
    rows = long[long["id"] == "P0003"].drop(columns="group")
    new_subject = load_new_subjects(cohort.data, [rows], names, {})
    np.testing.assert_array_equal(new_subject.table, wide[names][3:4])


def test_plates_do_not_split_a_sample_and_panels_separate_assays(make_noise_table, load_tables):
    names = ["a_x", "b_x", "c_x", "c_y", "d_y"]
    wide = make_noise_table(20, names)
    long = wide.melt(["id", "group"], value_name="NPX")
    long[["Assay", "Panel"]] = long.pop("variable").str.split("_", expand=True)
    long["PlateID"] = long["Panel"] + np.tile(np.repeat(["1", "2"], 10), 5)
    np.testing.assert_array_equal(load_tables(long).table[names], wide[names])


def test_repeated_rows_with_a_numeric_key_are_not_pivoted(make_noise_table, load_tables):
    table = make_noise_table(240, list("abc")).assign(
        id=np.repeat([f"P{n}" for n in range(20)], 12),
        group=np.repeat(["CN", "AD"], 120),
        occasion=np.tile(np.arange(12), 20),
    )
    assert len(load_tables(table, visits="all").ids) == 240
