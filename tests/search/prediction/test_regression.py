"""A saved regression model. The features are synthetic."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, r2_score

from search import Study, StudyError, load_model, predict
from search.cli import main
from search.planning.builder import build_plan
from search.storage.directory import Manifest
from search.storage.results import read_validations
from tests.studies import generate_table, make_data_options, run_in_process

FAST_EVALUATION = {"outer": 5, "inner": 5, "repeats": 0, "importance": False}
RIDGE = {"embeddings": ["none"], "classifiers": ["ridge"]}


def make_age_table(n_subjects, seed):
    rng = np.random.default_rng(seed + 100)
    table = generate_table((("", n_subjects),), seed=seed)
    table[["id", "subject"]] = f"{seed}-" + table[["id", "subject"]]
    table["dx"] = 60 + 5 * table["m0"] + rng.normal(0, 5, n_subjects)
    return table.assign(centre=np.resize(["north", "south"], n_subjects))


def make_study(space=RIDGE, **evaluation):
    data = make_data_options(make_age_table(300, 0), continuous=True, site="centre", harmonize=True)
    return Study(data=data, space=space, evaluation=FAST_EVALUATION | evaluation)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return run_in_process(make_study(), tmp_path_factory.mktemp("study")).folder


def test_interval_covers_new_subjects_and_gap_is_independent_of_the_label(directory):
    new_subjects = make_age_table(5000, 1)
    model = load_model(directory)
    scored = model.score_table(new_subjects)
    covered = new_subjects["dx"].between(scored["predicted_low"], scored["predicted_high"])
    assert covered.mean() == pytest.approx(
        0.9, abs=0.04
    )  # over two standard errors of 300 subjects
    assert (scored["predicted"] - new_subjects["dx"]).corr(new_subjects["dx"]) < -0.6
    assert abs(scored["gap"].corr(new_subjects["dx"])) < 0.2
    assert model.score(new_subjects, new_subjects["dx"]) == pytest.approx(
        r2_score(new_subjects["dx"], scored["predicted"])
    )
    assert model.score_table(new_subjects.drop(columns="dx"))["gap"].isna().all()


def test_validation_is_computed_overall_and_by_site(directory, tmp_path, capsys):
    new_subjects = make_age_table(80, 2)
    new_subjects.loc[0, "dx"] = np.nan
    pd.concat([new_subjects, make_age_table(300, 0)[:5]]).to_csv(tmp_path / "new.csv", index=False)
    command = ["predict", directory, tmp_path / "new.csv", "--out", tmp_path / "out.csv"]
    for _ in range(2):
        assert main([*map(str, command), "--no-mlflow"]) == 0
    assert "Validated on 79 subjects" in capsys.readouterr().out
    written = pd.read_csv(tmp_path / "out.csv", index_col="id").loc[new_subjects["id"]]
    assert list(written["gap"].isna()) == list(new_subjects["dx"].isna())
    tested = written.assign(centre=new_subjects["centre"].to_numpy())[1:]
    (validation,) = read_validations(directory, Manifest.read(directory))
    groups = [tested, *(rows for _, rows in tested.groupby("centre"))]
    for rows, (_, row) in zip(groups, validation.metrics.iterrows(), strict=True):
        true_values, predicted = rows["label"], rows["predicted"]
        expected = {
            "r2": r2_score(true_values, predicted),
            "mae": mean_absolute_error(true_values, predicted),
            "r": true_values.corr(predicted),
            "coverage": true_values.between(rows["predicted_low"], rows["predicted_high"]).mean(),
        }
        for name, value in expected.items():
            assert row[name] == pytest.approx(value)
            assert row[f"{name}_low"] < value < row[f"{name}_high"]
    assert (
        "gap" not in predict(directory, new_subjects.drop(columns="dx"), mlflow=False).predictions
    )


def test_model_that_predicts_the_mean_warns(tmp_path):
    penalty = {"elastic_net": {"alpha": 1000, "l1_ratio": 1}}
    run_in_process(make_study(RIDGE | {"classifiers": penalty}), tmp_path)
    result = predict(tmp_path, make_age_table(20, 1), mlflow=False)
    np.testing.assert_allclose(result.predictions["predicted"], make_age_table(300, 0)["dx"].mean())
    assert result.predictions["warning"].str.contains("only predicts the mean").all()
    assert "only predicts the mean" in " ".join(result.notices)
    assert np.isnan(result.validation["r"][0])
    with pytest.warns(UserWarning, match="only predicts the mean"):
        load_model(tmp_path)


def test_controls_policy_is_rejected(directory):
    new_subjects = make_age_table(20, 1).assign(centre="west")
    for attempt in (
        lambda: predict(directory, new_subjects, new_sites="controls", mlflow=False),
        lambda: load_model(directory, new_sites="controls"),
        lambda: load_model(directory).set_params(new_sites="controls").predict(new_subjects),
        lambda: build_plan(make_study(outer="site", new_sites="controls")),
    ):
        with pytest.raises(StudyError, match=r"controls.*Choose `all` or `as_is`"):
            attempt()
    with pytest.raises(StudyError, match="shift of west") as raised:
        load_model(directory).predict(new_subjects)
    assert "controls" not in str(raised.value)
