import os
import shutil

import numpy as np
import pandas as pd
import pytest

from search import Study
from search.report import write_report
from search.storage.results import load_results
from search.tracking import TrackedValidation, Tracker
from tests.search.tracking.servers import start_ui
from tests.studies import SMALL_SPACE, generate_table, make_data_options, run_in_process

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # these tests read stores with MLflow's client

# Names with characters that are special in formulas, queries, metric keys, HTML and paths.
CASE, CONTROL, FEATURES = "=A'D (50%)", 'C,"N"', "<b>../x[1]</b>"


@pytest.fixture(scope="session")
def cohort():
    table = generate_table(((CONTROL, 16), (CASE, 14), ("third", 12)), n_features=6)
    table["count"] = np.arange(len(table)) % 7 * 100
    table["hand"] = np.where(np.arange(len(table)) % 3, "right", "left")
    table.loc[3, "m1"] = np.nan
    return table


@pytest.fixture(scope="session")
def simple_study(cohort, tmp_path_factory):
    """One search, whose final LLE model contains subject data."""
    study = Study(
        name="simple's `study`",
        data=make_data_options(cohort, where={"id": {"other_than": ["scan0001"]}}),
        tasks=[[CONTROL, CASE]],
        space={
            "embeddings": {"lle": {"neighbors": [6, 10], "dimensions": [2, 4]}},
            "classifiers": {"elastic_net": {"C": [0.1, 1], "l1_ratio": [0.5]}},
        },
        evaluation={"outer": 3, "inner": 3, "repeats": 2},
    )
    root = tmp_path_factory.mktemp("tracking")
    write_report(run_in_process(study, root / "on the head"))
    return load_results((root / "on the head").rename(root / "fetched"))


@pytest.fixture(scope="session")
def multi_task_study(cohort, tmp_path_factory):
    """Two searches, one of three classes, with a published protocol."""
    study = Study(
        name="broad",
        data=make_data_options(cohort, features={FEATURES: ["m*"]}),
        tasks=[[CONTROL, CASE], [CONTROL, CASE, "third"]],
        space=SMALL_SPACE,
        evaluation={"outer": 3, "inner": 3, "repeats": 2, "paper": {}, "importance": False},
    )
    return run_in_process(study, tmp_path_factory.mktemp("tracking") / "broad")


@pytest.fixture(scope="session")
def regression_study(cohort, tmp_path_factory):
    """Regression on two feature sets and their combination, with ten repeats."""
    score = 2 * cohort["m0"] + np.random.default_rng(0).normal(size=len(cohort))
    feature_sets = {
        "both": {"combine": ["a b", "a-b"]},
        "a b": ["m0", "m2"],
        "a-b": ["m3", "m4", "m5"],
    }
    study = Study(
        name="combined",
        data=make_data_options(cohort.assign(dx=score), continuous=True, features=feature_sets),
        space={"embeddings": {"none": {}, "pca": {"dimensions": [1]}}},
        evaluation={"outer": 3, "inner": 3, "repeats": 10, "importance": False},
    )
    return run_in_process(study, tmp_path_factory.mktemp("tracking") / "combined")


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    from search.tracking.store import create_database

    create_database(path := tmp_path_factory.mktemp("tracking") / "mlflow.db")
    return path


@pytest.fixture(scope="session")
def validation():
    return TrackedValidation(
        key="it's new",
        task="a task",
        features=FEATURES,
        classes=(CONTROL, CASE),
        tables=("scan0900.csv",),
        synthetic=True,
        metrics={"auc": 0.75, "auc_low": np.nan},
        roc=pd.DataFrame(
            {"class": CASE, "false_positive_rate": [0, 1], "true_positive_rate": [0, 1]}
        ).assign(threshold=0.123456789),
        confusion=pd.DataFrame({"label": [CONTROL, CASE], "right": [3, 4]}),
        roc_png=b"a picture",
        predictions=pd.DataFrame({"id": ["scan0901"], "score": [0.123456789]}),
    )


@pytest.fixture(scope="session")
def project(simple_study, tmp_path_factory):
    """A working directory with special characters, whose default store has `simple_study`."""
    directory = tmp_path_factory.mktemp("tracking") / 'it\'s "é" %41 #1 :x?'
    directory.mkdir()
    for name in ("search", "mlflow", "uvicorn"):
        (directory / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("PYTHONPATH", ".")
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        with Tracker() as tracker:
            return directory, tracker.log_study(simple_study.folder)


@pytest.fixture(scope="session")
def ui(
    simple_study, multi_task_study, regression_study, empty_store, make_client, tmp_path_factory
):
    """A UI server. More than one page of runs is newer than its oldest study."""
    directory = tmp_path_factory.mktemp("a project")
    shutil.copy(empty_store, directory)
    with start_ui(
        directory,
        [simple_study.folder, multi_task_study.folder, regression_study.folder],
        make_client,
    ) as server:
        yield server


@pytest.fixture
def copied_project(project, tmp_path, monkeypatch):
    """The working directory, with a copy of the store that a test may modify."""
    directory = shutil.copytree(project[0], tmp_path / "copy")
    monkeypatch.chdir(directory)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return directory


@pytest.fixture(scope="session")
def make_client():
    from mlflow import MlflowClient
    from sqlalchemy import URL

    return lambda directory: MlflowClient(
        URL.create("sqlite", database=str(directory / "mlflow.db")).render_as_string()
    )
