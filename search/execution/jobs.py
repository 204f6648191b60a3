"""Jobs, the executor protocol, and the messages between the caller and the Tune driver."""

import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

PAYLOADS_PER_CHUNK = 128

type JobKey = tuple[str, ...]
# Maps (the data that all jobs share, a trial's payloads) to one result per payload.
type ComputeFunction = Callable[[Any, Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True, slots=True)
class Job:
    """One unit of work. Its result does not depend on the trial that it is batched into."""

    key: JobKey  # the storage key of each element of its result
    estimated_seconds: float  # on one core; may be wrong by a factor of several
    group: str  # adjacent jobs of one group share computation, so they are batched together
    config: Mapping[str, Any]  # for the trial's config: split, family, neighbors, constraints
    payload: Any


class TrialMetric(NamedTuple):
    """The metric that each trial reports to Tune."""

    name: str  # such as "inner_auc"
    compute: Callable[[Sequence[Any]], float]  # from a trial's results


@dataclass(frozen=True)
class TrialResult:
    """The output of one trial."""

    results: Mapping[JobKey, Any]
    host: str
    seconds: float  # spent in the compute function
    config: Mapping[str, str] = field(default_factory=dict)  # split, family and hyperparameters
    metrics: Mapping[str, float] = field(default_factory=dict)  # as reported to Tune


class Executor(Protocol):
    """Computes rounds of jobs."""

    def run_jobs(
        self, compute: ComputeFunction, shared: Any, jobs: Sequence[Job], metric: TrialMetric | None
    ) -> Iterable[TrialResult]:
        """Return trials that together contain the result of each job exactly once."""

    def close(self) -> None:
        """Release the executor's processes and files. May be called repeatedly."""


class InProcessExecutor:
    """Computes each round as one trial in the calling process, on one thread."""

    def run_jobs(
        self, compute: ComputeFunction, shared: Any, jobs: Sequence[Job], metric: TrialMetric | None
    ) -> Iterable[TrialResult]:
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1):
            results, seconds, metrics = compute_trial(
                compute, shared, [job.payload for job in jobs], metric
            )
        results_by_key = {job.key: result for job, result in zip(jobs, results, strict=True)}
        return [TrialResult(results_by_key, socket.gethostname(), seconds, metrics=metrics)]

    def close(self) -> None:
        pass


def compute_trial(
    compute: ComputeFunction, shared: Any, payloads: Sequence[Any], metric: TrialMetric | None
) -> tuple[list[Any], float, dict[str, float]]:
    """Return one result per payload, the elapsed seconds, and the metric under its name."""
    start_time = time.perf_counter()
    results = list(compute(shared, payloads))
    seconds = time.perf_counter() - start_time
    if len(results) != len(payloads):
        raise ValueError(f"Expected {len(payloads)} results, one per job; got {len(results)}.")
    return results, seconds, {metric.name: float(metric.compute(results))} if metric else {}


# Messages contain payloads and results already pickled, so the driver imports no numerical code.


@dataclass(frozen=True)
class StartRequest:
    address: str | None
    workers: int | None
    preload_modules: Sequence[str]


@dataclass(frozen=True)
class RoundRequest:
    """The jobs of one `run_jobs` call, by index. It cancels any unfinished round."""

    round_id: int
    estimated_seconds: Sequence[float]
    group_ends: Sequence[int]
    family_ends: Sequence[int]
    configs: Sequence[Mapping[str, Any]]
    context: bytes  # (compute, metric, shared)
    payload_chunks: Sequence[bytes]  # lists of PAYLOADS_PER_CHUNK payloads


@dataclass(frozen=True)
class TrialSuccess:
    round_id: int
    job_indices: range
    results: bytes
    host: str
    seconds: float
    config: Mapping[str, str]
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class TrialFailure:
    round_id: int
    cause: str


@dataclass(frozen=True)
class ConnectionFailure:
    """The driver could not connect to the cluster."""

    cause: str
