"""The path of docs/cluster.md, with real `ray` commands over SSH. Start it with ./run.

The tests are steps on one cluster, and run in order.
"""

import os
import socket
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from tests.cluster.hosts import (
    ADDRESSES,
    HOME,
    Host,
    build_test_config,
    prepare_network,
    suspend_trial_on_each_host,
)
from tests.processes import wait_until

SCRATCH = Path(os.environ["CLUSTER_SCRATCH"])
LAPTOP = SCRATCH / "laptop"
STUDY = {
    "data": {"tables": ["synthetic.csv"], "id": "id", "label": "label"},
    "space": {
        "embeddings": {"none": {}, "lle": {"neighbors": [8, 12, 16, 24], "dimensions": [2, 5]}},
        "classifiers": {"lda": {"shrinkage": [0.1, 0.5]}},
    },
}


def start_command(command):
    """Start a command on the laptop."""
    environment = {
        **os.environ,
        "PATH": f"{LAPTOP}/.venv/bin:{os.environ['PATH']}",
        "TMPDIR": str(SCRATCH),
        "RAY_UP_enable_autoscaler_v2": "0",  # v2 launches no worker on a list of hosts
    }
    return subprocess.Popen(
        command, shell=True, cwd=LAPTOP, env=environment, stdin=subprocess.DEVNULL
    )


def run_command(command):
    assert start_command(command).wait(timeout=150) == 0, command


def is_listening(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def read_python_version(host, interpreter):
    command = ["nsenter", "--all", f"--target={host.init_pid}", interpreter, "--version"]
    return subprocess.check_output(command, text=True).split()[1]


def fetch_directory(name):
    run_command(f"ray rsync-down cluster.yaml {name}/ {name}/")
    return LAPTOP / name


def assert_same_results(directory, local_run):
    assert local_run.wait(timeout=150) == 0
    expected = LAPTOP / "local"
    for name in ["results.csv", "predictions.csv"]:
        assert len(pd.read_csv(expected / name)) > 1
        assert (directory / name).read_text() == (expected / name).read_text()


@pytest.fixture(scope="module", autouse=True)
def local_run():
    """The same study on the laptop alone, which runs while the cluster comes up."""
    (study := LAPTOP / "study").mkdir()
    label = np.arange(100) % 2
    table = pd.DataFrame(np.random.default_rng(0).normal(label[:, None] * 0.3, 1, (100, 20)))
    table = table.add_prefix("measure_").assign(label=label)
    table.rename_axis("id").to_csv(study / "synthetic.csv")
    (study / "study.yaml").write_text(yaml.safe_dump(STUDY))
    return start_command("neurofold run study/study.yaml --out local --no-mlflow --workers 1")


@pytest.fixture(scope="module")
def hosts():
    prepare_network(SCRATCH)
    head, worker = Host("head", SCRATCH), Host("worker", SCRATCH)
    (LAPTOP / "cluster.yaml").write_text(yaml.safe_dump(build_test_config(SCRATCH)))
    yield head, worker
    for log in head.resolve_path("/tmp/ray").glob("session_2*/logs/monitor.[oe]*"):
        print(log.read_text()[-4000:])  # a worker's start-up failure is logged only here


def test_ray_up_starts_a_head_that_binds_its_dashboard_to_loopback(hosts):
    head, worker = hosts
    run_command("ray up --yes cluster.yaml")
    assert not worker.resolve_path(f"{HOME}/neurofold").exists()
    assert head.resolve_path(f"{HOME}/.ray/auth_token").exists()
    assert is_listening(ADDRESSES["head"], 6379)
    assert not is_listening(ADDRESSES["head"], 8265)


def test_a_submitted_study_starts_the_worker_and_equals_a_local_run(local_run, hosts):
    run_command("ray rsync-up cluster.yaml study/ study/")
    submitted = start_command(
        "ray submit cluster.yaml examples/submit.py study/study.yaml --out results"
    )
    for process in suspend_trial_on_each_host(*hosts):
        process.resume()
    assert submitted.wait(timeout=150) == 0

    results = fetch_directory("results")
    assert set(pd.read_csv(results / "trials.csv")["host"]) == {"head", "worker"}
    assert_same_results(results, local_run)
    for path in filter(Path.is_file, results.rglob("*")):
        assert HOME.encode() not in path.read_bytes(), path


def test_the_worker_has_the_heads_packages_and_no_table(hosts):
    head, worker = (
        {
            path.name
            for path in host.resolve_path(f"{HOME}/neurofold/.venv").glob("lib/*/*/*.dist-info")
        }
        for host in hosts
    )
    assert head == worker
    assert any(name.startswith("neurofold-") for name in worker)
    assert not list(hosts[1].resolve_path(HOME).rglob("synthetic.csv"))


def test_both_hosts_run_the_required_python_and_not_their_default(hosts):
    required = (LAPTOP / ".python-version").read_text().strip()
    assert not read_python_version(hosts[0], "/usr/bin/python3").startswith(f"{required}.")
    head, worker = (
        read_python_version(host, f"{HOME}/neurofold/.venv/bin/python") for host in hosts
    )
    assert head == worker
    assert head.startswith(f"{required}.")
    assert hosts[1].resolve_path(f"{HOME}/neurofold/python-version.txt").read_text().strip() == head


def test_a_job_runs_on_the_cluster_too(local_run, hosts):
    job = "neurofold run ~/study/study.yaml --out ~/job --address auto --no-mlflow"
    run_command(f"ray exec cluster.yaml 'ray job submit -- {job}'")
    assert_same_results(fetch_directory("job"), local_run)


def test_a_detached_study_survives_the_loss_of_the_worker(local_run, hosts):
    head, worker = hosts
    run_command("ray submit --tmux cluster.yaml examples/submit.py study/study.yaml --out detached")
    on_head, _ = suspend_trial_on_each_host(head, worker)
    worker.kill()
    assert head.find_processes("bin/neurofold run")
    on_head.resume()
    wait_until(lambda: not head.find_processes("bin/neurofold run"), "the study to end")
    assert_same_results(fetch_directory("detached"), local_run)


def test_ray_down_ends_ray(hosts):
    assert hosts[0].find_processes("gcs_server")
    run_command("ray down --yes cluster.yaml")
    wait_until(lambda: not hosts[0].find_processes("gcs_server"), "Ray to stop", timeout=30)
