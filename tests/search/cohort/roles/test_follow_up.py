import numpy as np
import pandas as pd
import pytest

from search.config.messages import StudyError

HISTORIES = {
    "cn": ({0: "CN", 12: "CN", 36: "NL"}, "CN"),
    "ad": ({0: "Dementia", 12: "Dementia"}, "AD"),
    "stable": ({0: "MCI", 12: "", 36: "MCI"}, "sMCI"),
    "late": ({0: "MCI", 36: "MCI", 48: "AD"}, "sMCI"),
    "early": ({0: "MCI", 12: "MCI to Dementia"}, "cMCI"),
    "edge": ({0: "MCI", 24: "MCI", 36: "AD"}, "cMCI"),
    "short": ({0: "MCI", 24: "MCI", 36: ""}, "followed for less than 36 months"),
    "shortcn": ({0: "CN", 35: "CN"}, "followed for less than 36 months"),
    "reverter": ({0: "MCI", 12: "CN", 36: "MCI"}, "the diagnosis reverted"),
    "wavering": ({0: "MCI", 12: "AD", 24: "MCI", 36: "AD"}, "the diagnosis reverted"),
    "gap": ({0: "MCI", 24: "MCI", 48: "AD"},
            "progressed, but no visit shows whether within the horizon"),
    "decliner": ({0: "CN", 24: "MCI", 36: "MCI"}, "normal at baseline, and progressed"),
    "blank": ({0: "", 36: "MCI"}, "no diagnosis at baseline"),
}  # fmt: skip
EXPECTED = {subject: outcome for subject, (_, outcome) in HISTORIES.items()}


@pytest.fixture
def visits():
    rows = [
        (subject, month, dx)
        for subject, (history, _) in HISTORIES.items()
        for month, dx in history.items()
    ]
    table = pd.DataFrame(rows, columns=["subject", "months", "group"])
    return table.assign(x=np.sqrt(table.index), MMSE=30 - table["months"] / 6)[::-1]


def get_outcomes(cohort):
    excluded = cohort.excluded_rows.query("reason != 'not the baseline visit'")
    subjects = excluded["id"].str.partition("_")[0]
    return dict(
        zip([*cohort.subjects, *subjects], [*cohort.labels, *excluded["reason"]], strict=True)
    )


def build_dates(months):
    return pd.to_datetime(
        [pd.Timestamp("2017-03-20") + pd.DateOffset(months=month) for month in months]
    )


TIME_ENCODERS = {
    "months": lambda months: months,
    "days": lambda months: (months * 365 / 12).round(),
    "Years_bl": lambda months: months / 12,
    "visit": lambda months: months.map("m{:02d}".format).replace("m00", "bl"),
    "date": build_dates,
    "exam date": lambda months: build_dates(months).strftime("%d/%m/%Y"),
}


@pytest.mark.parametrize("column", TIME_ENCODERS)
def test_outcomes_are_independent_of_the_time_unit(column, visits, load_tables):
    table = visits.drop(columns="months").assign(
        **{column: TIME_ENCODERS[column](visits["months"])}
    )
    cohort = load_tables(table, follow_up=True)
    assert get_outcomes(cohort) == EXPECTED
    assert set(cohort.table["MMSE"]) == {30}
    assert cohort.annual_change["MMSE"].to_numpy() == pytest.approx(-2, rel=0.01)


def test_visits_without_a_scan_count_despite_where(visits, load_tables):
    clinic, scans = (
        visits.drop(columns="x"),
        visits.query("months == 0")[["subject", "months", "x"]],
    )
    cohort = load_tables(clinic, scans, follow_up=True, where={"MMSE": {"min": 30}})
    assert sorted(cohort.labels) == ["AD", "CN", "cMCI", "cMCI", "sMCI", "sMCI"]


def test_horizon_and_tolerance_are_configurable(visits, load_tables):
    outcomes = get_outcomes(load_tables(visits, follow_up={"horizon": 24}))
    assert (outcomes["edge"], outcomes["short"], outcomes["early"]) == ("sMCI", "sMCI", "cMCI")
    assert get_outcomes(load_tables(visits, follow_up={"tolerance": 12}))["gap"] == "cMCI"


def test_scans_after_conversion_are_excluded(visits, load_tables, get_row_reasons):
    cohort = load_tables(visits, follow_up=True, visits="all")
    assert "edge_24" in cohort.ids
    assert get_row_reasons(cohort)["edge_36"] == "scanned after conversion"


def test_ambiguous_time_or_diagnosis_is_rejected(visits, load_tables):
    with pytest.raises(StudyError, match="unit"):
        load_tables(visits.rename(columns={"months": "time"}), follow_up=True)
    other = visits.replace({"NL": "FTD"})
    with pytest.raises(StudyError, match="does not know the diagnoses 'FTD'"):
        load_tables(other, follow_up=True)
    assert "cn" not in load_tables(other, follow_up={"other": "FTD"}).subjects
    ambiguous = visits.assign(
        seen=(build_dates(visits["months"]) - pd.Timedelta(days=15)).strftime("%d/%m/%Y")
    )
    with pytest.raises(StudyError, match="day or the month first"):
        load_tables(ambiguous, follow_up=True, time="seen")
    time_config = {"column": "seen", "format": "%d/%m/%Y"}
    assert list(load_tables(ambiguous, follow_up=True, time=time_config).labels) == list(
        load_tables(visits, follow_up=True).labels
    )
    with pytest.raises(StudyError, match="which visit came first"):
        load_tables(visits.drop(columns="months"), visits="baseline")


@pytest.fixture
def yearly_visits():
    """Return five yearly visits of ten subjects; odd ones have dementia at the last."""
    rows = [
        {
            "person": f"p{subject}",
            "date": f"201{year}-01-20",
            "group": "AD" if subject % 2 and year == 4 else "MCI",
            "size": subject * 1.3 + year / 10,
        }
        for subject in range(10)
        for year in range(5)
    ]
    return pd.DataFrame(rows)


def test_time_counts_from_the_first_row_with_features(yearly_visits, load_tables):
    yearly_visits.loc[yearly_visits["date"] < "2011", "size"] = None
    cohort = load_tables(yearly_visits, follow_up=True)
    assert list(cohort.labels) == ["sMCI", "cMCI"] * 5
    assert cohort.table["size"][0] == 0.1


def test_scan_long_after_the_first_visit_is_excluded(yearly_visits, load_tables, get_row_reasons):
    scans = yearly_visits[::5].drop(columns=["group", "date"]).assign(scan_date="2010-02-15")
    scans.loc[5, "scan_date"] = "2014-02-15"
    cohort = load_tables(scans, yearly_visits.drop(columns="size"), follow_up=True)
    assert set(yearly_visits["person"]) - set(cohort.subjects) == {"p1"}
    assert "scanned over 6 months from baseline" in get_row_reasons(cohort).values()


def test_normal_converters_are_labelled_on_request(visits, load_tables):
    assert any(
        "normal_converters" in notice for notice in load_tables(visits, follow_up=True).notices
    )
    outcomes = get_outcomes(load_tables(visits, follow_up={"normal_converters": True}))
    assert outcomes == EXPECTED | {"decliner": "cCN"}


def test_final_diagnosis_copied_to_every_visit_is_rejected(yearly_visits, load_tables):
    yearly_visits["group"] = np.repeat(["CN", "AD"] * 5, 5)
    with pytest.raises(StudyError, match="No subject's 'group' changes"):
        load_tables(yearly_visits, follow_up=True)
    assert len(load_tables(yearly_visits, visits="baseline").ids) == 10
