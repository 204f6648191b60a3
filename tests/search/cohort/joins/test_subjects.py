import re

import numpy as np
import pandas as pd
import pytest

from search.config.messages import StudyError

SUBJECT_VISITS = [(number // 2 + 1, number % 2 + 1) for number in range(40)]


def format_ids(template):
    return [template.format(subject=subject, visit=visit) for subject, visit in SUBJECT_VISITS]


@pytest.mark.parametrize("column", ["id", "Subject ID", "patient", "RID", "participantId"])
def test_repeated_ids_and_subject_columns_group_rows(column, subject_table, load_tables):
    cohort = load_tables(subject_table.assign(**{column: format_ids("{subject}")}))
    assert (len(set(cohort.ids)), len(set(cohort.subjects))) == (40, 20)
    assert column not in cohort.feature_sets["all"]


@pytest.mark.parametrize(
    "template", ["sub-{subject}_ses-{visit}", "s{subject}_{visit}.long.s{subject}"]
)
def test_subject_is_extracted_from_bids_and_freesurfer_ids(template, subject_table, load_tables):
    assert len(set(load_tables(subject_table.assign(id=format_ids(template))).subjects)) == 20


@pytest.mark.parametrize(
    "template",
    ["S{subject}_{visit}", "S{subject}-v{visit}", "S{subject}V{visit}", "a_{subject}_MR{visit}_x",
     "t{visit}_S{subject}", "S{subject}_202{visit}01{subject:02d}"],
)  # fmt: skip
def test_shared_stems_raise_and_the_suggested_pattern_works(
    template, subject_table, add_group_effects, load_tables
):
    subject_table = subject_table.assign(id=format_ids(template))
    if template.startswith(("t", "S{subject}_202")):  # no counter follows the stem
        subject_table = add_group_effects(subject_table, format_ids("{subject}"), 0.7)
    with pytest.raises(StudyError, match=r"share a stem.*\(20 subjects\)") as error:
        load_tables(subject_table)
    flag = re.search(r"--subject '(id=.*?)'", str(error.value))[1]
    assert len(set(load_tables(subject_table, subject=flag).subjects)) == 20
    assert len(set(load_tables(subject_table, subject="id").subjects)) == 40


@pytest.mark.parametrize(
    "ids",
    [
        [f"id_{n}" for n in range(40)],
        [f"{group}_{n}" for group in ("CN", "AD") for n in range(20)],
        [f"{n % 8:03d}_S_{n + 100:04d}" for n in range(40)],
        [f"site{n % 8}_{n // 8}" for n in range(40)],
    ],
)
def test_serial_ids_are_distinct_subjects(ids, subject_table, load_tables):
    assert len(set(load_tables(subject_table.assign(id=ids)).subjects)) == 40


@pytest.mark.parametrize("column", ["id", "case_id"])
def test_id_shared_by_several_scans_is_the_subject(column, subject_table, load_tables):
    scans = subject_table.rename(columns={"id": "scan_id"}).assign(
        **{column: format_ids("K{subject}")}
    )
    labels = scans[[column, "group"]].drop_duplicates(column)
    assert len(set(load_tables(labels, scans.drop(columns="group"), id=column).subjects)) == 20
    assert (
        len(
            set(
                load_tables(
                    subject_table.assign(scan_id=subject_table["id"], id=format_ids("K{subject}"))
                ).subjects
            )
        )
        == 20
    )


def test_composite_id(subject_table, load_tables):
    subject_table = subject_table.drop(columns="id").assign(
        occasion=format_ids("{visit}"), who=format_ids("{subject}")
    )
    assert len(set(load_tables(subject_table, id=["occasion", "who"]).subjects)) == 20
    sites = subject_table.rename(columns={"occasion": "site", "who": "subject"})
    assert len(set(load_tables(sites, id=["site", "subject"]).subjects)) == 40


@pytest.mark.parametrize("template", ["K{subject}", "{subject}", "Person {subject:c}"])
def test_unrecognized_column_that_groups_labels_defines_groups(
    template, subject_table, load_tables
):
    subject_table = subject_table.assign(group=["a", "a", "b", "b"] * 10)
    subject_table.insert(
        2, "tag", [template.format(subject=subject + 64) for subject, _ in SUBJECT_VISITS]
    )
    cohort = load_tables(subject_table)
    assert list(cohort.groups) == list(np.repeat(subject_table["id"][::2], 2))
    assert "tag" not in cohort.table
    assert len(set(load_tables(subject_table, family=[]).groups)) == 40


def test_rows_with_identical_features_are_one_subject(subject_table, load_tables):
    copied = pd.concat([subject_table, subject_table[:3].assign(id=["x", "y", "z"])])
    for table in (copied, copied.drop(columns="id")):
        cohort = load_tables(table)
        assert (len(cohort.ids), len(set(cohort.subjects)), len(cohort.flagged_rows)) == (43, 40, 6)
    coarse = subject_table[["id", "group", "town"]].assign(tall=subject_table["size"] > 3500)
    assert len(set(load_tables(coarse).subjects)) == 40


def test_result_is_independent_of_row_order_with_repeated_ids(
    subject_table, load_tables, assert_same_cohort
):
    subject_table = subject_table.assign(id=format_ids("{subject}"))
    assert_same_cohort(
        load_tables(subject_table.sample(frac=1, random_state=1)), load_tables(subject_table)
    )


def test_without_ids_rows_are_numbered(subject_table, load_tables):
    cohort = load_tables(subject_table.drop(columns="id"))
    assert not cohort.has_ids
    assert list(cohort.ids[:3]) == ["1", "2", "3"]


@pytest.mark.parametrize("n_repeated", [6, 20])
@pytest.mark.parametrize("column", ["Study ID", "studyid", "code", "Kennung"])
def test_repeated_subjects_are_grouped_under_any_header(
    column, n_repeated, subject_table, add_group_effects, load_tables
):
    subjects = np.r_[np.arange(40 - n_repeated), np.arange(n_repeated)]
    if column == "Kennung":  # only the values identify it
        subject_table = add_group_effects(subject_table, subjects, 0.8)
    subject_table.insert(1, column, [f"AB{number}" for number in subjects])
    cohort = load_tables(subject_table)
    assert list(pd.factorize(cohort.groups[cohort.ids.argsort()])[0]) == list(subjects)


def test_image_ids_that_share_an_adni_ptid_raise(subject_table, load_tables):
    subject_table["id"] = [f"ADNI_002_S_{index // 2:04}_I{1000 + 7 * index}" for index in range(40)]
    with pytest.raises(StudyError, match="20 subjects"):
        load_tables(subject_table)
