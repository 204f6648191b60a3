"""Write runs and logged models idempotently, so that any interrupted attempt can be resumed.

A run is created with its key and marked finished last, a parent after its children. A server may
have executed a request that is then retried, so creation can leave duplicates, which are deleted.
"""

import getpass
import platform
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException, pyfunc
from mlflow.entities import Experiment, LoggedModel, LoggedModelOutput, Metric, Param, Run, RunTag
from mlflow.environment_variables import (
    MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR,
    MLFLOW_HTTP_REQUEST_MAX_RETRIES,
)
from mlflow.models import Model, ModelSignature
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

from search.tracking.records import DESCRIPTION_TAG, MlflowModelSpec, ModelRecord, RunRecord

KEY_TAG = "neurofold.key"
PARENT_TAG = "mlflow.parentRunId"
MODEL_PATH_TAG = "neurofold.path"
LOADER_MODULE = "search.api.classifier"
_MAX_NAME_LENGTH, _MAX_TAG_LENGTH = 250, 5000  # the limits of some stores
_PAGE_SIZE = 1000
_DATA_DIRECTORY = "data"
_ENVIRONMENT_FILE, _REQUIREMENTS_FILE = "python_env.yaml", "requirements.txt"
_PARAM_TYPES = {str: "string", float: "double"}
_REQUIREMENTS_HEADER = (
    "# Also needs neurofold: install it from its own repository, never by name from an index."
)


class RunWriter:
    """Writes runs to one experiment. With `withhold_subjects`, only aggregate data is written."""

    def __init__(
        self, client: MlflowClient, experiment: Experiment, withhold_subjects: bool
    ) -> None:
        self._client, self._experiment, self._withhold = client, experiment, withhold_subjects
        self._user_tags = {}
        with suppress(KeyError, OSError):  # a container's user may have no name
            self._user_tags["mlflow.user"] = getpass.getuser()

    def write_run_tree(
        self, record: RunRecord, children: Sequence[RunRecord], parent_id: str | None = None
    ) -> tuple[str, bool]:
        """Write a run and its children. Return its id, and whether it was already logged.

        A run from an earlier release counts as logged, and gains the values that it lacks.
        """
        self._add_views(record)
        record = self._prepare_record(record)
        parent_tags = {PARENT_TAG: parent_id} if parent_id else {}
        run = self._find_run(record, parent_tags)
        was_logged = run is not None and self._is_finished(run, record)
        if run is None:
            start_time = record.start_time or int(time.time() * 1000)
            created = self._create_run(record, parent_tags, start_time)
            run = self._find_run(record, parent_tags) or created
        elif (
            was_logged
            and _has_all_values(run, record)
            and not self._list_missing_models(run, record)
        ):
            return run.info.run_id, True
        self._client.update_run(run.info.run_id, status="RUNNING")
        if children:
            self._write_children(run, children)
        if record.models:
            self._write_models(run, record)
        record = replace(record, artifacts=()) if was_logged else record
        self._complete_run(self._client.get_run(run.info.run_id), record)
        return run.info.run_id, was_logged

    def _write_children(self, parent: Run, children: Sequence[RunRecord]) -> None:
        parent_tags = {PARENT_TAG: parent.info.run_id}
        runs = sorted(self._search_runs(parent_tags), key=lambda run: run.info.status == "FINISHED")
        runs_by_key = {run.data.tags.get(KEY_TAG): run for run in runs}
        for number, child in enumerate(map(self._prepare_record, children), 1):
            if (run := runs_by_key.get(child.key)) is None:
                # The UI lists the newest run first, so decreasing start times preserve the order.
                start_time = child.start_time or parent.info.start_time - number
                self._complete_run(self._create_run(child, parent_tags, start_time), child)
            elif not (self._is_finished(run, child) and _has_all_values(run, child)):
                self._client.update_run(run.info.run_id, status="RUNNING")
                self._complete_run(run, child)
        keys = {child.key for child in children}
        for duplicate in list(self._search_runs(parent_tags, "attributes.status = 'RUNNING'")):
            if duplicate.data.tags.get(KEY_TAG) in keys:
                self._client.delete_run(duplicate.info.run_id)

    def _write_models(self, run: Run, record: RunRecord) -> None:
        client, run_id = self._client, run.info.run_id
        existing = sorted(
            iter_logged_models(client, run), key=lambda model: model.status == "READY"
        )
        models_by_path = {model.tags[MODEL_PATH_TAG]: model for model in existing}
        for model in reversed(
            self._list_missing_models(run, record)
        ):  # the UI lists the newest first
            logged = models_by_path.get(model.path) or call_with_retries(
                client.create_logged_model,
                run.info.experiment_id,
                model.name,
                run_id,
                {MODEL_PATH_TAG: model.path},
                dict(model.params),
            )
            with tempfile.TemporaryDirectory() as staging_directory:
                _stage_artifact(model.content, path := Path(staging_directory, "model"))
                client.log_model_artifacts(logged.model_id, str(path))
            if logged.status != "READY":
                self._link_model(run_id, logged.model_id)
                client.finalize_logged_model(logged.model_id, "READY")
        for duplicate in list(iter_logged_models(client, run)):
            if duplicate.status != "READY":
                client.delete_logged_model(duplicate.model_id)

    def _list_missing_models(self, run: Run, record: RunRecord) -> list[ModelRecord]:
        """Return the models of `record` that are absent, unfinished or without artifacts."""
        complete_paths = {
            model.tags[MODEL_PATH_TAG]
            for model in (iter_logged_models(self._client, run) if record.models else ())
            if model.status == "READY" and self._client.list_logged_model_artifacts(model.model_id)
        }
        return [model for model in record.models if model.path not in complete_paths]

    def _link_model(self, run_id: str, model_id: str) -> None:
        try:
            call_with_retries(self._client.log_outputs, run_id, [LoggedModelOutput(model_id, 0)])
        except MlflowException:  # also raised if an earlier attempt created the link
            outputs = self._client.get_run(run_id).outputs
            if not (outputs and any(link.model_id == model_id for link in outputs.model_outputs)):
                raise

    def _add_views(self, record: RunRecord) -> None:
        tags = {name: value for view in record.views for name, value in view.tags.items()}
        for name in tags.keys() - self._experiment.tags.keys():
            self._client.set_experiment_tag(self._experiment.experiment_id, name, tags[name])

    def _prepare_record(self, record: RunRecord) -> RunRecord:
        """Return `record` with view links resolved, tags truncated and private data filtered."""
        tags = dict(record.tags)
        for view in record.views:
            route = view.get_route(self._experiment.experiment_id)
            tags[DESCRIPTION_TAG] = tags[DESCRIPTION_TAG].replace(f"]({view.key})", f"]({route})")
        if self._withhold:
            record = replace(
                record,
                artifacts=tuple(artifact for artifact in record.artifacts if artifact.is_aggregate),
                models=tuple(model for model in record.models if model.is_aggregate),
            )
        else:
            tags |= record.private_tags
        return replace(record, tags={name: _truncate_tag(value) for name, value in tags.items()})

    def _find_run(self, record: RunRecord, parent_tags: Mapping[str, str]) -> Run | None:
        """Return the run with this key, and delete its empty duplicates.

        Another machine's run of the same study has a different start time, and is kept.
        """
        matches = self._search_runs({KEY_TAG: record.key, **parent_tags})
        runs = sorted(matches, key=lambda run: not run.data.params)
        for duplicate in runs[1:]:
            if duplicate.info.start_time == runs[0].info.start_time and not duplicate.data.params:
                self._client.delete_run(duplicate.info.run_id)
        return runs[0] if runs else None

    def _search_runs(self, tags: Mapping[str, str], *conditions: str) -> Iterator[Run]:
        """Yield matching runs. Values are not escaped: pass digests and ids, never user input."""
        tag_conditions = (f"tags.`{name}` = '{value}'" for name, value in tags.items())
        query = " and ".join([*tag_conditions, *conditions])
        return iter_runs(self._client, self._experiment, query)

    def _is_finished(self, run: Run, record: RunRecord) -> bool:
        """Return whether `run` is finished, with no artifact deleted, withheld or added since."""
        if run.info.status != "FINISHED":
            return False
        expected = {artifact.name.partition("/")[0] for artifact in record.artifacts}
        return not expected or expected <= {
            artifact.path for artifact in self._client.list_artifacts(run.info.run_id)
        }

    def _create_run(
        self, record: RunRecord, parent_tags: Mapping[str, str], start_time: int
    ) -> Run:
        tags = {**self._user_tags, **record.tags, **parent_tags, KEY_TAG: record.key}
        experiment_id, name = self._experiment.experiment_id, record.name[:_MAX_NAME_LENGTH]
        return call_with_retries(self._client.create_run, experiment_id, start_time, tags, name)

    def _complete_run(self, run: Run, record: RunRecord) -> None:
        """Log the values that `run` lacks and the artifacts, then mark it finished."""
        run_id, logged = run.info.run_id, run.data
        self._client.log_batch(
            run_id,
            [
                Metric(key, value, run.info.start_time, 0)
                for key, value in record.metrics.items()
                if key not in logged.metrics
            ],
            [Param(key, value) for key, value in record.params.items() if key not in logged.params],
            [RunTag(key, value) for key, value in record.tags.items() if key not in logged.tags],
        )
        if record.artifacts:
            with tempfile.TemporaryDirectory() as staging_directory:
                for artifact in record.artifacts:
                    _stage_artifact(artifact.content, Path(staging_directory, artifact.name))
                # `client.log_artifacts` would fetch the whole run again for its artifact URI.
                uri = run.info.artifact_uri
                repository = get_artifact_repository(uri, self._client.tracking_uri)
                repository.log_artifacts(staging_directory)
        self._client.set_terminated(run_id)


def save_mlflow_model(spec: MlflowModelSpec, directory: Path) -> None:
    """Save a final model in MLflow's format: its own files, and the name of their loader module.

    `mlflow.pyfunc.save_model` would add the user's project files, and may query a package index.
    """
    (directory / _DATA_DIRECTORY).mkdir(parents=True)
    for path in spec.files:
        shutil.copyfile(path, directory / _DATA_DIRECTORY / path.name)
    # MLflow's `double` rejects integers, and its `string` rejects a numeric site. The model
    # validates the values itself.
    inputs = [ColSpec(AnyType(), name, required) for name, required in spec.inputs.items()]
    signature = ModelSignature(
        inputs=Schema(list(inputs)) if inputs else None,
        outputs=Schema([ColSpec(dtype, name) for name, dtype in spec.outputs.items()]),
        params=ParamSchema(
            [
                ParamSpec(name, _PARAM_TYPES[type(default)], default)
                for name, default in spec.params.items()
            ]
        ),
    )
    model = Model(signature=signature, metadata=dict(spec.metadata))
    pyfunc.add_to_model(model, LOADER_MODULE, data=_DATA_DIRECTORY, python_env=_ENVIRONMENT_FILE)
    model.save(str(directory / "MLmodel"))
    requirements = "\n".join([_REQUIREMENTS_HEADER, *spec.requirements, ""])
    (directory / _REQUIREMENTS_FILE).write_text(requirements)
    (directory / _ENVIRONMENT_FILE).write_text(
        f"python: '{platform.python_version()}'\ndependencies: ['-r {_REQUIREMENTS_FILE}']\n"
    )


def call_with_retries[T](create: Callable[..., T], *arguments: Any) -> T:
    """Call `create`, retrying server errors with MLflow's backoff settings.

    MLflow does not retry creation, which can produce duplicates. The caller must remove them.
    """
    for attempt in range(MLFLOW_HTTP_REQUEST_MAX_RETRIES.get()):
        try:
            return create(*arguments)
        except MlflowException as error:
            if error.get_http_status_code() < 500:
                raise
        time.sleep(MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR.get() * 2**attempt)
    return create(*arguments)


def iter_runs(client: MlflowClient, experiment: Experiment, query: str) -> Iterator[Run]:
    page_token = None
    while True:
        page = client.search_runs(
            [experiment.experiment_id], query, max_results=_PAGE_SIZE, page_token=page_token
        )
        yield from page
        if not (page_token := page.token):
            return


def iter_logged_models(client: MlflowClient, run: Run) -> Iterator[LoggedModel]:
    """Yield the models that neurofold logged from `run`."""
    query, page_token = f"source_run_id = '{run.info.run_id}'", None
    while True:
        page = client.search_logged_models([run.info.experiment_id], query, page_token=page_token)
        yield from (model for model in page if MODEL_PATH_TAG in model.tags)
        if not (page_token := page.token):
            return


def _stage_artifact(content: bytes | Path | MlflowModelSpec, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        destination.write_bytes(content)
    elif isinstance(content, MlflowModelSpec):
        save_mlflow_model(content, destination)
    elif content.is_dir():
        shutil.copytree(content, destination)
    else:
        shutil.copyfile(content, destination)


def _has_all_values(run: Run, record: RunRecord) -> bool:
    metrics, params = run.data.metrics, run.data.params
    return record.metrics.keys() <= metrics.keys() and record.params.keys() <= params.keys()


def _truncate_tag(text: str) -> str:
    """Return `text` within the length limit, cut at a paragraph boundary if it has one."""
    if len(text) <= _MAX_TAG_LENGTH:
        return text
    return text[: _MAX_TAG_LENGTH - 3].rsplit("\n\n", 1)[0] + "\n\n…"
