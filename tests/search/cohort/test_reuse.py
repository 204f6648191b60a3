"""A resolved data section reproduces the cohort from copies, and applies to new subjects."""

import numpy as np
import pytest
import yaml

from search.cohort import copy_tables, load_cohort, load_new_subjects
from search.cohort.new_subjects import read_frame_columns
from search.cohort.synthetic import synthetic_cohort
from search.config.data import DataConfig
from search.config.messages import StudyError


@pytest.fixture(scope="module")
def brain_table():
    table = synthetic_cohort(sizes={"CN": 10, "AD": 10}, visits=2).iloc[:, :30].copy()
    # `follow_up` requires a diagnosis that changes.
    table.loc[table.query("diagnosis == 'CN' and months > 0").index[0], "diagnosis"] = "MCI"
    return table


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"visits": "baseline", "site": "site", "confounds": "a?e", "head_size": True},
        {"follow_up": {"horizon": 12}, "where": {"age": {"min": 65}}, "missing": -1},
        {"classes": {"ill": "AD"}, "features": {"a": "volumes", "b": ["MMSE"]}},
    ],
)
def test_copied_tables_and_yaml_reproduce_the_cohort(
    options, brain_table, load_tables, save_table, tmp_path, assert_same_cohort
):
    tables = (
        save_table(brain_table.iloc[:, :15], "one/table.csv"),
        save_table(brain_table.iloc[:, [0, *range(15, 20)]], "two/table.csv"),
        brain_table.iloc[:, [0, *range(20, 30)]].set_index("id"),
    )
    cohort = load_tables(*tables, label="diagnosis", **options)
    data = copy_tables(cohort.data, tmp_path / "study")
    assert copy_tables(data, tmp_path / "study") == data
    tables[0].unlink(), tables[1].unlink()
    text = yaml.safe_dump(data.model_dump(mode="json", exclude_none=True), sort_keys=False)
    reloaded = load_cohort(DataConfig.model_validate(yaml.safe_load(text)))
    assert_same_cohort(reloaded, cohort)
    assert (reloaded.data, reloaded.explicit_features, reloaded.synthetic) == (
        data,
        cohort.explicit_features,
        True,
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,a,b\nx,2.451,1.500\n", [2.451, 1.5]),
        ("id\ta\tb\nx\t2.451\t1.500\n", [2.451, 1.5]),
        ("id;a;b\nx;2,451;1,500\n", [2.451, 1.5]),
        ("id;a;b\nx;2.451;1.500\n", [2451, 1500]),
    ],
)
def test_training_decimal_mark_applies_only_to_ambiguous_files(
    text, expected, brain_table, save_table, tmp_path
):
    table = {"path": save_table(brain_table, sep=";", decimal=","), "decimal": ","}
    trained = load_cohort(DataConfig(tables=[table], label="diagnosis"))
    (new := tmp_path / "new.txt").write_text(text)
    values = load_new_subjects(trained.data, [new], ["a", "b"], {}).table
    assert values.iloc[0].tolist() == expected


def test_new_subject_columns_are_matched_by_name(brain_table, load_tables, save_table):
    trained = load_tables(
        brain_table, label="diagnosis", include="sex", where={"age": {"min": 75}}, missing=-1
    )
    columns = trained.feature_sets["volumes"]
    other = brain_table.rename(columns={"Left-Thalamus": "Lthal", "sex": "SEX"}).iloc[:, ::-1]
    other.loc[0, "Lthal"] = -1
    sexes = {"sex": sorted(set(brain_table["sex"]))}
    new = load_new_subjects(trained.data, [save_table(other, sep=";", decimal=",")], columns, sexes)
    assert len(new.ids) == 40 > len(trained.ids)
    assert set(trained.subjects) < set(new.subjects)
    assert np.isnan(new.table["Left-Thalamus"][0])
    assert new.table[list(columns)][1:].equals(
        brain_table[list(columns)][1:].astype({"sex": object})
    )
    assert new.classes["AD"].sum() == 20


def test_single_new_row_needs_no_label_or_id(brain_table, load_tables, save_table):
    trained = load_tables(brain_table, label="diagnosis", follow_up={"horizon": 12})
    columns = trained.feature_sets["volumes"]
    new = load_new_subjects(trained.data, [save_table(brain_table[list(columns)][:1])], columns, {})
    assert (list(new.labels), new.has_ids, new.table.shape) == ([""], False, (1, len(columns)))
    with pytest.raises(StudyError, match="missing from table 1: Left-Caudate\\."):
        load_new_subjects(trained.data, [brain_table.drop(columns="Left-Caudate")], columns, {})


def test_new_scan_without_a_label_row_is_kept(subject_table, load_tables, save_table):
    labels = subject_table[["id", "group"]]
    scans = subject_table.drop(columns=["id", "group"]).assign(ASEG=subject_table["id"] + "_ASEG")
    scan_table = {"path": save_table(scans), "id": {"column": "ASEG", "pattern": "(.*)_ASEG"}}
    trained = load_tables(labels, scan_table)
    new = load_new_subjects(trained.data, [scans, labels[5:]], ["size"], {})
    assert list(new.subjects) == list(trained.subjects)
    assert list(new.labels) == [""] * 5 + list(labels["group"][5:])


@pytest.mark.parametrize("levels", [("None", "Mild"), ("-", "+")])
def test_category_is_parsed_identically_in_a_single_row(levels, subject_table, load_tables):
    subject_table = subject_table.assign(grade=np.repeat(levels, 20))
    trained, first_row, categories = (
        load_tables(subject_table),
        subject_table[:1],
        {"grade": levels},
    )
    new = load_new_subjects(trained.data, [first_row], ["size", "grade"], categories)
    assert new.table["grade"][0] == trained.table["grade"][0] == levels[0]
    assert read_frame_columns(first_row, ["grade"], categories, None, ())["grade"][0] == levels[0]


def test_new_subjects_keep_their_table_order(subject_table, load_tables):
    scans = subject_table.drop(columns="group").sample(frac=1, random_state=0)
    new = load_new_subjects(
        load_tables(subject_table).data, [subject_table[["id", "group"]], scans], ["size"], {}
    )
    assert (list(new.ids), list(new.table["size"])) == (list(scans["id"]), list(scans["size"]))


def test_read_frame_columns_does_not_mutate_its_input(brain_table):
    frame = brain_table[["Left-Caudate", "eTIV"]].copy()
    frame.iloc[0] = 0
    assert read_frame_columns(frame, list(frame), {}, "eTIV", ()).iloc[0].isna().all()
    assert (frame.iloc[0] == 0).all()
