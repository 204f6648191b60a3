"""Compute functions that workers can import, and functions to build jobs and merge results."""

import os
import signal
import time

import numpy as np

from search.execution import Job


def make_jobs(payloads, seconds=0.01, group_size=1):
    return [
        Job((f"job {index}",), seconds, str(index // group_size), {"split": index}, payload)
        for index, payload in enumerate(payloads)
    ]


def merge_results(trials):
    """Return all results by the first element of their job key. Assert that none is repeated."""
    items = [(key[0], result) for trial in trials for key, result in trial.results.items()]
    assert len(items) == len(dict(items))
    return dict(items)


def scale_rows(shared, payloads):
    return [shared[row] * row for row in payloads]


def negate_payloads(shared, payloads):
    return [-payload for payload in payloads]


def negate_after_release(release_file, payloads):
    """Block all payloads but 0 until `release_file` exists, for at most a minute."""
    deadline = time.monotonic() + 60
    while payloads != [0] and not release_file.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return negate_payloads(None, payloads)


def sleep_and_get_pid(shared, payloads):
    time.sleep(sum(payloads))
    return [os.getpid()] * len(payloads)


def wait_at_barrier(directory, payloads):
    """Return once two processes have called this, which proves that both workers are running."""
    (directory / str(os.getpid())).touch()
    while len(list(directory.iterdir())) < 2:
        time.sleep(0.02)
    return [os.getpid()] * len(payloads)


def invert_payloads(shared, payloads):
    return [1 / payload for payload in payloads]


def outlive_failed_trial(directory, payloads):
    """Synchronize two trials. One raises; the other returns or crashes once it is released."""
    wait_at_barrier(directory / "barrier", payloads)
    if payloads == ["raise"]:
        raise ArithmeticError
    while not (directory / "release").exists():
        time.sleep(0.02)
    if payloads == ["crash"] and not (directory / "crashed").exists():
        (directory / "crashed").touch()
        kill_worker(None, payloads)
    return payloads


def apply_function(function, payloads):
    return [function(payload) for payload in payloads]


def read_environment(shared, payloads):
    return [os.environ.get(name) for name in payloads]


def drop_first_result(shared, payloads):
    return payloads[1:]


def crash_once(directory, payloads):
    """Log each computed payload. Kill the first worker that receives "crash"."""
    if "crash" in payloads and not (directory / "crashed").exists():
        (directory / "crashed").touch()
        kill_worker(None, payloads)
    with (directory / "computed").open("a") as log:
        log.writelines(f"{payload}\n" for payload in payloads)
    return payloads


def hang_once(directory, payloads):
    if not (directory / "hung").exists():
        (directory / "hung").touch()
        time.sleep(600)
    return payloads


def hang_on_worker_node(directory, payloads):
    """On the worker node, record the pid and hang. On the head, wait until that node is lost."""
    if "IS_WORKER_NODE" in os.environ:
        (directory / str(os.getpid())).touch()
        time.sleep(600)
    while not (directory / "lost").exists():
        time.sleep(0.02)
    return payloads


def kill_worker(shared, payloads):
    os.kill(os.getpid(), signal.SIGKILL)


def count_threads(shared, payloads):
    import numba
    import scipy.linalg
    from threadpoolctl import threadpool_info

    scipy.linalg.eigh(np.eye(2))
    counts = {numba.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())}
    return [counts] * len(payloads)


def locate_packages(shared, payloads):
    return [__import__(name).__file__ for name in payloads]
