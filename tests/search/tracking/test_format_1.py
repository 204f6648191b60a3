"""`format_1` contains what release 0.1 logged for the stored study. Never regenerate it."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from search.storage.results import load_results
from search.tracking.content import build_study_runs
from search.tracking.store import TrackingStore

LOGGED_DIRECTORY = Path(__file__).with_name("format_1")
STORED_DIRECTORY = Path(__file__).parents[1] / "storage/format_1"


def test_runs_keep_their_keys():
    study = build_study_runs(load_results(STORED_DIRECTORY / "study"))
    kinds = {run.key: run.tags["kind"] for run in (study.parent, *study.children)}
    assert kinds == pd.read_csv(LOGGED_DIRECTORY / "runs.csv", index_col="key")["kind"].to_dict()
    assert study.children[0].params["method"] == "search"


def test_existing_run_is_recognized_and_gains_metrics_and_models(empty_store, tmp_path):
    shutil.copy(empty_store, tmp_path)
    store = TrackingStore(f"sqlite:///{tmp_path}/mlflow.db", tmp_path)
    study = replace(build_study_runs(load_results(STORED_DIRECTORY / "study")), children=())
    tables = (artifact for artifact in study.parent.artifacts if isinstance(artifact.content, Path))
    files = [replace(artifact, content=b"as it was") for artifact in tables]
    files.append(replace(files[0], name="models/any"))
    legacy_run = replace(
        study.parent, metrics={}, tags={}, models=(), views=(), artifacts=tuple(files)
    )
    first = store.log_study(replace(study, parent=legacy_run))

    assert store.log_study(study) == replace(first, already_logged=True)
    run = store.connect().get_run(first.run_id)
    assert run.data.metrics["auc"] == study.parent.metrics["auc"]
    assert len(run.outputs.model_outputs) == 12
    assert [path.read_bytes() for path in tmp_path.rglob("results.csv")] == [b"as it was"]


def test_logged_model_gives_the_same_predictions(tmp_path):
    from mlflow import pyfunc

    shutil.copytree(STORED_DIRECTORY / "study/models/3-CN-vs-AD-lle", tmp_path / "data")
    shutil.copy(LOGGED_DIRECTORY / "MLmodel", tmp_path)
    scored = pyfunc.load_model(str(tmp_path)).predict(
        pd.read_csv(STORED_DIRECTORY / "new_subjects.csv")
    )
    expected = pd.read_csv(STORED_DIRECTORY / "expected.csv").query(
        "task == 'CN vs AD' and features == 'lle'"
    )
    for name in ("score", "probability_AD"):
        np.testing.assert_allclose(scored[name], expected[name], rtol=1e-9)
