"""The UI's server is a real MLflow server, so it also serves as a remote store."""

import itertools
import re
import shutil
import socket
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest

from search.storage.transaction import open_transaction
from search.tracking import Tracker, TrackingError, serve_ui
from search.tracking.content import build_study_runs
from tests.search.tracking.servers import start_recording_proxy


def copy_with_tracking_options(results, directory, tracking):
    shutil.copytree(results.folder, directory)
    study = results.manifest.study | {"tracking": tracking}
    with open_transaction(directory) as transaction:
        results.manifest.model_copy(update={"study": study}).stage(transaction)
    return directory


def send_request(ui, path, method="GET", headers=None):
    with closing(HTTPConnection(ui.address)) as http:
        http.request(method, path, headers=headers or {})
        response = http.getresponse()
        return response.status, response.read(), response.headers


def test_ui_serves_runs_on_loopback(ui, simple_study):
    sockets = [connection for process in ui.processes for connection in process.net_connections()]
    listening = {
        f"{connection.laddr.ip}:{connection.laddr.port}"
        for connection in sockets
        if connection.status == "LISTEN"
    }
    assert listening == {ui.address}
    assert ui.address.startswith("127.0.0.1:")
    report = (
        f"/get-artifact?path=report.html&run_uuid={ui.get_run_id(simple_study)}&token={ui.token}"
    )
    assert send_request(ui, report)[1] == (simple_study.folder / "report.html").read_bytes()


def test_every_route_requires_the_token(ui, simple_study):
    run = ui.get_run_id(simple_study)
    routes = [
        "/?",
        "/health?",
        "/static-files/favicon.ico?",
        f"/get-artifact?path=predictions.csv&run_uuid={run}",
        f"/api/2.0/mlflow/runs/get?run_id={run}",
        f"/ajax-api/2.0/mlflow/artifacts/list?run_id={run}",
        "/api/2.0/mlflow-artifacts/artifacts?",
    ]
    cookie = send_request(ui, f"/?token={ui.token}")[2]["Set-Cookie"]
    assert "HttpOnly" in cookie
    cookie = cookie.partition(";")[0]
    for route in routes:
        for headers in ({"Cookie": cookie}, {"Authorization": f"Bearer {ui.token}"}):
            assert send_request(ui, route, headers=headers)[0] == 200, route
        for method, invalid_token in itertools.product(
            ["GET", "POST"], ["", "&token=", "&token=%C3%A9"]
        ):
            assert send_request(ui, route + invalid_token, method)[0] == 403
        for headers in (
            {"Cookie": cookie[:-1]},
            {"Authorization": "Bearer "},
            {"Cookie": cookie, "Origin": "http://127.0.0.1:1"},
        ):
            assert send_request(ui, route, headers=headers)[0] == 403


def test_token_is_hidden_from_process_listings(ui):
    for process in ui.processes:
        assert ui.token not in repr([process.cmdline(), process.environ()])
    assert ui.token not in ui.browser_url
    page = Path(url2pathname(urlsplit(ui.browser_url).path))
    assert page.parent.stat().st_mode & 0o777 == 0o700
    assert ui.token in page.read_text()


def test_server_receives_subject_data_only_on_request(
    ui, simple_study, validation, tmp_path, monkeypatch
):
    unshared = copy_with_tracking_options(
        simple_study, tmp_path / "unshared", {"experiment": "remote"}
    )
    shared = copy_with_tracking_options(
        simple_study, tmp_path / "shared", {"experiment": "remote", "share_subjects": True}
    )
    private_patterns = [
        rb"scan\d{4}",
        rb"\bP0\d\d,",
        rb"0\.123456789",
        rb"arrays\.npz",
        rb"report\.html",
    ]
    private_patterns += [rb"study\.yaml", re.escape(bytes(tmp_path))]
    with start_recording_proxy(urlsplit(ui.url).port) as (relay, received):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{relay}")
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", ui.token)
        with Tracker() as tracker:
            assert tracker.log_validation(unshared, validation).subjects_withheld
            first = tracker.log_study(unshared)
            sent = b"".join(received)
            second = tracker.log_study(shared)
            tracker.log_validation(shared, validation)
    assert (first.already_logged, first.store_uri) == (True, f"http://{relay}")
    assert (simple_study.folder / "results.csv").read_bytes() in sent
    assert b"roc.png" in sent
    assert [pattern for pattern in private_patterns if re.search(pattern, sent)] == []
    assert (second.run_id, second.subjects_withheld) == (first.run_id, False)
    assert all(re.search(pattern, b"".join(received)) for pattern in private_patterns)


@contextmanager
def start_failing_gateway(ui, should_fail):
    """Yield a gateway to the UI's server that returns 503 whenever `should_fail` is true.

    It forwards those requests first, as a real gateway may.
    """
    endpoints = []

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(HTTPConnection(ui.address)) as http:
                headers = {**self.headers, "Authorization": f"Bearer {ui.token}"}
                http.request(self.command, self.path, body, headers)
                response = http.getresponse()
                status, content = response.status, response.read()
            endpoints.append(urlsplit(self.path).path.partition("/mlflow")[2][:24])
            if should_fail(endpoints):
                status, content = 503, b"Try again later"
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", endpoints
        server.shutdown()


def test_status_503_is_retried_without_duplicates(
    ui, simple_study, make_client, tmp_path, monkeypatch
):
    def should_fail(endpoints):
        return is_down or endpoints.count(endpoints[-1]) in (1, 3)  # per endpoint

    directory = copy_with_tracking_options(
        simple_study, tmp_path / "study", {"experiment": "busy", "share_subjects": True}
    )
    with start_failing_gateway(ui, should_fail) as (address, endpoints):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:hunter2@{address}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
        with Tracker() as tracker:
            is_down = False
            logged = tracker.log_study(directory)
            is_down = True
            endpoints.clear()
            with pytest.raises(TrackingError, match=rf"ann:\*\*\*@{address} failed.*503") as raised:
                tracker.log_study(directory)
        assert (len(endpoints), "hunter2" in str(raised.value)) == (1 + 3, False)

        endpoints.clear()
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "6")
        with Tracker() as tracker, pytest.raises(TrackingError):
            tracker.log_study(directory)
        assert len(endpoints) == 1 + 6
    client = make_client(ui.directory)
    runs = client.search_runs([logged.experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * (
        1 + len(build_study_runs(simple_study).children)
    )
    assert [model.status for model in client.search_logged_models([logged.experiment_id])] == [
        "READY"
    ]


def test_busy_port_and_empty_store_are_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(TrackingError, match=f"Cannot listen on port {port}"):
            serve_ui([], port, False, print)
    with pytest.raises(TrackingError, match="contains no study"):
        serve_ui([], port, False, print)
    assert not any(tmp_path.iterdir())
