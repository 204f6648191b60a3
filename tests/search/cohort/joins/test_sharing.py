"""The test for shared measurements, and the groupings of rows that it decides."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.stats import f_oneway

from search.cohort import load_cohort
from search.cohort.joins.sharing import analyze_variance
from search.config.data import DataConfig
from search.config.messages import StudyError

SUBJECTS, VISITS = np.arange(120) // 4, np.arange(120) % 4 + 1


@pytest.fixture
def visit_table(make_noise_table, add_group_effects):
    """Return four rows for each of 30 subjects, under ids that do not show the subject."""
    table = add_group_effects(make_noise_table(), SUBJECTS)
    return table.assign(group=np.array(["CN", "AD"])[SUBJECTS % 2])


@pytest.fixture
def assert_reproducible(assert_same_cohort):
    def assert_reloads(cohort):
        text = yaml.safe_dump(cohort.data.model_dump(mode="json", exclude_none=True))
        assert_same_cohort(load_cohort(DataConfig.model_validate(yaml.safe_load(text))), cohort)

    return assert_reloads


def parse_suggestions(error):
    flags = re.findall(r"\(--(\w+) ('[^']*'|[^\s)]+)\)", str(error.value))
    return [{option: shlex.split(value)[0]} for option, value in flags]


def test_one_measurement_gives_the_p_value_of_a_one_way_anova():
    values = np.random.default_rng(0).normal(size=(120, 1))
    sharing = analyze_variance(values, SUBJECTS, np.zeros(120, int), np.ones((120, 1)))
    assert sharing.p_value == pytest.approx(f_oneway(*values.reshape(30, 4)).pvalue)


def test_p_values_are_uniform_for_correlated_measurements():
    rng, strata, design = np.random.default_rng(0), np.zeros(120, int), np.ones((120, 1))
    samples = rng.normal(size=(400, 120, 10)) + rng.normal(size=(400, 120, 1))
    p_values = np.array([analyze_variance(x, SUBJECTS, strata, design).p_value for x in samples])
    assert 0.02 < (p_values < 0.05).mean() < 0.08


@pytest.mark.parametrize("codes", [SUBJECTS * 7 + 3, [f"K{number}" for number in SUBJECTS]])
def test_column_whose_rows_share_measurements_is_the_subject(
    codes, visit_table, load_tables, save_table, assert_reproducible
):
    # `recall` is constant per subject, so it groups rows too, but it is only an attribute.
    recall = np.random.default_rng(0).integers(20, size=30)[SUBJECTS]
    cohort = load_tables(save_table(visit_table.assign(recall=recall, zz=codes)))
    assert (cohort.data.subject.column, len(set(cohort.groups))) == ("zz", 30)
    assert "recall" in cohort.feature_sets["all"]
    assert_reproducible(cohort)


def test_subjects_are_found_in_a_sample_of_a_large_table(
    make_noise_table, add_group_effects, load_tables
):
    subjects = np.random.default_rng(0).permutation(8000) // 2
    table = add_group_effects(make_noise_table(8000, 4), subjects).assign(zz=subjects)
    assert len(set(load_tables(table).subjects)) == 4000


def test_score_that_is_correlated_with_the_measurements_groups_nothing(
    make_noise_table, load_tables
):
    table, factor = make_noise_table(), np.random.default_rng(1).normal(0, 2, 120)
    table = table.assign(**table.iloc[:, 2:].add(factor, axis=0), recall=(8 * factor).round())
    cohort = load_tables(table)
    assert (len(set(cohort.groups)), "recall" in cohort.table) == (120, True)


@pytest.mark.parametrize("template", ["c_{0}_HC_F_0{1}_MR_1", "{1}.x.{0}", "a b_{0}-{1}_z"])
def test_any_token_of_the_ids_may_be_the_subject(template, visit_table, load_tables):
    table = visit_table.drop(columns="id")
    table.insert(0, "scan id", list(map(template.format, SUBJECTS + 500, VISITS, strict=True)))
    with pytest.raises(StudyError, match="30 subjects") as error:
        load_tables(table)
    cohorts = [load_tables(table, **options) for options in parse_suggestions(error)]
    assert [len(set(cohort.subjects)) for cohort in cohorts] == [30, 120]


def test_excluded_column_that_identifies_subjects_raises(visit_table, load_tables):
    table = visit_table.assign(patient=SUBJECTS)
    with pytest.raises(StudyError, match="that column is excluded") as error:
        load_tables(table, exclude="patient")
    (options,) = parse_suggestions(error)
    assert len(set(load_tables(table, exclude="patient", **options).subjects)) == 30
    assert len(set(load_tables(table, exclude="patient", family=[]).groups)) == 120


def test_id_is_filled_down_if_the_rows_share_measurements(
    visit_table, load_tables, save_table, assert_reproducible
):
    cohort = load_tables(save_table(visit_table.assign(id=visit_table["id"].where(VISITS == 1))))
    assert list(cohort.subjects) == list(visit_table["id"][4 * SUBJECTS])
    assert cohort.data.tables[0].fill_down == ("id",)
    assert_reproducible(cohort)


def test_empty_scan_id_beside_a_subject_id_is_not_filled_down(visit_table, load_tables):
    table = visit_table.assign(subject=SUBJECTS, id=visit_table["id"].where(VISITS < 3))
    assert load_tables(table).data.tables[0].fill_down is None


def test_mostly_empty_id_raises_if_the_rows_share_nothing(make_noise_table, load_tables):
    table = make_noise_table()
    table["id"] = table["id"].where(np.arange(120) % 3 == 0)
    with pytest.raises(StudyError, match="empty in 80 of 120 rows") as error:
        load_tables(table)
    cohorts = [load_tables(table, **options) for options in parse_suggestions(error)]
    cohorts.append(load_tables({"frame": table, "fill_down": "id"}))
    assert [(len(c.ids), len(set(c.subjects))) for c in cohorts] == [
        (40, 40),
        (120, 120),
        (120, 40),
    ]


@pytest.mark.parametrize("id_column", ["NACCID", "id"])
def test_score_that_is_named_like_a_subject_stays_a_feature(id_column, visit_table, load_tables):
    scores = np.random.default_rng(0).normal(20, 6, 120).round()
    table = visit_table.drop(columns="id").assign(ANIMAL=scores, **{id_column: SUBJECTS})
    cohort = load_tables(table)
    assert (len(set(cohort.subjects)), "ANIMAL" in cohort.feature_sets["all"]) == (30, True)


def test_hexadecimal_subject_ids_are_not_scores(visit_table, load_tables):
    ids = np.array([f"{n}e{n * 97}" if n % 3 else f"{n}fa{n}" for n in range(1, 31)])
    table = visit_table.drop(columns="id").assign(subject=ids[SUBJECTS])  # 8e776 parses as inf
    table = table[np.random.default_rng(0).random(120) < 0.6]
    assert set(load_tables(table).subjects) == set(table["subject"])


@pytest.mark.parametrize(("correlation", "n_subjects"), [(0, 120), (0.6, 60)])
def test_files_that_reuse_ids_are_merged_only_if_they_share_measurements(
    correlation, n_subjects, make_noise_table, add_group_effects, load_tables, save_table,
    assert_reproducible,
):  # fmt: skip
    table = make_noise_table().assign(id=np.arange(120) // 2)
    parts = add_group_effects(table, table["id"], correlation).groupby("group")
    cohort = load_tables(*(save_table(part, f"{name}.csv") for name, part in parts))
    assert (len(cohort.ids), len(set(cohort.subjects))) == (120, n_subjects)
    assert_reproducible(cohort)


def test_reused_ids_raise_without_enough_measurements(make_noise_table, load_tables):
    table = make_noise_table(columns=2).assign(id=np.arange(120) // 2)
    parts = [part for _, part in table.groupby("group")]
    with pytest.raises(StudyError, match=r"share 60 ids.*id_prefix"):
        load_tables(*parts)
    for prefix, n_subjects in (("a:", 120), ("", 60)):
        cohort = load_tables({"frame": parts[0], "id_prefix": prefix}, parts[1])
        assert len(set(cohort.subjects)) == n_subjects


def test_deselected_id_column_plays_no_role(make_noise_table, load_tables):
    table = make_noise_table()
    scans = table.drop(columns="group").assign(scan=table["id"], id=np.roll(table["id"], 1))
    cohort = load_tables({"frame": scans, "id": "scan", "columns": "m*"}, table[["id", "group"]])
    assert list(cohort.table["m0"]) == list(table["m0"])


def test_unmatched_row_is_not_reported_as_lacking_a_subject(make_noise_table, load_tables):
    table = make_noise_table()
    scans = table.drop(columns="group").assign(subject=pd.Series(range(120)))[5:]
    reasons = load_tables(scans, table[["id", "group"]]).excluded_rows["reason"]
    assert list(reasons) == ["no match in table 1"] * 5
