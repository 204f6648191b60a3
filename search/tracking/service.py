"""The MLflow process: it handles the caller's requests, and serves MLflow's UI behind a token."""

import gc
import os
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from secrets import compare_digest
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from search.tracking.records import (
    UI_HOST,
    LoggedRun,
    RunRecord,
    StudyRuns,
    TrackingError,
    get_store_uri,
    redact_secrets,
)

# With MLflow's defaults, an unreachable server would block a finished study for minutes.
_RETRY_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0.1",
}
_CONNECT_TIMEOUT_SECONDS = 10  # enough for three retries
_DEFAULT_PORTS = range(5000, 5100)
_FORBIDDEN_MESSAGE = "Open the full URL that `neurofold ui` printed. It contains a token."
# Removes the token from the address bar, and overrides two defaults of a new browser profile:
# MLflow's GenAI pages, and its Assistant panel, which takes a quarter of the window.
_SIGN_IN_PAGE = """<script>
localStorage["mlflow.workflowType_v1"] = '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
location.replace("./" + location.hash);
</script>"""


class TrackingService:
    """The methods that the caller can request."""

    def __init__(self, lock_directory: Path) -> None:
        has_user_settings = os.environ.keys() & _RETRY_DEFAULTS
        os.environ.update(_RETRY_DEFAULTS | os.environ)
        from search.tracking.store import TrackingStore  # imports MLflow, now that GC is tuned

        timeout_seconds = None if has_user_settings else _CONNECT_TIMEOUT_SECONDS
        self._store = TrackingStore(get_store_uri(), lock_directory, timeout_seconds)

    def warm_up(self) -> None:
        if self._store.database_path:
            # SQLAlchemy configures its mappers on the first query, which is slow.
            self._store.connect().search_runs(["0"], max_results=1)

    def log_study(self, study: StudyRuns, extra_run: RunRecord | None) -> LoggedRun:
        return self._store.log_study(study, extra_run)

    def find_latest_experiment(self) -> str | None:
        return self._store.find_latest_experiment()

    def bind_port(self, requested_port: int | None) -> int:
        """Bind and return a port before its URL is shown, so no other server gets the token."""
        if requested_port is not None and not 0 < requested_port < 2**16:
            raise TrackingError(f"--port must be from 1 to 65535, got {requested_port}.")
        for port in _DEFAULT_PORTS if requested_port is None else [requested_port]:
            try:
                self._socket = socket.create_server((UI_HOST, port))
                return port
            except OSError as error:
                reason = error.strerror
        raise TrackingError(f"Cannot listen on port {port}: {reason}. Choose another with --port.")

    def serve_ui(self, token: str) -> None:
        """Serve until an error occurs, like `mlflow server`, which cannot add a middleware."""
        import uvicorn
        from mlflow.server import constants, handlers
        from mlflow.server.fastapi_app import create_fastapi_app

        uri = self._store.uri
        os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = uri
        os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
        os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = Path("mlartifacts").resolve().as_uri()
        handlers.initialize_backend_stores(uri, uri, "mlflow-artifacts:/")
        # With Nagle's algorithm, each small response waits 40 ms for a delayed ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = TokenMiddleware(create_fastapi_app(), token, self._socket.getsockname()[1])
        config = uvicorn.Config(app, lifespan="off", log_level="warning", proxy_headers=False)
        uvicorn.Server(config).run([self._socket])

    def convert_error(self, error: Exception) -> TrackingError:
        """Return `error` as a one-line `TrackingError` without secrets."""
        if isinstance(error, TrackingError):
            return error
        # The root cause is the informative part of "Max retries exceeded ... (Caused by ...)".
        root: BaseException = error
        while cause := root.__cause__ or root.__context__:
            root = cause
        reason = str(root if isinstance(root, OSError) else error) or type(error).__name__
        message = f"The MLflow store {self._store.display_uri} failed: {reason.splitlines()[0]}"
        return TrackingError(redact_secrets(message, self._store.uri)[:1000].rstrip(".") + ".")


class TokenMiddleware:
    """Requires the token as a query parameter, a bearer token or a cookie.

    Other users of the machine can connect to loopback, so binding to it is not enough.
    """

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app, self._token = app, token
        self._cookie_name = f"neurofold-{port}"  # all ports of a host share their cookies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._select_handler(HTTPConnection(scope))(scope, receive, send)

    def _select_handler(self, request: HTTPConnection) -> ASGIApp:
        if self._is_token(request.query_params.get("token", "")):
            return self._build_sign_in_response() if request.scope["path"] == "/" else self._app
        if self._is_token(request.headers.get("authorization", "").removeprefix("Bearer ")):
            return self._app
        # A browser also sends the cookie from a page on another port, which another user may own.
        origin = request.headers.get("origin")
        is_same_origin = origin is None or urlsplit(origin).netloc == request.headers.get("host")
        if is_same_origin and self._is_token(request.cookies.get(self._cookie_name, "")):
            return self._app
        return PlainTextResponse(_FORBIDDEN_MESSAGE, 403)

    def _is_token(self, value: str) -> bool:
        return compare_digest(value.encode(), self._token.encode())

    def _build_sign_in_response(self) -> Response:
        response = HTMLResponse(_SIGN_IN_PAGE, headers={"Referrer-Policy": "no-referrer"})
        response.set_cookie(self._cookie_name, self._token, httponly=True, samesite="lax")
        return response


def serve_requests(caller: Connection, lock_directory: Path) -> None:
    gc.set_threshold(100_000)  # importing MLflow allocates many objects and frees none
    service = TrackingService(lock_directory)
    while True:
        method, arguments = caller.recv()
        try:
            reply = getattr(service, method)(*arguments)
        except Exception as error:
            reply = service.convert_error(error)
        caller.send(reply)


if __name__ == "__main__":
    serve_requests(Connection(int(sys.argv[1])), Path(sys.argv[2]))
