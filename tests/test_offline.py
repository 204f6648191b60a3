"""Tests of the wrapper script that isolates the test suite from the network."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

OFFLINE = Path(__file__).with_name("offline")
PRINT_ENVIRONMENT = """
import json, os, socket
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
print(json.dumps({
    "network": os.readlink("/proc/self/ns/net"),
    "interfaces": [name for _, name in socket.if_nameindex()],
    "home": os.environ["HOME"],
    "home_files": os.listdir(os.environ["HOME"]),
    "user": os.getuid(),
}))
"""


def run_offline(*command, **options):
    return subprocess.run([OFFLINE, *command], capture_output=True, text=True, **options)


def test_command_has_only_loopback_and_a_temporary_home():
    process = run_offline(sys.executable, "-c", PRINT_ENVIRONMENT)
    if "Cannot isolate" in process.stderr:
        pytest.skip(process.stderr)
    observed = json.loads(process.stdout)
    assert observed["network"] != str(Path("/proc/self/ns/net").readlink())
    assert observed["interfaces"] == ["lo"]
    assert observed["home_files"] == ["ray_bootstrap_config.yaml"]
    assert not Path(observed["home"]).exists()
    assert observed["user"] == os.getuid()


def test_command_runs_without_namespaces_only_with_if_possible(tmp_path):
    (failing_unshare := tmp_path / "unshare").write_text(
        "#!/bin/sh\necho not permitted >&2; exit 1\n"
    )
    failing_unshare.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["sh", "-c", "echo $RAY_USAGE_STATS_ENABLED; exit 7"]

    rejected = run_offline(*command, env=environment)
    assert (rejected.returncode, rejected.stdout) == (1, "")
    assert "not permitted" in rejected.stderr

    allowed = run_offline("--if-possible", *command, env=environment)
    assert (allowed.returncode, allowed.stdout) == (7, "0\n")
    assert "without network isolation" in allowed.stderr
