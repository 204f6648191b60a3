import itertools
import shutil
import socket
from contextlib import suppress
from dataclasses import replace

import pytest

from search.tracking import TrackingError
from search.tracking.records import Artifact, ModelRecord, RunRecord, StudyRuns
from search.tracking.store import TrackingStore

ARTIFACTS = (Artifact("private.txt", b"x"), Artifact("open.txt", b"y", is_aggregate=True))
PARENT, CHILD, EXTRA = (
    RunRecord(key, key, {}, {"K": "8"}, {"auc": 0.5}, ARTIFACTS) for key in "abc"
)


class Interrupted(BaseException):
    pass


class InterruptingClient:
    """Wraps a client, and raises `Interrupted` after call number `n_calls`."""

    def __init__(self, client, n_calls):
        self.client, self.n_calls = client, n_calls
        self.tracking_uri = client.tracking_uri

    def __getattr__(self, name):
        def call_method(*arguments, **options):
            response = getattr(self.client, name)(*arguments, **options)
            self.n_calls -= 1
            if not self.n_calls:
                raise Interrupted
            return response

        return call_method


class DuplicatingClient(InterruptingClient):
    """Wraps a client, and executes each `create_*` request twice."""

    def __getattr__(self, name):
        def call_method(*arguments, **options):
            if name.startswith("create_"):
                getattr(self.client, name)(*arguments, **options)
            return getattr(self.client, name)(*arguments, **options)

        return call_method


@pytest.fixture
def store(empty_store, tmp_path):
    shutil.copy(empty_store, tmp_path)
    return TrackingStore(f"sqlite:///{tmp_path}/mlflow.db", tmp_path)


@pytest.fixture
def parent(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/MLmodel").write_text("flavors: {}")
    return replace(PARENT, models=(ModelRecord("models/1", "m", {"K": "8"}, tmp_path / "model"),))


def assert_logged_completely(client, experiment):
    runs = client.search_runs([experiment])
    assert sorted(run.info.run_name for run in runs) == ["a", "b", "c"]
    for run in runs:
        assert (run.info.status, run.data.params) == ("FINISHED", {"K": "8"})
        assert len(client.get_metric_history(run.info.run_id, "auc")) == 1
        assert len(client.list_artifacts(run.info.run_id)) == 2
    (model,) = client.search_logged_models([experiment])
    assert (model.status, model.params) == ("READY", {"K": "8"})
    assert len(client.list_logged_model_artifacts(model.model_id)) == 1
    outputs = client.get_run(model.source_run_id).outputs.model_outputs
    assert [output.model_id for output in outputs] == [model.model_id]


def test_duplicated_requests_leave_no_duplicates(store, parent, monkeypatch):
    client = store.connect()
    monkeypatch.setattr(store, "connect", lambda: DuplicatingClient(client, None))
    logged = store.log_study(StudyRuns("twice", False, parent, (CHILD,)), EXTRA)
    assert_logged_completely(client, logged.experiment_id)


def test_logging_resumes_after_any_call(store, parent, monkeypatch):
    client = store.connect()
    for n_calls in itertools.count(1):
        study = StudyRuns(f"stopped after {n_calls}", False, parent, (CHILD,))
        with monkeypatch.context() as patch:
            patch.setattr(store, "connect", lambda n=n_calls: InterruptingClient(client, n))
            try:
                store.log_study(study, EXTRA)
                break
            except Interrupted:
                pass
        assert_logged_completely(client, store.log_study(study, EXTRA).experiment_id)
    assert n_calls > 12


def test_local_database_with_remote_artifacts_is_remote(store):
    store.connect().create_experiment("bucket", "s3://bucket/runs")
    private = replace(PARENT, artifacts=ARTIFACTS[:1], private_tags={"folder": "/home"})
    logged = store.log_study(StudyRuns("bucket", False, private, ()))
    assert logged.subjects_withheld
    assert "folder" not in store.connect().get_run(logged.run_id).data.tags


def test_latest_experiment_has_the_newest_study(store):
    assert store.find_latest_experiment() is None
    for name in ("older", "newer"):
        study = StudyRuns(name, False, replace(PARENT, tags={"kind": "study"}), ())
        assert store.log_study(study).experiment_id == store.find_latest_experiment()


def test_deleted_study_is_logged_again(store):
    study = StudyRuns("again", False, PARENT, (CHILD,))
    first = store.log_study(study)
    store.connect().delete_run(first.run_id)
    second = store.log_study(study)
    assert second.run_id != first.run_id
    assert not second.already_logged


def test_relocation_resumes_after_any_call(store, parent, tmp_path_factory, monkeypatch):
    client = store.connect()
    first = store.log_study(StudyRuns("moved", False, parent, (CHILD,)), EXTRA)
    user_run_id = client.create_run(first.experiment_id).info.run_id
    new_directory = tmp_path_factory.mktemp("elsewhere")
    shutil.copytree(store.database_path.parent, new_directory, dirs_exist_ok=True)
    shutil.rmtree(store.database_path.parent / "mlruns")
    moved = TrackingStore(f"sqlite:///{new_directory}/mlflow.db", new_directory)
    client = moved.connect()
    for n_calls in itertools.count(1):  # each attempt resumes the previous one
        with suppress(Interrupted):
            moved.relocate_experiments(InterruptingClient(client, n_calls))
            break
    assert n_calls > 12
    assert_logged_completely(client, client.get_experiment_by_name("moved").experiment_id)
    assert client.get_run(user_run_id).info.lifecycle_stage == "active"
    assert not (store.database_path.parent / "mlruns").exists()


def test_databricks_requires_an_absolute_experiment_name(tmp_path, monkeypatch):
    store = TrackingStore("databricks://work", tmp_path)
    monkeypatch.setattr(store, "connect", pytest.fail)
    with pytest.raises(TrackingError, match="experiment: /Users/YOUR_LOGIN/neurofold"):
        store.log_study(StudyRuns("neurofold", False, PARENT, ()))
    store.check_experiment_name("/Users/ann/neurofold")


def test_unresponsive_server_times_out(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://ann:hunter2@127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(
            TrackingError, match=r"ann:\*\*\*@.* did not respond within 0.2 seconds"
        ):
            TrackingStore(uri, tmp_path, timeout_seconds=0.2).connect()
