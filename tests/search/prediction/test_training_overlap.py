"""Training subjects, their relatives and the study's inclusion criteria in a new table."""

import html

import numpy as np
import pandas as pd
import pytest

from search import Study, load_model, load_results, predict
from search.cli import main
from search.cohort import find_near_duplicates_by_row
from search.storage.results import read_validations
from tests.studies import generate_table, make_data_options, run_in_process

EVALUATION = {"outer": 3, "inner": 3, "repeats": 0, "importance": False}


def make_table(prefix, seed, n_subjects=60, **columns):
    table = generate_table((("", n_subjects),), n_features=12, seed=seed)
    table[["id", "subject"]] = prefix + table[["id", "subject"]]
    table["dx"] = 60 + 8 * table["m0"] + np.random.default_rng(seed).normal(0, 4, n_subjects)
    families = [f"{prefix}{index // 2}" for index in range(n_subjects)]
    return table.assign(**{"group": "CN", "Family_ID": families} | columns)


@pytest.fixture(scope="module")
def training():
    return make_table("T", 0)


@pytest.fixture(scope="module")
def directory(training, tmp_path_factory):
    data = make_data_options(training, continuous=True, where={"group": "CN"})
    space = {"embeddings": ["none"], "classifiers": ["ridge"]}
    study = Study(data=data, space=space, evaluation=EVALUATION)
    return run_in_process(study, tmp_path_factory.mktemp("study")).folder


@pytest.fixture
def without_report(monkeypatch):
    monkeypatch.setattr("search.report.write_report", lambda results: None)


def score_rows(directory, *tables, validation=False):
    table = pd.concat(tables, ignore_index=True)
    return predict(directory, table, validation=validation, mlflow=False)


def test_near_duplicate_flag_does_not_depend_on_other_rows():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=(200, 12))
    noise = np.linspace(0.01, 0.6, 60)[:, None] * rng.normal(size=(60, 12))
    new = np.vstack([reference[:60] + noise, rng.normal(size=(200, 12))])
    flags = find_near_duplicates_by_row(reference, new)
    assert flags[:8].all()
    assert not flags[:60].all()  # so some rows are near the threshold
    assert not flags[60:].any()
    with_copies = find_near_duplicates_by_row(reference, np.vstack([new, reference]))
    assert list(with_copies) == [*flags, *[True] * 200]
    assert [find_near_duplicates_by_row(reference, row[None])[0] for row in new[:60]] == [
        *flags[:60]
    ]


def test_other_visit_of_a_renamed_subject_is_excluded_but_not_in_training(
    directory, training, without_report
):
    new = make_table("N", 1)
    renamed = training[:1].assign(id="copy", subject=new["subject"][0], Family_ID="none1")
    result = score_rows(directory, renamed, new.assign(Family_ID=new["subject"]), validation=True)
    assert list(result.predictions.query("in_training")["id"]) == ["copy"]
    assert list(result.predictions.query("related_to_training")["id"]) == [new["id"][0]]
    assert result.validation["subjects"][0] == 59


def test_relatives_are_not_validated(directory, without_report):
    new = make_table("N", 1)
    new.loc[:9, "Family_ID"] = [f"T{index}" for index in range(10)]
    new.loc[10:12, "Family_ID"] = None
    result = score_rows(directory, new, validation=True)
    assert not result.predictions["in_training"].any()
    assert list(result.predictions["related_to_training"]) == [True] * 10 + [False] * 50
    errors = (result.predictions["predicted"] - new["dx"])[10:]
    assert result.validation["mae"][0] == pytest.approx(errors.abs().mean())
    assert "10 rows are of relatives" in " ".join(result.notices)
    notices = score_rows(directory, new.drop(columns="Family_ID")).notices
    assert "lack 'Family_ID'" in " ".join(notices)


def test_training_subjects_get_their_held_out_gap(directory, training):
    new = make_table("N", 1, 5)
    renamed = training[5:6].assign(id="copy", subject="copy")
    later_visit = make_table("L", 2, 3)[:1].assign(subject=training["subject"][6])
    relabelled = training[7:8].assign(dx=99.0)
    result = score_rows(directory, training[:5][::-1], renamed, later_visit, relabelled, new)
    nested = load_results(directory).predictions.query("method == 'ensemble'").set_index("id")
    held_out = nested["gap"][training["id"][[4, 3, 2, 1, 0, 5]]]
    expected = [*held_out, np.nan, np.nan, *load_model(directory).score_table(new)["gap"]]
    np.testing.assert_allclose(result.predictions["gap"], expected)
    assert "`gap` is blank in 2 rows" in " ".join(result.notices)


def test_validation_names_the_failed_inclusion_criteria(directory):
    patients = make_table("P", 3, group=["AD"] * 40 + [None] * 5 + ["CN"] * 15)
    result = score_rows(directory, patients, validation=True)
    page = html.unescape((directory / "report.html").read_text())
    assert "External validation, outside the study's inclusion criteria." in page
    for text in (" ".join(result.notices), page):
        assert "group is not CN in 40 of 60 rows" in text
        assert "group is missing in 5 of 60 rows" in text


def test_rows_that_meet_the_criteria_get_no_notice(directory, without_report):
    controls = make_table("C", 4)
    assert "criteria" not in " ".join(score_rows(directory, controls, validation=True).notices)
    notices = score_rows(directory, controls.drop(columns="group"), validation=True).notices
    assert "could not be checked: group is missing in 60 of 60" in " ".join(notices)


def test_no_validation_scores_without_storing(directory, tmp_path):
    make_table("Q", 5, group="AD").to_csv(tmp_path / "new.csv", index=False)
    manifest = load_results(directory).manifest
    n_before = len(read_validations(directory, manifest))
    command = ["predict", directory, tmp_path / "new.csv", "--out", tmp_path / "out.csv"]
    assert main([*map(str, command), "--no-validation"]) == 0
    assert pd.read_csv(tmp_path / "out.csv")["gap"].notna().all()
    assert len(read_validations(directory, manifest)) == n_before
