from dataclasses import astuple

import numpy as np
import pytest

from search.cohort import load_cohort
from search.cohort.synthetic import synthetic_cohort
from search.config.messages import StudyError

DEFAULT_FEATURES = ("town", "size", "depth", "tilt", "pace", "load")


@pytest.fixture(scope="module")
def brain_table():
    return synthetic_cohort(sizes={"CN": 20, "AD": 20}).rename(columns={"diagnosis": "group"})


@pytest.mark.parametrize(
    "column",
    ["MMSE", "mmse_total", "CDR", "CDR-SB", "ADAS13", "MoCA", "FAQTOTAL", "RAVLT_immediate",
     "total_UPDRS", "Visit", "VISCODE", "Years_bl", "MR Delay", "scan_date", "months", "DX_bl",
     "IMAGEUID", "family_id", "Unnamed: 0", "site", "ICV", "time_to_conversion", "OS",
     "PFS.time", "Overall Survival (Months)", "age_at_death", "blood_complete"],
)  # fmt: skip
def test_column_with_an_inferred_role_is_a_feature_only_if_listed(
    column, subject_table, load_tables
):
    subject_table = subject_table.assign(**{column: np.random.default_rng(1).integers(1, 5, 40)})
    assert load_tables(subject_table).feature_sets["all"] == DEFAULT_FEATURES
    assert load_tables(subject_table, features="*").feature_sets["selected"] == DEFAULT_FEATURES
    assert len(load_tables(subject_table, include=column.lower()).feature_sets["all"]) == 7


@pytest.mark.parametrize(
    "column",
    [
        "air_time1",
        "total_time",
        "lipid",
        "Amyloid",
        "years_education",
        "ACE_CD143",
        "ID2",
        "IOP_OS",
        "Survivin",
        "ANIMALS",
        "trials_completed",
    ],
)
def test_column_with_a_similar_name_is_a_feature(column, subject_table, load_tables):
    assert (
        column
        in load_tables(subject_table.assign(**{column: subject_table["pace"] ** 2})).feature_sets[
            "all"
        ]
    )


def test_every_excluded_column_has_a_reason(subject_table, load_tables):
    extra = {
        "X": range(40, 0, -1),
        "one": 1,
        "none": np.nan,
        "note": list(map(chr, range(200, 240))),
    }
    cohort = load_tables(subject_table.assign(**extra), exclude="t*")
    assert dict(cohort.excluded_columns[["column", "reason"]].to_numpy()) == {
        "id": "an id",
        "group": "the label",
        "town": "listed under `exclude`",
        "tilt": "listed under `exclude`",
        "X": "row numbers",
        "one": "constant",
        "none": "empty",
        "note": "text with many values",
    }


def test_non_imaging_columns_beside_regions_must_be_listed(brain_table, load_tables):
    assert {
        name: len(columns) for name, columns in load_tables(brain_table).feature_sets.items()
    } == {"both": 162}
    cohort = load_tables(brain_table, features=["volumes", "thickness"], include="age")
    assert {name: len(columns) for name, columns in cohort.feature_sets.items()} == {
        "volumes": 95,
        "thickness": 69,
    }
    sets = {"limbic": ["*hippocampus"], "clinical": {"columns": ["ADAS*", "mmse"]}}
    assert load_tables(brain_table, features=sets).feature_sets == {
        "limbic": ("Left-Hippocampus", "Right-Hippocampus"),
        "clinical": ("ADAS11", "MMSE"),
    }


def test_few_regions_do_not_exclude_other_features(subject_table, load_tables):
    subject_table = subject_table.assign(
        **{"Left-Hippocampus": subject_table["size"] + 1, "CSF": subject_table["load"] + 1}
    )
    assert len(load_tables(subject_table).feature_sets["all"]) == 8


def test_site_and_confounds_add_a_confounds_only_set(brain_table, load_tables):
    brain_table = brain_table.assign(site=brain_table["site"].str[-1].astype(int))
    cohort = load_tables(
        brain_table, site="SITE", confounds=["age", "sex"], head_size=True, harmonize=True
    )
    assert cohort.feature_sets["confounds"] == ("site", "age", "sex")
    assert list(cohort.data.features["confounds"].space.embeddings) == ["none"]
    assert (cohort.site, cohort.head_size, cohort.table["site"].dtype) == ("site", "eTIV", object)
    assert load_tables(brain_table).site is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "grop"}, "--label.*Did you mean 'group'"),
        ({"id": "nobody"}, "--id"),
        ({"exclude": "sise"}, "Did you mean 'size'"),
        ({"include": "group"}, "names the label"),
        ({"features": "thickness"}, "no column is such a measure"),
        ({"features": {"confounds": ["size"]}}, "reserved"),
        ({"exclude": "*"}, "No column is left"),
        ({"head_size": True}, "no intracranial volume"),
        ({"confounds": "group"}, "cannot also be a confound"),
        ({"where": {"town": "Zurich"}}, "Did you mean 'Zürich'"),
        ({"classes": {"ill": ["Patiant"]}}, "Did you mean 'Patient'"),
    ],
)
def test_invalid_option_error_suggests_a_fix(options, message, subject_table, load_tables):
    with pytest.raises(StudyError, match=message):
        load_tables(subject_table, **options)


def test_where_logs_every_excluded_row(subject_table, load_tables):
    subject_table.loc[0, "pace"] = np.nan
    cohort = load_tables(subject_table, where={"PACE": {"min": 45, "below": 60}, "town": "zürich"})
    kept = subject_table.query("45 <= pace < 60 and town == 'Zürich'")
    assert list(cohort.ids) == list(kept["id"])
    assert sorted([*cohort.ids, *cohort.excluded_rows["id"]]) == list(subject_table["id"])
    assert cohort.excluded_rows["reason"].nunique() == 3


def test_failed_scans_are_flagged_and_kept(brain_table, load_tables):
    brain_table = brain_table.copy()
    volumes = brain_table.filter(like="_volume").columns
    brain_table.loc[0, volumes] *= 0.2
    brain_table.loc[1, "lh_cuneus_thickness"] = 0
    brain_table.loc[2, "rh_cuneus_thickness"] = 25
    brain_table.loc[3, "eTIV"] = 12000
    cohort = load_tables(brain_table)
    assert set(cohort.flagged_rows["id"]) == set(brain_table["id"][:4])
    assert np.isnan(cohort.table["lh_cuneus_thickness"][1])


@pytest.mark.parametrize(
    "name", ["Research Group", "converted", "outcome", "DEMENTED", "disease_duration", "NP3TOT"]
)
def test_diagnosis_derived_column_is_a_feature_only_if_listed(name, subject_table, load_tables):
    subject_table[name] = np.arange(40) % 3
    assert name not in load_tables(subject_table).feature_sets["all"]
    assert name in load_tables(subject_table, include=[name]).feature_sets["all"]


def test_leading_unique_integer_column_is_not_a_feature(subject_table, load_tables):
    subject_table = subject_table.drop(columns="id")
    subject_table.insert(
        0, "Teilnehmer", np.random.default_rng(0).choice(90_000, 40, replace=False)
    )
    assert "Teilnehmer" not in load_tables(subject_table).feature_sets["all"]


def test_exclusion_reason_describes_the_failed_condition(subject_table, load_tables):
    cohort = load_tables(
        subject_table, where={"town": "Malmö", "pace": {"min": 45}, "id": {"other_than": "0004"}}
    )
    assert set(cohort.excluded_rows["reason"]) >= {
        "`where`: town is not Malmö",
        "`where`: pace is under 45",
    }


def test_combined_sets_and_per_set_corrections(brain_table, load_tables):
    sets = {
        "whole": {"combine": ["thickness", "limbic", "clinical"]},
        "limbic": {"columns": "*Hippocampus", "head_size": True, "harmonize": True},
        "clinical": {"columns": ["MMSE", "age"], "confounds": []},
        "other": {"columns": "*Amygdala", "confounds": "apoe4"},
    }
    cohort = load_tables(brain_table, features=sets, confounds="SEX", site="site")
    sizes = [len(columns) for columns in cohort.feature_sets.values()]
    assert sizes == [72, 2, 2, 2, 68, 2]
    assert [astuple(cohort.get_corrections(name)) for name in ("limbic", "clinical", "other")] == [
        (("sex",), "eTIV", True),
        ((), None, False),
        (("APOE4",), None, False),
    ]
    assert {"eTIV", "APOE4", "sex", "site"} < set(cohort.table)
    assert load_cohort(cohort.data).data == cohort.data


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"x": {"combine": ["a", "bb"]}, "a": "size", "bc": "tilt"}, "'bb', which is not a set"),
        ({"x": {"combine": ["a", "x"]}, "a": "size"}, "'x', which is not a set"),
        ({"x": {"combine": ["a", "a"]}, "a": "size"}, "twice"),
        ({"x": {"combine": ["both", "area"], "columns": "size"}}, "either"),
        ({"x": {"columns": "size", "harmonize": True}}, "needs `site`"),
    ],
)
def test_invalid_feature_set_is_rejected(sets, message, subject_table, load_tables):
    with pytest.raises(ValueError, match=message):
        load_tables(subject_table, features=sets)


def test_dementia_ratings_and_form_status_are_known_by_their_values(subject_table, load_tables):
    rng = np.random.default_rng(0)
    excluded = {name: rng.choice([0, 0.5, 1, 2], 40) for name in ("Gedaechtnis", "Orientierung")}
    excluded["interview"] = rng.choice(["Complete", "Incomplete"], 40)
    table = subject_table.assign(**excluded, half_steps=rng.choice([0, 0.5, 1, 1.5, 2], 40))
    assert load_tables(table).feature_sets["all"] == (*DEFAULT_FEATURES, "half_steps")
    assert set(excluded) < set(load_tables(table, include=list(excluded)).feature_sets["all"])
