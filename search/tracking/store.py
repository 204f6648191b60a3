"""An MLflow store: its connection, lock, experiments and SQLite database."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Experiment, Run
from sqlalchemy import URL, Connection, NullPool, create_engine, make_url

from search.storage.files import PRIVATE_DIRECTORY_MODE, PRIVATE_FILE_MODE, slugify
from search.tracking.records import (
    Artifact,
    LoggedRun,
    ModelRecord,
    RunRecord,
    StudyRuns,
    TrackingError,
    is_databricks_uri,
    is_local_uri,
    is_server_uri,
    redact_secrets,
)
from search.tracking.views import MENU_TAGS, MENU_VERSION_TAG
from search.tracking.writers import (
    KEY_TAG,
    MODEL_PATH_TAG,
    PARENT_TAG,
    RunWriter,
    call_with_retries,
    iter_logged_models,
    iter_runs,
)

_ARTIFACT_ROOT = "mlruns"  # MLflow's default
_ARTIFACT_PATH_TAG = "neurofold.artifacts"  # an experiment's artifacts, relative to the database
_FORMER_NAME_TAG = "neurofold.former_name"
_DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")


class TrackingStore:
    """The store at `uri`. `timeout_seconds` limits the wait for its first response."""

    def __init__(
        self, uri: str, lock_directory: Path, timeout_seconds: float | None = None
    ) -> None:
        self.uri = uri
        self.database_path: Path | None = None  # set for SQLite only
        self._client: MlflowClient | None = None
        self._timeout_seconds = timeout_seconds
        digest = hashlib.sha256(uri.rstrip("/").encode()).hexdigest()[:16]
        lock_path = lock_directory / f"neurofold-mlflow-{os.getuid()}-{digest}.lock"
        if uri.startswith("sqlite:///") and (url := make_url(uri)).database:
            self.database_path = Path(str(url.database)).resolve()
            self.uri = url.set(database=str(self.database_path)).render_as_string()
            lock_path = self.database_path.with_name(f".{self.database_path.name}.lock")
        # MLflow has no atomic create-if-absent for runs, so writers are serialized.
        self._lock = FileLock(lock_path)

    @property
    def display_uri(self) -> str:
        if self.database_path:
            return f"sqlite:///{self.database_path}"
        return redact_secrets(self.uri, self.uri)

    def connect(self) -> MlflowClient:
        if is_server_uri(self.uri):
            self._client = self._client or MlflowClient(self.uri)
            self._call_with_timeout(partial(self._client.search_experiments, max_results=1))
        elif self._client is None:
            with self._lock:
                self._client = self._open_client()
        return self._client

    def log_study(self, study: StudyRuns, extra_run: RunRecord | None = None) -> LoggedRun:
        """Log the study, then `extra_run` under it. Return `extra_run` if given, else the study."""
        self.check_experiment_name(study.experiment)
        client = self.connect()
        with self._lock:
            self.relocate_experiments(client)
            experiment = self._open_experiment(client, study.experiment)
            withhold = not (study.share_subjects or self._is_local(experiment))
            writer = RunWriter(client, experiment, withhold)
            run_id, was_logged = writer.write_run_tree(study.parent, study.children)
            if extra_run is not None:
                run_id, was_logged = writer.write_run_tree(extra_run, (), parent_id=run_id)
        return LoggedRun(self.display_uri, experiment.experiment_id, run_id, was_logged, withhold)

    def find_latest_experiment(self) -> str | None:
        """Return the id of the experiment with the newest study, after updating its views."""
        if self.database_path and not self.database_path.exists():
            return None
        client = self.connect()
        with self._lock:
            self.relocate_experiments(client)
        experiments = {item.experiment_id: item for item in client.search_experiments()}
        # A relocated copy has the start time of its original, and a later end time.
        order = ["start_time DESC", "end_time DESC"]
        studies = client.search_runs(
            list(experiments), "tags.kind = 'study'", order_by=order, max_results=1
        )
        if not studies:
            return None
        with suppress(MlflowException):  # this user may have read-only access
            _add_menu_views(client, experiments[studies[0].info.experiment_id])
        return studies[0].info.experiment_id

    def check_experiment_name(self, name: str) -> None:
        """Reject a relative name on Databricks. A default under /Shared would expose the study."""
        if is_databricks_uri(self.uri) and not name.startswith("/"):
            raise TrackingError(
                f"Databricks requires an absolute path as the experiment name, got {name!r}. Put "
                f"`tracking: {{experiment: /Users/YOUR_LOGIN/{slugify(name)}}}` in the study file, "
                "and run it again; nothing is recomputed."
            )

    def relocate_experiments(self, client: MlflowClient) -> None:
        """Repair a SQLite store that was moved or copied together with its artifacts.

        MLflow stores absolute artifact paths and cannot update them, so it would list no files and
        write subject data to the old path. Each affected experiment is renamed, and neurofold's
        runs are copied to a new experiment with the original name.
        """
        query = f"tags.`{_ARTIFACT_PATH_TAG}` LIKE '%'"
        for old in client.search_experiments(filter_string=query) if self.database_path else ():
            directory, old_uri = self._get_artifact_directory(old), old.artifact_location
            assert directory is not None
            old_directory = Path(url2pathname(urlsplit(old_uri).path))
            only_database_moved = old_directory.exists() and not directory.exists()
            if old_uri != directory.as_uri() and is_local_uri(old_uri) and not only_database_moved:
                self._copy_experiment(client, old, directory)

    def _copy_experiment(self, client: MlflowClient, old: Experiment, directory: Path) -> None:
        """Copy the runs of `old`. Every step is idempotent, and the last one marks completion."""
        name = old.tags.get(_FORMER_NAME_TAG, old.name)
        client.set_experiment_tag(old.experiment_id, _FORMER_NAME_TAG, name)
        client.rename_experiment(old.experiment_id, f"{name} (before move {old.experiment_id})")
        new = self._open_experiment(client, name)
        for tag in old.tags.keys() - client.get_experiment(new.experiment_id).tags.keys():
            if tag != _FORMER_NAME_TAG:
                client.set_experiment_tag(new.experiment_id, tag, old.tags[tag])
        runs_by_parent = defaultdict(list)
        for run in iter_runs(client, old, f"tags.`{KEY_TAG}` LIKE '%'"):
            runs_by_parent[run.data.tags.get(PARENT_TAG)].append(run)
        writer = RunWriter(client, new, withhold_subjects=False)
        read_run = partial(_read_moved_run, client, old, new, directory)
        for study in runs_by_parent[None]:
            if study.info.status == "FINISHED":  # others are logged again from their directory
                children = map(read_run, runs_by_parent[study.info.run_id])
                writer.write_run_tree(read_run(study), tuple(children))
        client.delete_experiment_tag(old.experiment_id, _ARTIFACT_PATH_TAG)

    def _is_local(self, experiment: Experiment) -> bool:
        """Return whether runs and artifacts are local files. A loopback server may be a tunnel."""
        has_local_runs = self.database_path is not None or is_local_uri(self.uri)
        return has_local_runs and is_local_uri(experiment.artifact_location)

    def _get_artifact_directory(self, experiment: Experiment) -> Path | None:
        """Return the directory beside the database, if neurofold created this experiment."""
        if self.database_path and _ARTIFACT_PATH_TAG in experiment.tags:
            return self.database_path.parent / experiment.tags[_ARTIFACT_PATH_TAG]
        return None

    def _open_experiment(self, client: MlflowClient, name: str) -> Experiment:
        experiment = client.get_experiment_by_name(name) or self._create_experiment(client, name)
        if experiment.lifecycle_stage != "active":
            raise TrackingError(
                f"The MLflow experiment {name!r} in {self.display_uri} was deleted, but its name "
                "is still reserved. Set another name in `tracking.experiment`, or restore it with: "
                f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
            )
        directory = self._get_artifact_directory(experiment)
        if directory and directory.as_uri() == experiment.artifact_location:
            for path in (directory.parent, directory):  # existing directories keep their mode
                path.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        _add_menu_views(client, experiment)
        return experiment

    def _create_experiment(self, client: MlflowClient, name: str) -> Experiment:
        tags, artifact_uri = {"mlflow.experimentKind": "custom_model_development"}, None
        if self.database_path:  # MLflow's default is relative to the working directory
            tags[_ARTIFACT_PATH_TAG] = f"{_ARTIFACT_ROOT}/{slugify(name)}"
            artifact_uri = (self.database_path.parent / tags[_ARTIFACT_PATH_TAG]).as_uri()
        try:
            experiment_id = call_with_retries(client.create_experiment, name, artifact_uri, tags)
            return client.get_experiment(experiment_id)
        except MlflowException:
            if experiment := client.get_experiment_by_name(name):  # an earlier attempt succeeded
                return experiment
            raise

    def _open_client(self) -> MlflowClient:
        path = self.database_path
        if path and not (path.exists() and path.stat().st_size):
            create_database(path)
        elif urlsplit(self.uri).scheme.partition("+")[0] in _DATABASE_SCHEMES:
            engine = create_engine(self.uri, poolclass=NullPool)
            connection = engine.connect() if path else self._call_with_timeout(engine.connect)
            _check_schema_version(connection, self.display_uri)
        return MlflowClient(self.uri)

    def _call_with_timeout[T](self, function: Callable[[], T]) -> T:
        """Call `function` in a thread, since a driver may block for minutes on a silent host."""
        try:
            return ThreadPoolExecutor(1).submit(function).result(self._timeout_seconds)
        except TimeoutError:
            raise TrackingError(
                f"The MLflow store {self.display_uri} did not respond within "
                f"{self._timeout_seconds} seconds."
            ) from None


def create_database(path: Path) -> None:
    """Create an owner-only database atomically: MLflow cannot open a partially created one."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    temp_path = path.with_name(f".{path.name}.new")
    for stale_path in (temp_path, temp_path.with_name(f"{temp_path.name}-journal")):
        stale_path.unlink(missing_ok=True)
    temp_path.touch(PRIVATE_FILE_MODE)
    uri = URL.create("sqlite", database=str(temp_path)).render_as_string()
    SqlAlchemyStore(uri, (path.parent / _ARTIFACT_ROOT).as_uri()).engine.dispose()
    temp_path.replace(path)


def _check_schema_version(connection: Connection, display_uri: str) -> None:
    """Prevent MLflow's automatic migration, which is irreversible and unsafe to interrupt."""
    with connection:
        version = MigrationContext.configure(connection).get_current_revision()
    expected = ScriptDirectory(str(files("mlflow.store.db_migrations"))).get_current_head()
    if version not in (None, expected):
        raise TrackingError(
            f"{display_uri} has MLflow schema {version}, expected {expected}; it was not modified. "
            "If a later MLflow wrote it, upgrade MLflow. Otherwise back up the store, and run: "
            f"mlflow db upgrade {display_uri}"
        )


def _add_menu_views(client: MlflowClient, experiment: Experiment) -> None:
    """Write the views once per version, so that a user's edits to them persist."""
    if experiment.tags.get(MENU_VERSION_TAG) != MENU_TAGS[MENU_VERSION_TAG]:
        for name, value in MENU_TAGS.items():
            client.set_experiment_tag(experiment.experiment_id, name, value)


def _read_moved_run(
    client: MlflowClient, old: Experiment, new: Experiment, directory: Path, run: Run
) -> RunRecord:
    """Return a run of `old`, with links to `new` and artifacts under `directory`."""

    def resolve_uri(uri: str) -> Path:
        return directory / uri.removeprefix(old.artifact_location).lstrip("/")

    old_route, new_route = (f"#/experiments/{item.experiment_id}/" for item in (old, new))
    tags = {name: value.replace(old_route, new_route) for name, value in run.data.tags.items()}
    is_child = tags.pop(PARENT_TAG, None) is not None
    models = tuple(
        ModelRecord(model.tags[MODEL_PATH_TAG], model.name, model.params, path)
        for model in (() if is_child else iter_logged_models(client, run))
        if (path := resolve_uri(model.artifact_location)).exists()
    )
    artifact_paths = resolve_uri(run.info.artifact_uri).glob("*")
    return RunRecord(
        key=tags[KEY_TAG],
        name=run.info.run_name,
        tags=tags,
        params=run.data.params,
        metrics=run.data.metrics,
        artifacts=tuple(Artifact(path.name, path) for path in artifact_paths),
        models=models,
        start_time=run.info.start_time,
    )
