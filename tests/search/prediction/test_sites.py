"""A harmonised model on sites that it was not trained on. The features are synthetic."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from search import Study, StudyError, load_model, load_results, predict
from search.cli import main
from search.planning.builder import build_plan
from search.tracking.content import build_study_runs
from search.tracking.records import MlflowModelSpec
from tests.studies import generate_table, make_data_options, run_in_process

FEATURES = [f"m{index}" for index in range(8)]
FAST_EVALUATION = {"repeats": 0, "importance": False, "outer": 3, "inner": 3}


def make_site_table(name, shift, seed):
    table = generate_table((("CN", 20), ("AD", 20)), effect=2.0, seed=seed).assign(centre=name)
    table[FEATURES] += shift
    table[["id", "subject"]] = name + table[["id", "subject"]]
    return table


TRAINING = pd.concat([make_site_table("A", 0, 0), make_site_table("B", 1, 1)], ignore_index=True)
NEW_SUBJECTS = pd.concat(
    [make_site_table("C", 4, 2), make_site_table("D", -3, 3)], ignore_index=True
)


def make_study(table, **evaluation):
    data = make_data_options(table, site="centre", harmonize=True)
    space = {"embeddings": ["none"], "classifiers": {"lda": {"shrinkage": 0.5}}}
    return Study(data=data, space=space, evaluation=FAST_EVALUATION | evaluation)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return run_in_process(make_study(TRAINING), tmp_path_factory.mktemp("study")).folder


@pytest.fixture(scope="module")
def mlflow_model(directory, tmp_path_factory):
    from mlflow import pyfunc

    from search.tracking.writers import save_mlflow_model

    contents = [item.content for item in build_study_runs(load_results(directory)).parent.artifacts]
    path = tmp_path_factory.mktemp("mlflow") / "model"
    save_mlflow_model(next(item for item in contents if isinstance(item, MlflowModelSpec)), path)
    return pyfunc.load_model(str(path))


@pytest.mark.parametrize(("site", "expected_name"), [("C", "C"), (None, r"\(blank\)")])
def test_every_interface_requires_a_policy_for_a_new_site(
    directory, mlflow_model, site, expected_name
):
    new_subjects = pd.concat(
        [TRAINING[:3], NEW_SUBJECTS[:3].assign(centre=site)], ignore_index=True
    )
    for score in (
        lambda table: predict(directory, table, mlflow=False),
        load_model(directory).predict_proba,
        mlflow_model.predict,
    ):
        with pytest.raises(StudyError, match=f"shift of {expected_name}: .* --new-sites"):
            score(new_subjects)


@pytest.mark.parametrize("policy", ["controls", "all", "as_is"])
def test_every_interface_applies_the_policy(directory, mlflow_model, tmp_path, policy):
    known = make_site_table("A", 0, 5)
    new_subjects = pd.concat([NEW_SUBJECTS, known], ignore_index=True).sample(
        frac=1, random_state=0
    )
    new_subjects.to_csv(tmp_path / "new.csv", index=False)
    command = ["predict", directory, tmp_path / "new.csv", "--out", tmp_path / "out.csv"]
    assert main([*map(str, command), "--new-sites", policy, "--no-mlflow"]) == 0
    written = pd.read_csv(tmp_path / "out.csv", index_col="id")
    for scored in (
        load_model(directory, new_sites=policy).score_table(new_subjects),
        mlflow_model.predict(new_subjects, params={"new_sites": policy}),
        copy.copy(mlflow_model.get_raw_model())
        .set_params(new_sites=policy)
        .score_table(new_subjects),
    ):
        np.testing.assert_allclose(scored["score"], written["score"][new_subjects["id"]], atol=1e-9)
    unaligned = load_model(directory).score_table(known)["score"]
    np.testing.assert_allclose(written["score"][known["id"]], unaligned, atol=1e-9)
    accuracy = (written["predicted"] == written["label"])[NEW_SUBJECTS["id"]].mean()
    assert accuracy < 0.65 if policy == "as_is" else accuracy > 0.8


def test_policy_without_enough_rows_is_rejected(directory):
    with pytest.raises(StudyError, match="3 subjects whose 'dx' is CN"):
        predict(directory, NEW_SUBJECTS.drop(columns="dx"), new_sites="controls", mlflow=False)
    with pytest.raises(StudyError, match="have fewer: C"):
        load_model(directory, new_sites="all").predict(NEW_SUBJECTS[:1])
    with pytest.raises(StudyError, match="controls"):
        load_model(directory, new_sites="control")


def test_model_of_one_site_treats_all_others_as_new(tmp_path):
    run_in_process(make_study(TRAINING[:40]), tmp_path)
    with pytest.raises(StudyError, match="shift of C, D"):
        load_model(tmp_path).predict(NEW_SUBJECTS)
    assert load_model(tmp_path, new_sites="controls").score(NEW_SUBJECTS, NEW_SUBJECTS["dx"]) > 0.8


def test_format_1_model_requires_a_policy(tmp_path):
    fixture = Path(__file__).parents[1] / "storage/format_1"
    directory = shutil.copytree(fixture / "study", tmp_path / "study")
    new_subjects = pd.read_csv(fixture / "new_subjects.csv").assign(centre="west", dx="CN")
    for policy, message in ((None, "shift of west"), ("controls", "Run its study again")):
        with pytest.raises(StudyError, match=message):
            load_model(directory, "CN vs AD", new_sites=policy).predict(new_subjects)
    assert len(load_model(directory, "CN vs AD", new_sites="all").predict(new_subjects)) == len(
        new_subjects
    )


@pytest.mark.parametrize("policy", ["controls", "all", None])
def test_held_out_site_scores_as_a_new_site(directory, tmp_path, policy):
    study = make_study(pd.concat([TRAINING, NEW_SUBJECTS[:40]]), outer="site", new_sites=policy)
    nested = run_in_process(study, tmp_path).predictions
    nested = nested.query("method == 'search' and features != 'confounds'").set_index("id")
    scored = load_model(directory, new_sites=policy or "as_is").score_table(NEW_SUBJECTS[:40])
    np.testing.assert_allclose(nested["score"][NEW_SUBJECTS["id"][:40]], scored["score"], atol=1e-5)


def test_study_with_an_inapplicable_policy_is_rejected():
    with pytest.raises(StudyError, match="outer: site"):
        build_plan(make_study(TRAINING, new_sites="all"))
    with pytest.raises(StudyError, match="these have fewer: C"):
        build_plan(
            make_study(
                pd.concat([TRAINING, NEW_SUBJECTS[18:40]]), outer="site", new_sites="controls"
            )
        )
