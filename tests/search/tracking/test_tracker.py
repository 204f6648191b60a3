import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pandas as pd
import psutil
import pytest

from search import load_model
from search.tracking import Tracker, TrackingError
from search.tracking.content import build_study_runs
from search.tracking.records import DESCRIPTION_TAG
from tests.processes import filter_by_command, wait_until

LOG_SCRIPT = """
import logging, os, sys
from search.tracking import Tracker

before = dict(os.environ), list(logging.root.handlers)
with Tracker() as tracker:
    tracker.log_study(sys.argv[1])
assert "mlflow" not in sys.modules
assert before == (dict(os.environ), logging.root.handlers)
"""
PREDICT_SCRIPT = """
import sys
import mlflow, pandas

model = mlflow.pyfunc.load_model(sys.argv[1])
logged = mlflow.pyfunc.load_model(sys.argv[2], dst_path=".")  # MLflow misparses "#" in paths
table = pandas.read_pickle("new.pickle")
assert model.metadata.get_output_schema().input_names()[0] == "predicted"
assert set(model.metadata.get_output_schema().input_names()) == set(model.predict(table))
pandas.to_pickle([model.predict(table), logged.predict(table.convert_dtypes())], "scored.pickle")
"""


def list_artifact_paths(client, run_id, directory=None):
    return {
        name
        for artifact in client.list_artifacts(run_id, directory)
        for name in (
            list_artifact_paths(client, run_id, artifact.path)
            if artifact.is_dir
            else [artifact.path]
        )
    }


def assert_logged_once(client, results):
    study = build_study_runs(results)
    experiment = client.get_experiment_by_name("neurofold").experiment_id
    runs = client.search_runs([experiment])
    expected = {run.key: run for run in (study.parent, *study.children)}
    assert sorted(run.data.tags["neurofold.key"] for run in runs) == sorted(expected)
    (parent,) = [run.info.run_id for run in runs if "mlflow.parentRunId" not in run.data.tags]
    for run in runs:
        record = expected[run.data.tags["neurofold.key"]]
        assert run.data.tags.get("mlflow.parentRunId", parent) == parent
        assert (run.info.status, run.info.run_name) == ("FINISHED", record.name)
        assert (run.data.metrics, run.data.params) == (record.metrics, record.params)
        assert len(list_artifact_paths(client, run.info.run_id)) >= len(
            {artifact.name for artifact in record.artifacts}
        )


def test_moved_study_is_logged_to_the_working_directory(project, simple_study, make_client):
    directory, logged = project
    client = make_client(directory)
    assert (logged.already_logged, logged.subjects_withheld) == (False, False)
    assert logged.store_uri == f"sqlite:///{directory}/mlflow.db"
    assert_logged_once(client, simple_study)
    assert client.get_run(logged.run_id).data.metrics["auc"] == simple_study.results["auc"][0]
    assert list_artifact_paths(client, logged.run_id) >= {
        "report.html",
        "predictions.csv",
        "study.yaml",
    }
    for run in client.search_runs([logged.experiment_id], "tags.kind = 'method'"):
        assert list_artifact_paths(client, run.info.run_id) >= {
            "roc.png",
            "roc.csv",
            "confusion.csv",
        }
    (report,) = directory.rglob("report.html")
    assert report.read_bytes() == (simple_study.folder / "report.html").read_bytes()


def test_new_store_is_accessible_only_to_its_owner(project):
    modes = {name: (project[0] / name).stat().st_mode & 0o777 for name in ("mlflow.db", "mlruns")}
    assert modes == {"mlflow.db": 0o600, "mlruns": 0o700}


def test_logged_model_predicts_identically_in_another_process(
    project, simple_study, cohort, make_client, tmp_path
):
    from sqlalchemy import URL

    directory, logged = project
    new = cohort.iloc[::-1, ::-1].copy()  # extra columns, integers, text, a missing value
    new.loc[5, "hand"] = None
    new.to_pickle(tmp_path / "new.pickle")
    store = URL.create("sqlite", database=str(directory / "mlflow.db")).render_as_string()
    (logged_model,) = make_client(directory).search_logged_models([logged.experiment_id])
    assert (logged_model.source_run_id, logged_model.params["heaviest_embedding"]) == (
        logged.run_id,
        "lle",
    )
    assert logged_model.params["heaviest_neighbors"] in ("6", "10")
    models = [
        f"runs:/{logged.run_id}/{simple_study.manifest.searches[0].model}",
        logged_model.model_uri,
    ]
    environment = os.environ | {"MLFLOW_TRACKING_URI": store}
    subprocess.run(
        [sys.executable, "-c", PREDICT_SCRIPT, *models], cwd=tmp_path, env=environment, check=True
    )
    classifier = load_model(simple_study.folder)
    assert {"count", "hand"} < set(classifier.feature_names_in_)
    for scored in pd.read_pickle(tmp_path / "scored.pickle"):
        pd.testing.assert_frame_equal(scored, classifier.score_table(new), check_exact=True)
    requirements, _ = directory.rglob("requirements.txt")
    assert not any(line.startswith("neurofold") for line in requirements.read_text().splitlines())
    stored = {path.name for path in requirements.parent.rglob("*.*")}
    assert stored == {"model.json", "arrays.npz", "requirements.txt", "python_env.yaml"}


def test_copied_store_is_complete_and_independent(
    project, copied_project, simple_study, validation, make_client, tmp_path
):
    original, first = project
    before = set(original.rglob("*"))
    with Tracker() as tracker:
        relocated = tracker.log_study(simple_study.folder)
        assert relocated.already_logged
        client = make_client(copied_project)
        assert_logged_once(client, simple_study)
        before_move = client.get_run(first.run_id)
        assert client.get_run(relocated.run_id).info.start_time == before_move.info.start_time
        assert (
            f"#/experiments/{relocated.experiment_id}/"
            in client.get_run(relocated.run_id).data.tags[DESCRIPTION_TAG]
        )
        first = relocated

        shutil.rmtree(copied_project / "mlruns")
        repaired = tracker.log_study(simple_study.folder)
        assert (repaired.run_id, repaired.already_logged) == (first.run_id, False)
        assert_logged_once(client, simple_study)
        (model,) = client.search_logged_models([first.experiment_id])
        assert client.list_logged_model_artifacts(model.model_id)

        with pytest.raises(TrackingError, match="not a study"):
            tracker.log_study(tmp_path)
        external, repeated = (
            tracker.log_validation(simple_study.folder, validation) for _ in range(2)
        )

        client.delete_experiment(first.experiment_id)
        with pytest.raises(TrackingError, match="mlflow experiments restore"):
            tracker.log_study(simple_study.folder)
    assert (external.already_logged, repeated.already_logged) == (False, True)
    assert external.run_id == repeated.run_id
    run = client.get_run(external.run_id)
    assert run.data.tags["mlflow.parentRunId"] == first.run_id
    assert run.data.metrics == {"external_auc": 0.75}
    assert "predictions.csv" in list_artifact_paths(client, external.run_id)
    assert set(original.rglob("*")) == before


def test_interrupted_and_concurrent_logging_leaves_one_set_of_runs(
    simple_study, make_client, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    command = [sys.executable, "-c", LOG_SCRIPT, simple_study.folder]
    conditions = {
        signal.SIGINT: lambda: any(path.stat().st_size for path in tmp_path.glob(".*.new")),
        signal.SIGKILL: lambda: any(tmp_path.glob("mlruns/*/*")),
    }
    for signal_number, condition in conditions.items():
        with psutil.Popen(command, stderr=subprocess.DEVNULL) as caller:
            wait_until(condition, "logging to reach this stage", poll_interval=0.005)
            (child,) = filter_by_command(
                caller.children(recursive=True), "-m search.tracking.service"
            )
            temp_directory = Path(child.environ()["TMPDIR"])
            child.suspend()  # so that it cannot finish first
            caller.send_signal(signal_number)
            caller.wait()
        wait_until(lambda: not temp_directory.exists(), "temporary directory cleanup")  # noqa: B023
    assert "RUNNING" in {run.info.status for run in make_client(tmp_path).search_runs(["1"])}

    with ThreadPoolExecutor() as threads:
        concurrent_results = threads.map(
            lambda _: subprocess.run(command, capture_output=True), range(2)
        )
    assert [(result.returncode, result.stdout, result.stderr) for result in concurrent_results] == [
        (0, b"", b"")
    ] * 2
    assert_logged_once(make_client(tmp_path), simple_study)


def test_older_store_is_not_migrated(copied_project, simple_study):
    database = copied_project / "mlflow.db"
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'older'")
        connection.execute("DROP TABLE trace_tags")
    before = database.read_bytes()
    with Tracker() as tracker, pytest.raises(TrackingError, match="mlflow db upgrade"):
        tracker.log_study(simple_study.folder)
    assert database.read_bytes() == before
