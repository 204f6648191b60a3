"""`format_2` was written by release 0.2.0 from generated data, and is never regenerated."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from search import load_model, load_results, predict
from search.report import write_report
from search.storage.models import FinalModel

FIXTURES = Path(__file__).with_name("format_2")
NEW_SUBJECTS = pd.read_csv(FIXTURES / "new_subjects.csv")
EXPECTED = pd.read_csv(FIXTURES / "expected.csv").groupby(["study", "features"])


def assert_expected_outputs(actual, study, features):
    expected = EXPECTED.get_group((study, features)).dropna(axis=1, how="all")
    for name in expected.columns.drop(["study", "features"]):
        if actual[name].dtype.kind == "f":
            np.testing.assert_allclose(actual[name], expected[name].astype(float), atol=1e-9)
        else:
            assert list(actual[name]) == list(expected[name])


@pytest.mark.filterwarnings("ignore:The model showed no skill")
@pytest.mark.parametrize(("study", "features"), EXPECTED.groups)
def test_models_give_the_same_predictions(study, features):
    actual = load_model(FIXTURES / study, features=features).score_table(NEW_SUBJECTS)
    assert_expected_outputs(actual, study, features)


@pytest.mark.parametrize("study", ["classes", "quantity"])
def test_report_is_written_and_training_subjects_are_recognised(study, tmp_path):
    directory = shutil.copytree(FIXTURES / study, tmp_path / study)
    write_report(load_results(directory))
    assert "chance" in (directory / "report.html").read_text()
    prediction = predict(directory, directory / "tables/synthetic.csv", mlflow=False)
    assert prediction.predictions["in_training"].all()


def test_mlflow_model_gives_the_same_predictions(tmp_path):
    from mlflow import pyfunc

    shutil.copytree(FIXTURES / "quantity/models/1-age-selected", tmp_path / "data")
    shutil.copy(FIXTURES / "MLmodel", tmp_path)
    assert_expected_outputs(
        pyfunc.load_model(str(tmp_path)).predict(NEW_SUBJECTS), "quantity", "selected"
    )


@pytest.mark.parametrize(
    ("study", "target_type"), [("classes", "classification"), ("quantity", "regression")]
)
def test_model_is_rewritten_in_the_current_format(study, target_type, tmp_path):
    assert load_results(FIXTURES / study).manifest.target_type == target_type
    estimator = load_model(FIXTURES / study)
    expected = estimator.score_table(NEW_SUBJECTS)
    estimator.model.write(tmp_path)
    model = FinalModel.read(tmp_path)
    assert (model.card.format_version, model.card.target_type) == (3, target_type)
    actual = estimator.set_params(model=model).score_table(NEW_SUBJECTS)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
