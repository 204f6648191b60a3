"""The path of docs/slurm.md, on a real Slurm. Start it with ./run-slurm.

The tests are steps of one job and of concurrent ones, and run in order.
"""

import os
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import yaml

from tests.cluster.hosts import Host, prepare_network
from tests.cluster.slurm import NODES, Job, read_output, start_slurm
from tests.processes import filter_by_command, is_alive, wait_until
from tests.studies import generate_table

SCRATCH = Path(os.environ["CLUSTER_SCRATCH"])
WORK_DIRECTORY = SCRATCH / "a project"
STUDY = {
    "data": {"tables": ["synthetic.csv"], "id": "id", "subject": "subject", "label": "dx"},
    "space": {
        "embeddings": {"none": {}, "lle": {"neighbors": [8, 12, 16, 24], "dimensions": [2, 5]}},
        "classifiers": {"lda": {"shrinkage": [0.1, 0.5]}},
    },
}
TWO_NODES = "--nodes=2 --cpus-per-task=1 --mem=3G"


def submit_job(options, out, study="my study.yaml"):
    return Job(WORK_DIRECTORY, options, study, out)


def list_stored_units(out):
    return {path: path.stat().st_mtime_ns for path in (WORK_DIRECTORY / out).glob("units/**/*.npz")}


def list_private_directories(hosts):
    return {
        directory
        for host in hosts
        for directory in host.resolve_path("/tmp").glob("neurofold-??????")
    }


def assert_same_results(first, second):
    for name in ["results.csv", "predictions.csv"]:
        assert len(pd.read_csv(WORK_DIRECTORY / first / name)) > 1
        assert (WORK_DIRECTORY / first / name).read_text() == (
            WORK_DIRECTORY / second / name
        ).read_text()


@pytest.fixture(scope="module", autouse=True)
def hosts():
    WORK_DIRECTORY.mkdir()
    table = generate_table((("CN", 50), ("AD", 50)), n_features=20)
    table.to_csv(WORK_DIRECTORY / "synthetic.csv", index=False)
    (WORK_DIRECTORY / "my study.yaml").write_text(yaml.safe_dump(STUDY))
    prepare_network(SCRATCH)
    started = [Host(name, SCRATCH) for name in NODES]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(SCRATCH / "slurm.conf"))
        start_slurm(SCRATCH / "slurm.conf", started)
        yield started


@pytest.fixture(scope="module")
def suspended_job():
    """A job on both nodes, whose command is suspended once it has stored some work."""
    job = submit_job(TWO_NODES, "held")
    suspend_after_first_trial(job, "held")
    return job


def suspend_after_first_trial(job, out):
    before = list_stored_units(out)
    wait_until(
        lambda: "candidates" in job.log or job.has_ended, "a plan", timeout=900, poll_interval=0.5
    )
    assert not job.has_ended, job.log
    (command,) = filter_by_command(job.list_processes(), "bin/neurofold run")
    wait_until(
        lambda: list_stored_units(out) != before, "a stored trial", timeout=600, poll_interval=0.02
    )
    command.suspend()
    return command


def test_ray_respects_the_allocation_and_requires_the_token(suspended_job):
    raylets = filter_by_command(suspended_job.list_processes(), "raylet/raylet")
    assert len(raylets) == 2
    for raylet in raylets:
        command, environment = " ".join(raylet.cmdline()), raylet.environ()
        assert "CPU,1," in command  # of the node's eight
        assert f"--object_store_memory={3 * 2**30 // 4} " in command
        assert environment["HOME"].startswith("/tmp/neurofold-")
    token = environment["RAY_AUTH_TOKEN"]
    assert not filter_by_command(suspended_job.list_processes(), token)
    assert token not in suspended_job.log

    (command,) = filter_by_command(suspended_job.list_processes(), "bin/neurofold run")
    (address,) = [argument for argument in command.cmdline() if argument.startswith("--address=")]

    def check_health(token):
        environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        return subprocess.run(["ray", "health-check", address], env=environment).returncode

    assert check_health(token) == 0
    assert check_health("another") != 0


def test_jobs_on_the_same_nodes_are_isolated(suspended_job, hosts):
    ray, directories = (
        filter_by_command(suspended_job.list_processes(), "ray/core/src"),
        list_private_directories(hosts),
    )
    assert len(ray) >= 3
    two_node_job = submit_job(TWO_NODES, "on two")
    one_node_job = submit_job("--nodelist=head --cpus-per-task=1 --mem=3G", "on one")
    (raylet,) = wait_until(
        lambda: filter_by_command(one_node_job.list_processes(), "raylet/raylet"),
        "Ray to start",
        timeout=600,
    )
    assert f"--object_store_memory={3 * 2**30 // 4}" in raylet.cmdline()
    two_node_job.assert_final_state("COMPLETED")
    one_node_job.assert_final_state("COMPLETED")
    assert "on 1 worker" in one_node_job.log
    assert set(pd.read_csv(WORK_DIRECTORY / "on two" / "trials.csv")["host"]) == set(NODES)
    assert_same_results("on two", "on one")

    assert all(map(is_alive, ray))
    wait_until(
        lambda: not two_node_job.list_processes() + one_node_job.list_processes(),
        "their processes to end",
    )
    assert list_private_directories(hosts) == directories


def test_an_invalid_study_fails_the_job_with_its_error(hosts):
    directories = list_private_directories(hosts)
    job = submit_job(TWO_NODES, "nothing", study="absent.yaml")
    job.assert_final_state("FAILED")
    assert "absent.yaml" in job.log
    assert "Traceback" not in job.log
    assert list_private_directories(hosts) == directories


def test_the_time_limit_leaves_no_process_or_temporary_directory(suspended_job, hosts):
    read_output("scontrol", "update", f"JobId={suspended_job.id}", "TimeLimit=1")
    suspended_job.assert_final_state("TIMEOUT")
    wait_until(lambda: not suspended_job.list_processes(), "its processes to end")
    assert not list_private_directories(hosts)
    assert not (WORK_DIRECTORY / "held" / "results.csv").exists()


def test_a_resubmitted_job_resumes_and_survives_the_loss_of_a_node(hosts):
    stored_before = list_stored_units("held")
    resubmitted = submit_job(TWO_NODES, "held")
    command = suspend_after_first_trial(resubmitted, "held")
    hosts[1].kill()
    read_output("scontrol", "update", "NodeName=worker", "State=DOWN", "Reason=lost")
    command.resume()
    resubmitted.assert_final_state("COMPLETED")
    assert "Resuming" in resubmitted.log
    assert stored_before.items() < list_stored_units("held").items()
    assert_same_results("held", "on one")
