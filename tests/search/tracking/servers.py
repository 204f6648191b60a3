"""Test servers: `neurofold ui` as a subprocess, and a recording TCP proxy."""

import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil

from tests.processes import is_alive, wait_until

# These variables disable MLflow's telemetry, which the product must do without them.
EXCLUDED_PREFIXES = (
    "MLFLOW_",
    "DO_NOT_TRACK",
    "PYTEST_",
    "CI",
    "GITHUB_ACTIONS",
    "no_proxy",
    "NO_PROXY",
)


@dataclass
class UiServer:
    directory: Path
    url: str
    browser_url: str  # the URL that is passed to the browser
    processes: list
    client: object

    @property
    def address(self):
        return urlsplit(self.url).netloc

    @property
    def token(self):
        return parse_qs(urlsplit(self.url).query)["token"][0]

    def get_run_id(self, results):
        experiment = self.client.get_experiment_by_name("neurofold").experiment_id
        query = f"tags.identity = '{results.manifest.identity}'"
        return self.client.search_runs([experiment], query)[0].info.run_id


@contextmanager
def start_ui(directory, studies, make_client):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(EXCLUDED_PREFIXES)
    }
    command = [
        sys.executable,
        "-P",
        "-m",
        "search",
        "ui",
        *studies,
        "--port",
        str(find_free_port()),
    ]
    with start_recording_proxy() as (proxy, outbound_requests):
        proxies = dict.fromkeys(["http_proxy", "https_proxy"], f"http://{proxy}")
        overrides = {
            "HOME": str(directory),
            "BROWSER": "echo",
            "PYTHONPATH": str(Path(__file__).parents[3]),
        }
        with psutil.Popen(
            command,
            cwd=directory,
            env=inherited | proxies | overrides,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                first_line, browser_url = (process.stdout.readline().strip() for _ in range(2))
                assert first_line.startswith("MLflow: http"), first_line
                descendants = [
                    child for child in process.children(recursive=True) if child.name() != "echo"
                ]
                yield UiServer(
                    directory,
                    first_line.split()[1],
                    browser_url,
                    [process, *descendants],
                    make_client(directory),
                )
            finally:
                process.send_signal(signal.SIGINT)
            assert (process.stdout.read(), process.wait()) == ("", 0)
    wait_until(lambda: not any(map(is_alive, descendants)), "the server to exit", timeout=2)
    assert outbound_requests == []


def find_free_port():
    """Return a port below the ephemeral range, where another test's Ray cannot take it."""
    for port in range(25_000 + os.getpid() % 500, 26_000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextmanager
def start_recording_proxy(port=None):
    """Yield a proxy's address and the bytes that it receives. It forwards to `port`, if given."""
    received = []

    def forward_bytes(source, target, recorded):
        with suppress(OSError):
            while chunk := source.recv(2**16):
                recorded += chunk
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            received.append(recorded := bytearray())
            if port is not None:
                with socket.create_connection(("127.0.0.1", port)) as server:
                    for connection in (server, self.request):
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    reverse_arguments = [server, self.request, bytearray()]
                    threading.Thread(
                        target=forward_bytes, args=reverse_arguments, daemon=True
                    ).start()
                    forward_bytes(self.request, server, recorded)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{relay.server_address[1]}", received
        relay.shutdown()
