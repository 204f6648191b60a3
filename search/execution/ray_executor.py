"""The caller's side of Ray: start the Tune driver, send it jobs, and yield their results."""

import math
import os
import pickle
import re
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import accumulate, batched, groupby
from pathlib import Path
from typing import Any, Self

import cloudpickle

from search.config.messages import StudyError
from search.execution.jobs import (
    PAYLOADS_PER_CHUNK,
    ComputeFunction,
    ConnectionFailure,
    Job,
    JobKey,
    RoundRequest,
    StartRequest,
    TrialFailure,
    TrialMetric,
    TrialResult,
)
from search.planning.machine import get_usable_cores
from search.processes import ChildProcess, build_child_environment

# A socket path is limited to 103 bytes: Ray uses up to 68, and the supervisor's directory 19.
_MAX_TEMP_PATH_BYTES = 16

_COMMON_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise Ray builds a new environment under `uv run`
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # the study directory replaces Tune's checkpoints
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # the searcher limits the pending trials
}
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds loopback, on Linux too
    "RAY_AUTH_MODE": "token",  # other users of the machine can connect to loopback
    "RAY_enable_worker_prestart": "0",  # Tune ignores prestarted workers
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # Otherwise glibc unmaps each freed matrix, and the next allocation causes page faults.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


class TrialError(RuntimeError):
    """A trial failed. The message contains the worker's traceback, or Ray's error."""


class RayExecutor:
    """Runs rounds of jobs as Tune trials, from a driver in a child process.

    The driver starts importing its libraries at once. Ray starts at `start` or the first round.

    Parameters
    ----------
    address
        "auto" or "host:port" connects to that cluster. None starts a private local Ray.
    workers
        Maximum number of concurrent trials. Defaults to the usable cores, or the whole cluster.
        The attribute may be changed until Ray starts.
    preload_modules
        Modules that a new worker imports before its first trial, such as that of `compute`.
    """

    def __init__(
        self,
        address: str | None = None,
        workers: int | None = None,
        preload_modules: Sequence[str] = (),
    ) -> None:
        if workers is not None and workers < 1:
            raise StudyError(f"`workers` must be at least 1, got {workers}.")
        self.address = None if address is None else _resolve_address(address)
        self.workers, self._preload_modules = workers, preload_modules
        self._round_id, self._is_started = 0, False
        temp_path_fits = address or len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
        self._driver = ChildProcess(
            "search.execution.driver",
            environment=build_cluster_environment() if address else build_local_environment(),
            temp_root=None if temp_path_fits else "/tmp",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def start(self) -> None:
        """Start Ray or connect to the cluster, without blocking."""
        if not self._is_started:
            workers = self.workers or (None if self.address else get_usable_cores())
            self._driver.send(StartRequest(self.address, workers, self._preload_modules))
            self._is_started = True

    def close(self) -> None:
        """Stop all trials. On return, no process or file of a local Ray remains."""
        self._driver.close()

    def run_jobs(
        self,
        compute: ComputeFunction,
        shared: Any,
        jobs: Sequence[Job],
        metric: TrialMetric | None = None,
    ) -> Iterator[TrialResult]:
        """Submit the jobs immediately, and yield each trial's results as it finishes.

        A trial contains jobs of one family. `compute` and `metric.compute` must be importable on
        every node. A new round cancels an unfinished one.
        """
        if not jobs:
            return iter(())
        self.start()
        groups = _order_job_groups(jobs)
        families = groupby(groups, key=lambda group: group[0].config.get("family"))
        family_sizes = [sum(map(len, family)) for _, family in families]
        jobs = [job for group in groups for job in group]
        chunks = batched((job.payload for job in jobs), PAYLOADS_PER_CHUNK, strict=False)
        self._round_id += 1
        self._driver.send(
            RoundRequest(
                round_id=self._round_id,
                estimated_seconds=[job.estimated_seconds for job in jobs],
                group_ends=list(accumulate(map(len, groups))),
                family_ends=list(accumulate(family_sizes)),
                configs=[job.config for job in jobs],
                context=cloudpickle.dumps((compute, metric, shared)),
                payload_chunks=[cloudpickle.dumps(chunk) for chunk in chunks],
            )
        )
        return self._receive_trials(self._round_id, [job.key for job in jobs])

    def _receive_trials(self, round_id: int, keys: Sequence[JobKey]) -> Iterator[TrialResult]:
        n_pending = len(keys)
        while n_pending:
            if round_id != self._round_id:
                raise TrialError(f"Round {round_id} was cancelled by round {self._round_id}.")
            try:
                message = self._driver.connection.recv()
            except EOFError, OSError:
                raise TrialError(f"Ray has stopped. {self._driver.read_log_tail(30)}") from None
            if isinstance(message, ConnectionFailure):
                raise StudyError(
                    f"Could not join the Ray cluster at '{self.address}': {message.cause}\n"
                    "Run this on a node of a running cluster, with its token, as `ray submit` and "
                    "`ray job submit` do, or omit the address to use only this machine."
                )
            if message.round_id != round_id:
                continue
            if isinstance(message, TrialFailure):
                raise TrialError(message.cause)
            n_pending -= len(message.job_indices)
            trial_keys = [keys[index] for index in message.job_indices]
            results = dict(zip(trial_keys, pickle.loads(message.results), strict=True))
            yield TrialResult(
                results, message.host, message.seconds, message.config, message.metrics
            )


def build_local_environment() -> dict[str, str]:
    """Return the environment of a private Ray, which the caller's Ray settings cannot affect."""
    return {
        **_inherit_environment(excluded_prefixes=("AWS_", "RAY_", "TUNE_")),
        **_COMMON_ENVIRONMENT,
        **_LOCAL_ENVIRONMENT,
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # The driver gets a private HOME. User packages and numba's cache stay in the real one.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
    }


def build_cluster_environment() -> dict[str, str]:
    """Return the environment for joining a cluster, with the caller's token and job settings."""
    return {
        # Where `ray start` recorded its address; the driver's own TMPDIR is different.
        "RAY_TMPDIR": (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp",
        **_inherit_environment(excluded_prefixes=("AWS_",)),  # Tune would send these to all nodes
        **_COMMON_ENVIRONMENT,
    }


def _inherit_environment(excluded_prefixes: tuple[str, ...]) -> dict[str, str]:
    variables = build_child_environment().items()
    return {name: value for name, value in variables if not name.startswith(excluded_prefixes)}


def _resolve_address(address: str) -> str:
    """Return the cluster's address. Reject "local", "" and others that would start a local Ray."""
    source = "The address"
    if address == "auto" and os.environ.get("RAY_ADDRESS"):
        source, address = "RAY_ADDRESS", os.environ["RAY_ADDRESS"]
    match = re.fullmatch(r"[^/\s]+:(\d+)", address)
    if address != "auto" and not (match and int(match[1]) < 2**16):
        raise StudyError(
            f"{source} '{address}' does not name a Ray cluster. Expected 'auto', or the head "
            "node's host and port, such as 10.0.0.5:6379."
        )
    return address


def _order_job_groups(jobs: Sequence[Job]) -> list[list[Job]]:
    """Return the groups by family, with long jobs first so that they do not become stragglers."""
    families: dict[object, dict[str, list[Job]]] = {}
    for job in jobs:
        families.setdefault(job.config.get("family"), {}).setdefault(job.group, []).append(job)
    return sorted(
        (group for family in families.values() for group in family.values()),
        key=lambda group: -int(math.log(max(1, *(job.estimated_seconds for job in group)), 4)),
    )
