"""Rounds on one real local Ray, started from another thread with conflicting settings."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from search.config.messages import StudyError
from search.execution import Job, RayExecutor, TrialError, TrialMetric
from tests.search.execution import workloads
from tests.search.execution.workloads import make_jobs, merge_results


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    long_temp = tmp_path_factory.mktemp("t" * 90)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setenv("TMPDIR", str(long_temp))
        patch.setenv("RAY_ADDRESS", "127.0.0.1:1")
        patch.setenv("OPENBLAS_NUM_THREADS", "2")
        before = dict(os.environ)
        ray_executor = thread.submit(RayExecutor, workers=2).result()
        assert dict(os.environ) == before
    with ray_executor:
        yield ray_executor


def test_results_equal_a_direct_call(executor):
    shared = np.random.default_rng(0).normal(size=(700, 3))
    jobs = make_jobs(range(700), group_size=7)
    trials = list(executor.run_jobs(workloads.scale_rows, shared, jobs))
    results = merge_results(trials)
    expected = workloads.scale_rows(shared, range(700))
    np.testing.assert_array_equal([results[job.key[0]] for job in jobs], expected)
    assert 1 < len(trials) < 100
    assert {trial.host for trial in trials} == {socket.gethostname()}


def test_trial_has_one_family_and_reports_its_config_and_metric(executor):
    jobs = [
        Job(
            (str(split), family, str(n_neighbors)),
            1e-4,
            str(split),
            config,
            split + n_neighbors / 100,
        )
        for split in range(1, 31)
        for family in ["lle", "isomap"]
        for n_neighbors in [8, 12]
        for config in [{"split": f"outer {split}", "family": family, "neighbors": n_neighbors}]
    ]
    trials = list(
        executor.run_jobs(workloads.negate_payloads, None, jobs, TrialMetric("inner_r2", max))
    )
    assert sorted(key for trial in trials for key in trial.results) == sorted(
        job.key for job in jobs
    )
    assert len(trials) <= 4
    for trial in trials:
        splits, families, _ = zip(*trial.results, strict=True)
        (family,) = set(families)
        expected_splits = f"outer {splits[0]} to {splits[-1]}"
        assert trial.config == {"split": expected_splits, "family": family, "neighbors": "8, 12"}
        assert trial.metrics == {"inner_r2": max(trial.results.values())}


def test_local_classes_are_serialized_in_both_directions(executor):
    class LocalClass:
        def __init__(self, value):
            self.value = value

    results = merge_results(executor.run_jobs(workloads.apply_function, LocalClass, make_jobs([3])))
    assert results["job 0"].value == 3


@pytest.mark.parametrize("n_jobs", [0, 1, 100_000])
def test_any_number_of_jobs_is_computed(executor, n_jobs):
    results = merge_results(
        executor.run_jobs(workloads.negate_payloads, None, make_jobs(range(n_jobs), seconds=0))
    )
    assert results == {f"job {index}": -index for index in range(n_jobs)}


def test_long_jobs_run_first_and_keep_their_keys(executor, tmp_path):
    payloads = range(300, -1, -1)
    jobs = [*make_jobs(payloads, seconds=0.2)[:-1], make_jobs(payloads, seconds=50)[-1]]
    trials = executor.run_jobs(workloads.negate_after_release, tmp_path / "release", jobs)
    first = next(trials)
    (tmp_path / "release").touch()
    assert first.results == {("job 300",): 0}
    assert merge_results([first, *trials]) == {f"job {index}": index - 300 for index in range(301)}


def get_two_worker_pids(executor, directory):
    directory.mkdir(exist_ok=True)
    return set(
        merge_results(
            executor.run_jobs(workloads.wait_at_barrier, directory, make_jobs([2, 2], seconds=10))
        ).values()
    )


def test_next_round_reuses_all_workers(executor, tmp_path):
    workers = get_two_worker_pids(executor, tmp_path / "first")
    assert len(workers) == 2
    assert get_two_worker_pids(executor, tmp_path / "second") == workers


def test_short_trials_do_not_starve_a_second_worker(executor, tmp_path):
    for worker in get_two_worker_pids(executor, tmp_path):
        psutil.Process(worker).kill()
    merge_results(executor.run_jobs(workloads.negate_payloads, None, make_jobs([0])))
    jobs = [  # one family per job, and therefore one trial per job
        Job((str(index),), 0.1, "", {"family": index}, 0.1) for index in range(1000)
    ]
    workers = set()
    for trial in executor.run_jobs(workloads.sleep_and_get_pid, None, jobs):
        workers |= set(trial.results.values())
        if len(workers) == 2:
            break
    assert len(workers) == 2


def test_workers_use_one_thread(executor):
    assert merge_results(executor.run_jobs(workloads.count_threads, None, make_jobs([0]))) == {
        "job 0": {1}
    }


def test_exception_is_raised_after_the_finished_trials(executor):
    trials = []
    with pytest.raises(TrialError, match=r"(?s)in invert_payloads.*ZeroDivisionError"):
        trials.extend(
            executor.run_jobs(workloads.invert_payloads, None, make_jobs([2] * 99 + [0], seconds=1))
        )
    assert set(merge_results(trials).values()) == {0.5}


@pytest.mark.parametrize("outcome", ["return", "crash"])
def test_late_trial_of_a_failed_round_is_discarded(executor, tmp_path, outcome):
    (tmp_path / "barrier").mkdir()
    jobs = make_jobs(["raise", outcome], seconds=9)
    with pytest.raises(TrialError, match="ArithmeticError"):
        merge_results(executor.run_jobs(workloads.outlive_failed_trial, tmp_path, jobs))
    (tmp_path / "release").touch()
    time.sleep(1.5)  # so that the outcome reaches the driver before the next round
    assert merge_results(executor.run_jobs(workloads.negate_payloads, None, make_jobs([1]))) == {
        "job 0": -1
    }


def test_missing_result_raises(executor):
    with pytest.raises(TrialError, match="Expected 1 results, one per job; got 0"):
        merge_results(executor.run_jobs(workloads.drop_first_result, None, make_jobs([0])))


def test_cancelled_round_does_not_affect_the_next(executor):
    abandoned = executor.run_jobs(workloads.sleep_and_get_pid, None, make_jobs([0.05] * 100))
    next(abandoned)
    assert merge_results(executor.run_jobs(workloads.negate_payloads, None, make_jobs([1, 2]))) == {
        "job 0": -1,
        "job 1": -2,
    }
    with pytest.raises(TrialError, match="cancelled"):
        next(abandoned)


def test_killed_worker_recomputes_only_its_trial(executor, tmp_path):
    payloads = [*map(str, range(20)), "crash", *map(str, range(20, 40))]
    results = merge_results(
        executor.run_jobs(workloads.crash_once, tmp_path, make_jobs(payloads, seconds=1))
    )
    assert (tmp_path / "crashed").exists()
    assert sorted(results.values()) == sorted(payloads)
    assert sorted((tmp_path / "computed").read_text().split()) == sorted(payloads)


def test_worker_killed_between_rounds_is_replaced(executor):
    (worker,) = merge_results(
        executor.run_jobs(workloads.sleep_and_get_pid, None, make_jobs([0]))
    ).values()
    psutil.Process(worker).kill()
    assert (
        len(
            merge_results(
                executor.run_jobs(
                    workloads.sleep_and_get_pid, None, make_jobs([0.01] * 20, seconds=1)
                )
            )
        )
        == 20
    )


def test_job_that_always_kills_its_worker_is_reported(executor):
    with pytest.raises(TrialError, match=r"(?s)lost its worker 4 times.*'split': '0'.*died"):
        merge_results(executor.run_jobs(workloads.kill_worker, None, make_jobs([0])))


def test_caller_does_not_import_ray():
    script = "import sys, search.execution; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_zero_workers_raises():
    with pytest.raises(StudyError, match="at least 1"):
        RayExecutor(workers=0)
