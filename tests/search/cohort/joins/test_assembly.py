import numpy as np
import pandas as pd
import pytest

from search.cohort import load_new_subjects
from search.config.messages import StudyError


@pytest.fixture
def split_tables(subject_table):
    return subject_table[["id", "group"]], subject_table.drop(columns="group").sample(
        frac=1, random_state=0
    )


def test_join_is_independent_of_row_and_table_order(
    subject_table, split_tables, load_tables, save_table, assert_same_cohort
):
    labels, features = (
        save_table(split_tables[0], "labels.csv"),
        save_table(split_tables[1], "features.csv"),
    )
    assert_same_cohort(load_tables(labels, features), load_tables(subject_table))
    assert_same_cohort(load_tables(features, labels), load_tables(subject_table))


@pytest.mark.parametrize(
    "ids",
    [
        [f"1234567890123456{number:04d}" for number in range(40)],
        ["0" * (number % 2) + str(number // 2 + 1) for number in range(40)],
    ],
)
def test_long_ids_and_leading_zeros_are_preserved(ids, subject_table, load_tables, save_table):
    subject_table = subject_table.assign(id=ids)
    features = save_table(subject_table.drop(columns="group")[::-1], "features.csv")
    cohort = load_tables(save_table(subject_table[["id", "group"]]), features)
    assert dict(zip(cohort.ids, cohort.table["size"], strict=True)) == dict(
        zip(ids, subject_table["size"], strict=True)
    )


@pytest.mark.parametrize(
    "convert_ids",
    [lambda ids: "sub-" + ids, lambda ids: ids.astype(int), lambda ids: ids.astype(float)],
)
def test_equivalent_id_spellings_match(
    convert_ids, subject_table, split_tables, load_tables, assert_same_cohort
):
    labels, features = split_tables
    assert_same_cohort(
        load_tables(labels, features.assign(id=convert_ids(features["id"]))),
        load_tables(subject_table),
    )


def test_rounded_ids_raise(subject_table, load_tables):
    with pytest.raises(StudyError, match="lost digits"):
        load_tables(subject_table.assign(id=[f"1.234{n:02d}E+19" for n in range(40)]))


def test_per_table_id_and_columns_options(subject_table, split_tables, load_tables):
    labels, features = split_tables
    features = features.rename(columns={"id": "ASEG"}).assign(ASEG=lambda t: t["ASEG"] + "_ASEG")
    options = {"id": {"column": "aseg", "pattern": "(.*)_ASEG"}, "columns": ["size", "d*"]}
    cohort = load_tables(labels, {"frame": features, **options})
    assert cohort.feature_sets["all"] == ("size", "depth")
    assert list(cohort.table["size"]) == list(subject_table["size"])
    with pytest.raises(StudyError, match=r"under half.*'0001'.*_ASEG'"):
        load_tables(labels, features)


def test_unmatched_rows_are_logged(split_tables, load_tables, save_table, get_row_reasons):
    labels, features = split_tables
    cohort = load_tables(
        save_table(labels[2:], "a.csv"), save_table(features.query("id != '0040'"), "b.csv")
    )
    assert get_row_reasons(cohort) == {
        "0001": "no match in a.csv",
        "0002": "no match in a.csv",
        "0040": "no match in b.csv",
    }
    assert cohort.sources[["rows", "matched"]].to_numpy().tolist() == [[38, 37], [39, 37]]


def test_tables_without_ids_are_never_joined_by_position(subject_table, load_tables, save_table):
    labels = save_table(subject_table[["group"]], "a.csv", index=True)
    with pytest.raises(StudyError, match="joined by id"):
        load_tables(labels, save_table(subject_table[["size", "tilt"]], "b.csv", index=True))


@pytest.mark.parametrize(("table_index", "change"), [(0, {"group": "Other"}), (1, {"size": 1.5})])
def test_conflicting_duplicates_raise_and_exact_duplicates_are_dropped(
    table_index, change, split_tables, load_tables, get_row_reasons
):
    tables = list(split_tables)
    row = tables[table_index].query("id == '0005'")
    tables[table_index] = pd.concat([split_tables[table_index], row])
    assert get_row_reasons(load_tables(*tables)) == {"0005": "an exact copy of another row"}
    tables[table_index] = pd.concat([split_tables[table_index], row.assign(**change)])
    with pytest.raises(StudyError, match="conflicting rows for '0005'"):
        load_tables(*tables)


def test_id_with_two_labels_raises_in_a_single_table(subject_table, load_tables):
    with pytest.raises(StudyError, match="'0001' has conflicting rows"):
        load_tables(pd.concat([subject_table, subject_table[:1].assign(group="Patient")]))


def test_a_column_in_two_tables_must_agree(subject_table, split_tables, load_tables):
    labels, features = split_tables
    assert len(load_tables(labels.assign(size=subject_table["size"] + 0.01), features).ids) == 40
    labels = labels.assign(size=subject_table["size"] + 9)
    with pytest.raises(StudyError, match="another column 'size'"):
        load_tables(labels, features)
    assert "pet_size" in load_tables(labels, {"frame": features, "prefix": "pet_"}).table


@pytest.mark.parametrize(
    ("column", "suffix"), [("Subject", ""), ("ASEG", "_ASEG"), ("scan_id", "_MR1"), ("code", "")]
)
@pytest.mark.parametrize("permutation", [np.roll(np.arange(40), 1), [1, 0, *range(2, 40)]])
def test_misaligned_id_columns_raise(column, suffix, permutation, subject_table, load_tables):
    subject_table = subject_table.assign(id="OAS1_" + subject_table["id"])
    other_ids = (subject_table["id"] + suffix).to_numpy()
    assert len(load_tables(subject_table.assign(**{column: other_ids})).ids) == 40
    with pytest.raises(StudyError, match="name different people"):
        load_tables(subject_table.assign(**{column: other_ids[permutation]}))


def test_unrelated_counters_are_not_reported_as_misaligned(subject_table, load_tables):
    subject = np.random.default_rng(0).permutation(40) // 2 + 1
    assert (
        len(set(load_tables(subject_table.assign(id=range(1, 41), subject=subject)).subjects)) == 20
    )


@pytest.fixture
def visits(subject_table):
    return subject_table.assign(
        subject=[f"P{n // 2}" for n in range(40)], visit=["bl", "m12"] * 20
    ).drop(columns="id")


def test_join_matches_on_subject_and_visit(visits, load_tables, assert_same_cohort):
    labels, features = visits[["subject", "visit", "group"]], visits.drop(columns="group")[::-1]
    assert_same_cohort(load_tables(labels, features), load_tables(visits))
    assert_same_cohort(load_tables(labels, features, id=["subject", "visit"]), load_tables(visits))
    assert list(load_tables(visits).ids[:2]) == ["P0_bl", "P0_m12"]


def test_subject_table_is_joined_to_every_scan(visits, load_tables):
    participants = pd.DataFrame({"participant_id": [f"sub-P{n}" for n in range(20)], "group": "a"})
    scans = visits.assign(scan="sub-" + visits["subject"] + "_ses-" + visits["visit"])
    cohort = load_tables(participants, scans.drop(columns=["group", "subject", "visit"]))
    assert list(cohort.ids[:2]) == ["sub-P0_ses-bl", "sub-P0_ses-m12"]
    assert len(set(cohort.subjects)) == 20


def test_scan_joined_to_several_visits_raises(visits, load_tables):
    labels, scans = visits[["subject", "visit", "group"]], visits[::2][["subject", "size", "tilt"]]
    with pytest.raises(StudyError, match="for the one scan"):
        load_tables(labels, scans)
    assert set(load_tables(labels, scans, visits="baseline").labels) == {"Control"}


def test_join_through_an_id_mapping_table(subject_table, load_tables):
    id_mapping = pd.DataFrame(
        {"id": subject_table["id"], "image_id": [f"I{n}" for n in range(90, 50, -1)]}
    )
    scans = subject_table[["size", "tilt"]].assign(image_id=id_mapping["image_id"])[::-1]
    assert list(
        load_tables(subject_table[["id", "group"]], scans, id_mapping).table["size"]
    ) == list(subject_table["size"])


def test_categorical_columns_are_not_reported_as_misaligned(subject_table, load_tables):
    alleles = np.resize([f"E{n}" for n in range(7)], 40)
    assert "second" in load_tables(subject_table.assign(first=alleles, second=alleles[::-1])).table


def test_tables_with_the_same_columns_are_stacked(
    subject_table, load_tables, save_table, tmp_path, assert_same_cohort
):
    save_table(subject_table[:15], "site1.csv"), save_table(subject_table[15:], "site2.csv")
    assert_same_cohort(load_tables(tmp_path / "site?.csv"), load_tables(subject_table))


def test_duplicate_columns_in_stacked_tables_must_agree(subject_table, load_tables, save_table):
    duplicated = subject_table.rename(columns={"tilt": "size"})
    with pytest.raises(StudyError, match="another column 'size'"):
        load_tables(save_table(duplicated[:20], "one.csv"), save_table(duplicated[20:], "two.csv"))


def test_columns_option_applies_before_conflict_checks(
    subject_table, split_tables, load_tables, get_column_reasons
):
    labels, features = split_tables
    stale = features.assign(group="unchecked")
    assert list(load_tables({"frame": stale, "columns": "size"}, labels).labels) == list(
        subject_table["group"]
    )
    prefixed = load_tables({"frame": stale, "prefix": "old_"}, labels)
    assert (list(prefixed.labels), get_column_reasons(prefixed)["old_group"]) == (
        list(subject_table["group"]),
        "a diagnosis",
    )
    assert list(load_tables({"frame": subject_table, "columns": "size"}).labels) == list(
        subject_table["group"]
    )


@pytest.mark.parametrize("where", [{"id": {"other_than": "0005"}}, {"size": {"max": 9000}}])
def test_conflict_in_excluded_rows_does_not_raise(where, subject_table, load_tables):
    subject_table.loc[4, "size"] = 9999
    labels = pd.concat([subject_table, subject_table[4:5].assign(group="Patient")])[["id", "group"]]
    assert len(load_tables(labels, subject_table.drop(columns="group"), where=where).ids) == 39
    assert (
        len(load_tables(labels.merge(subject_table.drop(columns="group")), where=where).ids) == 39
    )


def test_region_aliases_with_different_values_stay_separate(subject_table, load_tables):
    labels = subject_table[["id", "group"]]
    aseg = subject_table[["id"]].assign(
        **{"Left-Hippocampus": subject_table["size"], "CSF": subject_table["pace"]}
    )
    assert load_tables(labels.assign(Lhippo=subject_table["size"]), aseg).notices == ()
    cohort = load_tables(labels.assign(Lhippo=subject_table["depth"]), aseg, include="Lhippo")
    assert list(cohort.table["Left-Hippocampus"]) == list(subject_table["size"])
    assert list(cohort.table["Lhippo"]) == list(subject_table["depth"])
    assert "their values differ" in cohort.notices[0]


def test_unmatched_row_is_logged_under_any_available_id(
    subject_table, load_tables, get_row_reasons
):
    files = [f"scan{n}x" for n in range(37)]
    labels = subject_table[["id", "group"]].assign(file=[*files, "none yet", "none yet", ""])
    cohort = load_tables(labels, subject_table[:37][["size"]].assign(file=files), id="file")
    assert sorted(get_row_reasons(cohort)) == ["0038", "0039", "0040"]


def test_ses_is_a_visit_only_if_it_varies_within_a_subject(subject_table, visits, load_tables):
    assert "SES" in load_tables(subject_table.assign(SES=np.arange(40) // 2 % 5)).table
    assert "SES" in load_tables(visits.assign(SES=np.arange(40) // 2 % 5)).table
    sessions = visits.drop(columns="visit").assign(ses=[1, 2] * 20)
    cohort = load_tables(
        sessions[["subject", "ses", "group"]], sessions.drop(columns="group")[1::2]
    )
    assert set(cohort.labels) == {"Patient"}


def test_per_class_files_can_have_different_columns(make_noise_table, load_tables, save_table):
    table = make_noise_table(40, 3).drop(columns="group")
    patients = table[20:].assign(MMSE=20, onset=70)
    cohort = load_tables(
        {"path": save_table(table[:20], "a.csv"), "label": "CN"},
        {"path": save_table(patients, "b.csv"), "label": "AD"},
    )
    assert list(cohort.labels) == ["CN"] * 20 + ["AD"] * 20


def test_one_file_per_class(subject_table, load_tables, save_table, assert_same_cohort):
    parts = {name: part.drop(columns="group") for name, part in subject_table.groupby("group")}
    paths = {name: save_table(part, f"{name}.csv") for name, part in parts.items()}
    with pytest.raises(StudyError, match=r"path: 'Control\.csv', label: "):
        load_tables(*paths.values())
    cohort = load_tables(*({"path": path, "label": name} for name, path in paths.items()))
    assert_same_cohort(cohort, load_tables(subject_table))
    new = load_new_subjects(cohort.data, [paths["Patient"]], ["size"], {})
    assert set(new.labels) == {""}
    halves = [
        {"frame": part[["id", *columns]], "label": name}
        for columns in (["town", "size"], ["depth", "tilt", "pace", "load"])
        for name, part in parts.items()
    ]
    assert_same_cohort(load_tables(*halves), cohort)
