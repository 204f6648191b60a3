"""`format_1` was written by the first release from generated data, and is never regenerated."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from search import load_model, load_results, predict, run
from search.storage.files import read_table

FIXTURES = Path(__file__).with_name("format_1")
EXPECTED = read_table(FIXTURES / "expected.csv").groupby(["task", "features"])


@pytest.mark.parametrize(("task", "features"), EXPECTED.groups)
def test_models_give_the_same_predictions(task, features):
    expected = EXPECTED.get_group((task, features)).dropna(axis=1, how="all")
    numeric = expected.filter(regex="^(score|probability)")
    new_subjects = FIXTURES / "new_subjects.csv"
    for actual in (
        predict(
            FIXTURES / "study", new_subjects, task=task, features=features, mlflow=False
        ).predictions,
        load_model(FIXTURES / "study", task, features).score_table(pd.read_csv(new_subjects)),
    ):
        assert list(actual["predicted"]) == list(expected["predicted"])
        np.testing.assert_allclose(actual[numeric.columns], numeric, atol=1e-9)


def test_rerun_archives_the_unchanged_results_and_writes_a_report(tmp_path):
    original = load_results(FIXTURES / "study")
    assert original.manifest.primary_method == "search"
    shutil.copytree(FIXTURES / "study", tmp_path / "study")
    rerun = run(tmp_path / "study/study.yaml", mlflow=False, quiet=True)
    assert rerun.folder == tmp_path / "study"
    assert rerun.manifest.primary_method == "ensemble"
    archived = load_results(rerun.folder / "earlier/1")
    pd.testing.assert_frame_equal(archived.trials, original.trials)
    pd.testing.assert_frame_equal(archived.predictions, original.predictions)
    assert (rerun.folder / "report.html").exists()
