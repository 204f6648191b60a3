"""Joining a cluster, with a real head node on loopback. tests/cluster covers several hosts."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from search.config.messages import StudyError
from search.execution import RayExecutor, TrialError
from search.execution.ray_executor import build_local_environment
from search.processes import SINGLE_THREAD_ENVIRONMENT, SOURCE_ROOT
from tests.processes import wait_until
from tests.search.execution import workloads
from tests.search.execution.workloads import make_jobs, merge_results

HEAD_SCRIPT = """
import os, sys
from ray.cluster_utils import Cluster

cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
if "WORKER_NODE_CORES" in os.environ:
    os.environ["IS_WORKER_NODE"] = "1"
    cluster.add_node(num_cpus=int(os.environ["WORKER_NODE_CORES"]))
print(cluster.address, flush=True)
sys.stdin.read()
"""


def kill_process_tree(process):
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


@contextmanager
def start_cluster(**settings):
    """Yield the address of a new cluster whose nodes are not limited to one thread."""
    home = Path(tempfile.mkdtemp(dir="/tmp"))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = build_local_environment() | dict.fromkeys(SINGLE_THREAD_ENVIRONMENT, "2")
    environment |= {"HOME": str(home), "RAY_TMPDIR": str(home)}
    process = psutil.Popen(
        [sys.executable, "-c", HEAD_SCRIPT],
        env=environment | {"PYTHONPATH": str(SOURCE_ROOT)} | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in ["RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]:
            patch.setenv(name, environment[name])
        try:
            yield process.stdout.readline().strip()
        finally:
            kill_process_tree(process)
            process.communicate()
            shutil.rmtree(home)


@pytest.fixture(scope="module")
def head():
    with start_cluster() as address:
        yield address


def test_trials_run_on_the_cluster_and_release_its_workers(head, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", head)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    with RayExecutor("auto", workers=1) as executor:
        keys = executor.run_jobs(
            workloads.read_environment, None, make_jobs(["AWS_SECRET_ACCESS_KEY"])
        )
        assert merge_results(keys) == {"job 0": None}
        assert merge_results(executor.run_jobs(workloads.count_threads, None, make_jobs([0]))) == {
            "job 0": {1}
        }
        (worker_pid,) = set(
            merge_results(
                executor.run_jobs(workloads.sleep_and_get_pid, None, make_jobs([0.02] * 50))
            ).values()
        )
        worker = psutil.Process(worker_pid)
        assert HEAD_SCRIPT in worker.parent().parent().cmdline()
        executor.run_jobs(workloads.sleep_and_get_pid, None, make_jobs([600]))
        time.sleep(0.5)
    worker.wait(timeout=30)


def test_trial_is_retried_after_an_out_of_memory_kill(tmp_path):
    # Ray kills a worker at each memory check, so the interval must fit a trial even under load.
    memory_pressure = {"RAY_memory_usage_threshold": "0", "RAY_memory_monitor_refresh_ms": "25000"}
    with start_cluster(**memory_pressure) as address, RayExecutor(address, workers=1) as executor:
        assert merge_results(executor.run_jobs(workloads.hang_once, tmp_path, make_jobs([7]))) == {
            "job 0": 7
        }


def test_trials_of_a_lost_node_are_retried(tmp_path):
    fast_health_checks = {
        "RAY_health_check_period_ms": "500",
        "RAY_health_check_initial_delay_ms": "0",
    }
    with (
        start_cluster(WORKER_NODE_CORES="2", **fast_health_checks) as address,
        RayExecutor(address) as executor,
    ):
        trials = executor.run_jobs(workloads.hang_on_worker_node, tmp_path, make_jobs(range(6), 60))
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2, "two trials on the other node")
        kill_process_tree(psutil.Process(int(next(tmp_path.iterdir()).name)).parent())
        (tmp_path / "lost").touch()
        assert merge_results(trials) == {f"job {index}": index for index in range(6)}


def test_node_with_different_versions_is_rejected(head, monkeypatch, tmp_path):
    (dist_info := tmp_path / "scipy-0.1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: scipy\nVersion: 0.1\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with (
        RayExecutor(head) as executor,
        pytest.raises(TrialError, match=r"the head has .* scipy 0\.1\."),
    ):
        merge_results(executor.run_jobs(workloads.negate_payloads, None, make_jobs([0])))


def test_wrong_token_is_reported(head, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with (
        RayExecutor(head) as executor,
        pytest.raises(StudyError, match=r"(?s)Could not join.*token"),
    ):
        merge_results(executor.run_jobs(workloads.negate_payloads, None, make_jobs([0])))


def test_address_without_a_cluster_raises():
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unconnected.getsockname()[1]}"
        with (
            RayExecutor(address) as executor,
            pytest.raises(StudyError, match=f"{address}.*refused"),
        ):
            merge_results(executor.run_jobs(workloads.negate_payloads, None, make_jobs([0])))


@pytest.mark.parametrize("address", ["", "local", "head", "head:99999", "ray://head:10001"])
def test_invalid_address_never_starts_a_local_ray(address, monkeypatch):
    with pytest.raises(StudyError, match="does not name a Ray cluster"):
        RayExecutor(address)
    monkeypatch.setitem(os.environ, "RAY_ADDRESS", address or "local")
    with pytest.raises(StudyError, match="RAY_ADDRESS"):
        RayExecutor("auto")
