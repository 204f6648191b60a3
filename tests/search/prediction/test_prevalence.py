"""Probabilities are for the cohort's prevalence, or for a requested one, in every interface."""

import html
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import brier_score_loss

from search import SearchClassifier, Study, StudyError, load_model, load_results, predict
from search.cli import main
from search.report import write_report
from search.tracking.content import build_study_runs
from tests.studies import generate_table, make_data_options, run_in_process

SPACE = {"embeddings": ["none"], "classifiers": ["lda"]}
BINARY, MULTICLASS = (("CN", 180), ("AD", 20)), (("CN", 140), ("MCI", 40), ("AD", 20))
STORED_DIRECTORY = Path(__file__).parents[1] / "storage"


def run_study(table, directory, space=SPACE, outer=5):
    classes = list(table["dx"].unique())
    evaluation = {"outer": outer, "inner": 5, "repeats": 0, "importance": False}
    study = Study(
        data=make_data_options(table), tasks=[classes], space=space, evaluation=evaluation
    )
    return run_in_process(study, directory)


def generate_population(sizes):
    table = generate_table([(name, 10 * size) for name, size in sizes], effect=0.7, seed=1)
    return table.assign(id="N" + table["id"], subject="N" + table["subject"])


def read_report_text(results):
    write_report(results)
    page = (results.folder / "report.html").read_text()
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


@pytest.fixture(scope="module", params=[BINARY, MULTICLASS], ids=["binary", "multiclass"])
def sizes(request):
    return request.param


@pytest.fixture(scope="module")
def results(sizes, tmp_path_factory):
    return run_study(generate_table(sizes, effect=0.7), tmp_path_factory.mktemp("study"))


def test_default_probabilities_match_the_cohort_and_beat_a_constant(results, sizes):
    population = generate_population(sizes)
    scored = predict(results.folder, population.drop(columns="dx"), mlflow=False)
    nested = results.predictions.query("method == 'ensemble'")
    for name, size in sizes:
        for table in (scored.predictions, nested):
            assert table[f"probability_{name}"].mean() == pytest.approx(size / 200, abs=0.03)
    probabilities = scored.predictions["probability_AD"]
    assert brier_score_loss(population["dx"] == "AD", probabilities) < 0.1 * 0.9
    assert abs(results.results["calibration_intercept"][0]) < 0.2
    assert re.search(r"cohort's prevalence .*AD: 10%.*balanced", " ".join(scored.notices))


def test_requested_prevalence_follows_bayes_rule_in_every_interface(results, sizes, tmp_path):
    from mlflow import pyfunc

    from search.tracking.writers import save_mlflow_model

    table = generate_population(sizes)[::50].drop(columns="dx").reset_index(drop=True)
    requested, text, fractions = 0.3, "0.3", np.array([0.7, 0.3])
    if len(sizes) > 2:
        requested = {"AD": 0.5, "CN": 0.2, "MCI": 0.3}
        text, fractions = "AD=0.5,CN=0.2, MCI=0.3", np.array([0.2, 0.3, 0.5])
    columns = [f"probability_{name}" for name, _ in sizes]
    default = load_model(results.folder).score_table(table)
    expected = default[columns] * fractions / [size for _, size in sizes]
    expected = expected.div(expected.sum(axis=1), axis=0)

    table.to_csv(tmp_path / "new.csv", index=False)
    command = ["predict", results.folder, tmp_path / "new.csv", "--out", tmp_path / "out.csv"]
    assert main([*map(str, command), "--prevalence", text, "--no-mlflow"]) == 0
    save_mlflow_model(build_study_runs(results).parent.models[0].content, tmp_path / "model")
    logged = pyfunc.load_model(str(tmp_path / "model"))
    pd.testing.assert_frame_equal(logged.predict(table), default)
    model = load_model(results.folder, prevalence=requested)
    with_params = logged.predict(
        table, params={"prevalence": text if len(sizes) > 2 else requested}
    )
    logged.get_raw_model().set_params(prevalence=requested)
    written = pd.read_csv(tmp_path / "out.csv")
    for actual in (written, model.score_table(table), with_params, logged.predict(table)):
        np.testing.assert_allclose(actual[columns], expected)
        assert list(actual["predicted"]) == list(default["predicted"])
    np.testing.assert_allclose(model.predict_proba(table), expected[sorted(columns)])


@pytest.mark.parametrize(
    "prevalence",
    [
        0,
        1,
        10,
        np.nan,
        [0.1],
        {},
        {"FTD": 0.1},
        "CN=0.5,MCI=0.4,AD=0.3",
        "10%",
        "AD=x",
        "AD=0.1,CN",
        "AD=0.1,AD=0.2",
    ],
)
def test_invalid_prevalence_is_rejected(results, prevalence):
    with pytest.raises(StudyError, match=r"--prevalence.*expected"):
        load_model(results.folder, prevalence=prevalence)


def test_regression_model_rejects_a_prevalence():
    with pytest.raises(StudyError, match="applies to classes"):
        load_model(STORED_DIRECTORY / "format_2/quantity", prevalence=0.1)


def test_left_out_label_does_not_show_in_an_empty_models_probability(tmp_path):
    empty = {"embeddings": ["none"], "classifiers": {"elastic_net": {"C": 1e-4, "l1_ratio": 1}}}
    results = run_study(generate_table((("CN", 18), ("AD", 6))), tmp_path, empty, "loo")
    np.testing.assert_allclose(results.predictions["probability_AD"], 0.25)


def test_search_classifier_uses_the_training_or_requested_prevalence(sizes):
    table, population = generate_table(sizes, effect=0.7), generate_population(sizes)
    features = population.filter(like="m")
    model = SearchClassifier(SPACE, inner=5).fit(table.filter(like="m"), table["dx"])
    expected = population["dx"].value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(model.predict_proba(features).mean(axis=0), expected, atol=0.03)
    predicted = model.predict(features)
    model.set_params(prevalence=dict.fromkeys(model.classes_, 1 / len(sizes)))
    assert list(model.classes_[model.predict_proba(features).argmax(axis=1)]) == list(predicted)


@pytest.mark.parametrize("sizes", [BINARY], indirect=True)
def test_report_states_the_prevalence(results):
    text = read_report_text(results)
    assert "for this cohort's prevalence: 10.0% for AD." in text
    assert "guessing gives 0.090" in text
    assert "assume a prevalence" not in text


def test_earlier_format_keeps_equal_priors_and_can_be_moved(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "format_2/classes", tmp_path / "study")
    table = pd.read_csv(STORED_DIRECTORY / "format_2/new_subjects.csv")
    label = load_results(directory).study.data.label
    default, moved = (
        predict(directory, table.drop(columns=label), prevalence=value, mlflow=False)
        for value in (None, 0.1)
    )
    assert "equally common classes" in " ".join(default.notices)
    p = default.predictions["probability_AD"]
    np.testing.assert_allclose(moved.predictions["probability_AD"], p / (p + 9 * (1 - p)))
    text = read_report_text(load_results(directory))
    assert "assume a prevalence of 50%" in text
    assert "cohort's prevalence" not in text
