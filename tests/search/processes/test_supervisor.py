"""Cleanup of Ray's processes and files when a user's script is terminated."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from search.execution import RayExecutor, TrialError
from search.processes import SOURCE_ROOT
from tests.processes import filter_by_command, is_alive, wait_until
from tests.search.execution import workloads
from tests.search.execution.workloads import make_jobs, merge_results

PACKAGES = ["embeddings", "search", "trials"]
SCRIPT = f"""
import sys
sys.path.insert(0, {str(SOURCE_ROOT)!r})
from search.execution import RayExecutor
from tests.search.execution.workloads import *

try:
    with RayExecutor(workers=1) as executor:
        trials = executor.run_jobs(locate_packages, None, make_jobs({PACKAGES}))
        print(*merge_results(trials).values(), flush=True)
        merge_results(executor.run_jobs(sleep_and_get_pid, None, make_jobs([600])))
except KeyboardInterrupt:
    print("interrupted")
"""


class UserScript:
    """A running script that has finished its first round."""

    def __init__(self, directory, **environment):
        self.directory = directory
        for name in PACKAGES:
            (directory / f"{name}.py").write_text("raise SystemExit('the wrong module')")
        (directory / "script.py").write_text(SCRIPT)
        self.files = set(directory.iterdir())
        excluded_prefixes = ("RAY_", "TUNE_", "no_proxy", "NO_PROXY")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(excluded_prefixes)
        }
        self.process = psutil.Popen(
            [sys.executable, "script.py"],
            cwd=directory,
            env={**inherited, "HOME": str(directory), "PYTHONPATH": ".", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.first_line = self.process.stdout.readline()
        self.descendants = self.process.children(recursive=True)
        self.temp_directory = Path(
            filter_by_command(self.descendants, "-m search.execution.driver")[0].cwd()
        ).parent

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.communicate()

    def list_leaked_resources(self):
        files = [self.temp_directory, *set(self.directory.iterdir()) - self.files]
        return [*filter(is_alive, self.descendants), *filter(Path.exists, files)]


def test_sigint_is_silent_and_leaks_nothing(tmp_path):
    with UserScript(tmp_path) as script:
        expected = [str(SOURCE_ROOT / name / "__init__.py") for name in PACKAGES]
        assert sorted(script.first_line.split()) == " ".join(expected).split()
        os.killpg(script.process.pid, signal.SIGINT)
        assert script.process.communicate(timeout=20)[0] == "interrupted\n"
        assert script.list_leaked_resources() == []


def test_sigkill_leaks_nothing(tmp_path):
    with UserScript(tmp_path) as script:
        assert len(script.list_leaked_resources()) > 4
        os.killpg(script.process.pid, signal.SIGKILL)
        wait_until(
            lambda: script.list_leaked_resources() == [], "process and file cleanup", timeout=20
        )


def test_killed_driver_is_reported_and_leaks_nothing():
    before = set(psutil.Process().children(recursive=True))
    with RayExecutor(workers=1) as executor:
        merge_results(executor.run_jobs(workloads.negate_payloads, None, make_jobs([0])))
        started = set(psutil.Process().children(recursive=True)) - before
        unfinished = executor.run_jobs(workloads.sleep_and_get_pid, None, make_jobs([600]))
        filter_by_command(started, "-m search.execution.driver")[0].kill()
        with pytest.raises(TrialError, match="exited with status -9"):
            merge_results(unfinished)
    assert not any(map(is_alive, started))


@pytest.mark.skipif(
    {name for name, interface in psutil.net_if_stats().items() if interface.isup} != {"lo"},
    reason="Ray's opt-out variables are unset here, so loopback must be the only network",
)
def test_local_ray_is_private(tmp_path):
    requests = []

    def record_requests(proxy):
        with suppress(OSError):
            while True:
                with proxy.accept()[0] as client:
                    requests.append(client.recv(200))

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        threading.Thread(target=record_requests, args=[proxy], daemon=True).start()
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        with UserScript(tmp_path, http_proxy=url, https_proxy=url) as script:
            assert (
                filter_by_command(script.descendants, "raylet/raylet")[0].environ()["http_proxy"]
                == url
            )
            listening = {
                ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                for process in script.descendants
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
            assert listening and all(address.is_loopback for address in listening)
            assert script.temp_directory.stat().st_mode & 0o077 == 0

            (server,) = filter_by_command(script.descendants, "gcs/gcs_server")
            port = next(
                connection
                for connection in server.net_connections()
                if connection.status == "LISTEN"
            ).laddr.port
            join_script = f"import ray; ray.init('127.0.0.1:{port}')"
            without_token = subprocess.run(
                [sys.executable, "-c", join_script],
                env={**os.environ, "RAY_AUTH_MODE": "disabled"},
                capture_output=True,
                text=True,
                timeout=60,
            )
            assert without_token.returncode != 0
            assert "AuthenticationError" in without_token.stderr
    assert requests == []
