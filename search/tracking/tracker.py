"""The caller's side of tracking: log study directories, and serve MLflow's UI.

MLflow runs in a child process. In the caller, importing it would take seconds and reconfigure
logging, and its settings would modify the environment.
"""

import html
import secrets
import tempfile
import webbrowser
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from search.config.messages import StudyError
from search.processes import ChildProcess, build_child_environment
from search.tracking.records import (
    UI_HOST,
    LoggedRun,
    TrackedValidation,
    TrackingError,
    get_store_uri,
    is_databricks_uri,
    is_server_uri,
    redact_secrets,
)
from search.tracking.views import STUDIES_VIEW

if TYPE_CHECKING:
    from search.storage.results import Results

_MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # would start nine more processes
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # printing costs one request per run
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "PYTHONSAFEPATH": "1",  # the working directory may contain a user's search.py
}
_N_LOG_LINES = 6


class Tracker:
    """Logs to MLflow, which loads in the background: create it early, before the trials.

    The store is `MLFLOW_TRACKING_URI` at construction, or `mlflow.db` in the working directory.
    Only the logging methods raise `TrackingError`; the directory can then be logged later.
    """

    def __init__(self) -> None:
        self._service = _ServiceProxy()
        self._service.send_request("warm_up")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._service.close()

    def log_study(self, study: str | Path | Results) -> LoggedRun:
        """Log what the store lacks of a finished study, and return the study's run."""
        return _log_study(self._service, study)

    def log_validation(self, directory: str | Path, validation: TrackedValidation) -> LoggedRun:
        """Log the study if necessary, then the validation as a child run, which is returned."""
        return _log_study(self._service, directory, validation)


def serve_ui(
    directories: Iterable[str | Path],
    port: int | None,
    open_browser: bool,
    on_ready: Callable[[str], None],
) -> None:
    """Log the study directories, then serve the store on loopback until Ctrl-C.

    `on_ready` receives the URL of the runs, with its token, once the server responds. If the store
    is a tracking server, it receives that server's URL, and this function returns immediately.
    """
    with closing(_ServiceProxy()) as service:
        uri = service.store_uri
        port = None if is_server_uri(uri) else service.call("bind_port", port)
        runs = [_log_study(service, directory) for directory in directories]
        experiment_id = runs[0].experiment_id if runs else service.call("find_latest_experiment")
        if experiment_id is None:
            raise TrackingError(
                f"The MLflow store {redact_secrets(uri, uri)} contains no study. Run this in the "
                "working directory of a study, or pass its directory: neurofold ui DIR"
            )
        if port is None:
            on_ready(url := _build_server_url(uri, experiment_id))
            if open_browser and not is_databricks_uri(uri):
                webbrowser.open(url)
            return
        token = secrets.token_hex(24)
        url = f"http://{UI_HOST}:{port}/?token={token}{STUDIES_VIEW.get_route(experiment_id)}"
        service.send_request("serve_ui", token)
        with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as private_directory:
            while not service.poll_reply(timeout=0.1):
                if _is_server_ready(port):
                    on_ready(url)
                    if open_browser:
                        _open_redirect_page(url, Path(private_directory))
                    break
            service.receive_reply()
            raise TrackingError(f"The MLflow server stopped.\n{service.read_log_tail()}")


class _ServiceProxy:
    """Starts the MLflow process, and calls the methods of its `TrackingService` in order."""

    def __init__(self) -> None:
        self.store_uri = get_store_uri()
        self._n_pending = 0
        environment = build_child_environment() | _MLFLOW_ENVIRONMENT
        environment["MLFLOW_TRACKING_URI"] = self.store_uri
        self._process = ChildProcess(
            "search.tracking.service", tempfile.gettempdir(), environment=environment
        )

    def send_request(self, method: str, *arguments: object) -> None:
        self._n_pending += 1
        self._process.send((method, arguments))

    def poll_reply(self, timeout: float) -> bool:
        return self._process.connection.poll(timeout)

    def receive_reply(self) -> Any:
        """Return the reply to the latest request, discarding earlier replies."""
        try:
            while self._n_pending:
                reply = self._process.connection.recv()
                self._n_pending -= 1
        except EOFError, OSError:
            raise TrackingError(f"The MLflow process exited. {self.read_log_tail()}") from None
        if isinstance(reply, TrackingError):
            raise reply
        return reply

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self.send_request(method, *arguments)
            return self.receive_reply()
        except KeyboardInterrupt:
            self.close()  # a message may be partially sent
            raise

    def read_log_tail(self) -> str:
        return redact_secrets(self._process.read_log_tail(_N_LOG_LINES), self.store_uri)

    def close(self) -> None:
        """Kill the process without waiting: logging can be resumed from any point."""
        self._process.close()


def _log_study(
    service: _ServiceProxy, study: str | Path | Results, validation: TrackedValidation | None = None
) -> LoggedRun:
    # Local imports: the MLflow process imports this package, and needs no numerical library.
    from search.storage.results import Results, load_results
    from search.tracking.content import build_study_runs, build_validation_run

    directory = study.folder if isinstance(study, Results) else Path(study).expanduser().resolve()
    try:
        results = study if isinstance(study, Results) else load_results(directory)
        runs = build_study_runs(results)
    except StudyError as error:
        raise TrackingError(str(error)) from None
    except (OSError, KeyError, ValueError) as error:
        raise TrackingError(
            f"A table in {directory} is missing or corrupt ({error!r}). Run the study again."
        ) from error
    validation_run = validation and build_validation_run(validation, results.manifest)
    return service.call("log_study", runs, validation_run)


def _open_redirect_page(url: str, directory: Path) -> None:
    """Open `url` through a file, since all users can read a browser's command-line arguments."""
    page, escaped = directory / "neurofold.html", html.escape(url)
    page.write_text(
        f'<meta http-equiv="refresh" content="0;{escaped}"><a href="{escaped}">MLflow</a>'
    )
    webbrowser.open(page.as_uri())


def _build_server_url(uri: str, experiment_id: str) -> str:
    if is_databricks_uri(uri):
        return f"{uri}, experiment {experiment_id}"
    scheme, _, remainder = uri.partition("://")
    location = remainder.rpartition("@")[2].partition("?")[0].rstrip("/")  # without credentials
    return f"{scheme}://{location}/{STUDIES_VIEW.get_route(experiment_id)}"


def _is_server_ready(port: int) -> bool:
    connection = HTTPConnection(UI_HOST, port, timeout=1)
    with suppress(OSError, HTTPException), closing(connection):
        connection.request("HEAD", "/")
        return connection.getresponse().status == 403
    return False
