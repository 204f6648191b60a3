import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import mannwhitneyu
from sklearn.metrics import roc_auc_score

from search.cohort import load_cohort, load_new_subjects, resolve_tasks
from search.cohort.targets import LABEL_HANDLERS
from search.cohort.validation.association import (
    build_class_contrasts,
    compute_association,
)
from search.cohort.validation.leakage import find_class_leakage
from search.config.data import DataConfig
from search.config.messages import StudyError
from trials.targets import TARGET_TYPES


@pytest.mark.parametrize(
    ("values", "positive", "expected"),
    [
        (["Control", "AD"], None, ("Control", "AD")),
        ([1.0, 0.0], None, ("0", "1")),
        ([True, False], None, ("False", "True")),
        ([1, 2], "1.0", ("2", "1")),
        (["sMCI", "cMCI"], "CMCI", ("sMCI", "cMCI")),
        (["AD", "MCI", "CN", "CN"], None, ("CN", "AD", "MCI")),
    ],
)
def test_positive_class_is_last(values, positive, expected, subject_table, load_tables):
    cohort = load_tables(subject_table.assign(group=np.resize(values, 40)))
    (task,) = resolve_tasks(cohort, None, positive)
    assert task.classes == expected
    assert list(np.array(expected)[task.target.values]) == list(cohort.labels[task.rows])
    assert resolve_tasks(cohort, [task.classes], None)[0].classes == expected


@pytest.mark.parametrize(
    ("values", "tasks", "message"),
    [
        (["sMCI", "cMCI"], None, "--positive"),
        ([1, 2], None, "--positive"),
        (["AD"], None, "only one class"),
        (["CN"] * 36 + ["AD"] * 4, None, "'AD' has 4"),
        (["CN", "AD"], [["CN", "ADD"]], "Did you mean 'AD'"),
    ],
)
def test_invalid_task_is_rejected(values, tasks, message, subject_table, load_tables):
    with pytest.raises(StudyError, match=message):
        resolve_tasks(load_tables(subject_table.assign(group=np.resize(values, 40))), tasks, None)


@pytest.mark.parametrize("word", ["NA", "None"])
def test_class_spelled_like_a_missing_value_is_reported(word, subject_table, load_tables):
    advice = f"not_missing: ['{word}']"
    three_classes = load_tables(subject_table.assign(group=[word, "CN", "AD", "AD"] * 10))
    assert any(
        notice.startswith("10 cells") and advice in notice for notice in three_classes.notices
    )
    two_classes = subject_table.assign(group=[word, "AD"] * 20)
    for tasks in (None, [[word, "AD"]]):
        with pytest.raises(StudyError, match=re.escape(advice)):
            resolve_tasks(load_tables(two_classes), tasks, None)
    with pytest.raises(StudyError, match="not_missing"):
        load_tables(two_classes, classes={"well": word})
    kept = load_tables(two_classes, not_missing=word)
    (task,) = resolve_tasks(kept, None, "AD")
    assert (task.classes, len(task.rows), kept.notices) == ((word, "AD"), 40, ())


def test_derived_classes(subject_table, load_tables):
    subject_table = subject_table.assign(
        CDR=[0, 0.5, 0, 1] * 10, group=["CN", "sMCI", "AD", "cMCI"] * 10
    )
    cohort = load_tables(
        subject_table, label="CDR", classes={"impaired": {"above": 0}}, exclude="group"
    )
    (task,) = resolve_tasks(cohort, None, None)
    assert (task.classes, list(task.target.values)) == (("0", "impaired"), [0, 1] * 20)
    cohort = load_tables(subject_table, classes={"MCI": ["smci", "cMCI"]})
    assert resolve_tasks(cohort, None, None)[0].classes == ("CN", "AD", "MCI")
    with pytest.raises(StudyError, match="overlap in 10 rows"):
        resolve_tasks(cohort, [["sMCI", "MCI"]], None)


LEAKING_COLUMNS = {
    "copy": lambda is_patient, noise: is_patient * 1,
    "noisy": lambda is_patient, noise: noise / 9 - is_patient,
    "one error": lambda is_patient, noise: np.r_[1, is_patient[1:]],
    "text": lambda is_patient, noise: np.where(is_patient, "donepezil", "no drug"),
    "codes": lambda is_patient, noise: np.where(is_patient, 2, np.where(noise > 0, 1, 3)),
}


@pytest.mark.parametrize("kind", LEAKING_COLUMNS)
def test_leaking_column_is_rejected_unless_listed(kind, subject_table, load_tables):
    is_patient = (subject_table["group"] == "Patient").to_numpy()
    subject_table = subject_table.assign(
        extra=LEAKING_COLUMNS[kind](is_patient, subject_table["tilt"].to_numpy())
    )
    for options in ({}, {"features": "*"}):
        with pytest.raises(StudyError, match="'extra' alone"):
            resolve_tasks(load_tables(subject_table, **options), None, None)
    for options in ({"include": "extra"}, {"exclude": "extra"}):
        assert len(resolve_tasks(load_tables(subject_table, **options), None, None)) == 1


@pytest.mark.parametrize(("n_rows", "n_columns"), [(10, 20), (16, 20), (30, 2000), (60, 300)])
def test_noise_gives_no_false_leakage(n_rows, n_columns):
    positive = np.arange(n_rows) % 2 == 0
    n_false_positives = 0
    for seed in range(8):
        noise = np.random.default_rng(seed).normal(size=(n_rows, n_columns))
        table = pd.DataFrame(noise > 0 if seed % 2 else noise, dtype=float)
        n_false_positives += (
            find_class_leakage(
                table, np.ones(n_columns, bool), np.arange(n_rows), positive, n_columns
            )
            is not None
        )
    assert n_false_positives == 0


def test_predictive_site_or_age_is_reported(subject_table, load_tables):
    rng = np.random.default_rng(0)
    is_patient = subject_table["group"] == "Patient"
    subject_table = subject_table.assign(
        site=np.where(is_patient ^ (subject_table.index < 5), 1, 2), age=rng.normal(70, 5, 40)
    )
    (notice,) = resolve_tasks(load_tables(subject_table), None, None)[0].notices
    assert notice.startswith("site alone predicts")
    older = subject_table["age"] + 8 * is_patient
    contrasts = build_class_contrasts(
        subject_table["id"].to_numpy(), [~is_patient.to_numpy(), is_patient.to_numpy()]
    )
    auc, p_value = compute_association(older.to_numpy(), contrasts)
    assert auc == pytest.approx(roc_auc_score(is_patient, older))
    test = mannwhitneyu(
        older[is_patient], older[~is_patient], use_continuity=False, method="asymptotic"
    )
    assert p_value == pytest.approx(test.pvalue)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("y", np.linspace(-1, 9, 40)),
        ("MMSE", np.arange(40) % 8 + 23),
        ("y", np.arange(40) % 12 + 50),
    ],
)
def test_label_with_many_numbers_selects_regression(
    name, values, subject_table, load_tables, save_table
):
    path = save_table(
        subject_table.drop(columns="group").assign(**{name: values}), sep=";", decimal=","
    )
    cohort = load_tables(path, label=name)
    (task,) = resolve_tasks(cohort, None, None)
    assert (cohort.data.continuous, task.name, task.classes, task.target.class_indices.any()) == (
        True,
        name,
        (),
        0,
    )
    np.testing.assert_allclose(task.target.values, values, rtol=1e-14)
    new = load_new_subjects(cohort.data, [path], ["size"], {})
    assert list(new.labels) == list(cohort.labels)


def test_text_label_cannot_be_continuous(subject_table, load_tables):
    with pytest.raises(StudyError, match="holds text, such as 'CN'"):
        load_tables(subject_table.assign(group=["CN", "AD"] * 20), continuous=True)


def test_consecutive_codes_are_classes_and_ambiguous_numbers_are_rejected(
    subject_table, load_tables
):
    codes = subject_table.assign(group=np.arange(40) % 8)
    assert len(resolve_tasks(load_tables(codes), None, None)[0].classes) == 8
    assert (
        resolve_tasks(load_tables(codes, continuous=True), None, None)[0].target.values.max() == 7
    )
    ambiguous = subject_table.assign(group=np.arange(40) % 8 * 10)
    with pytest.raises(StudyError, match="a regression target or class codes"):
        load_tables(ambiguous)
    assert len(resolve_tasks(load_tables(ambiguous, continuous=False), None, None)[0].classes) == 8
    assert not load_cohort(
        DataConfig(tables=ambiguous, label="group"), [["0", "10"]]
    ).data.continuous


def test_regression_label_is_checked_for_leakage_and_codes(subject_table, load_tables):
    subject_table = subject_table.drop(columns="group").assign(
        age=np.random.default_rng(1).normal(70, 8, 40)
    )
    assert resolve_tasks(load_tables(subject_table, label="age"), None, None)[0].notices == ()
    with pytest.raises(StudyError, match="'born' alone"):
        resolve_tasks(
            load_tables(
                subject_table.assign(born=(2020 - subject_table["age"]).round()), label="age"
            ),
            None,
            None,
        )
    for cell, message in ((-9999, "code for a missing value"), ("old", "not a finite number")):
        with pytest.raises(StudyError, match=message):
            load_tables(subject_table.assign(age=[cell, *subject_table["age"][1:]]), label="age")


def test_every_target_type_has_a_label_handler():
    assert LABEL_HANDLERS.keys() == TARGET_TYPES.keys()


def test_unknown_target_type_is_an_error(subject_table, load_tables):
    with pytest.raises(KeyError, match="ordinal"):
        resolve_tasks(replace(load_tables(subject_table), target_type="ordinal"), None, None)
