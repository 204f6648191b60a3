"""The Tune experiment: batch each round's jobs into trials, and schedule them on workers.

One experiment serves all rounds, so that later rounds reuse the running workers.
"""

import math
import re
import time
import traceback
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from search.execution.jobs import (
    PAYLOADS_PER_CHUNK,
    RoundRequest,
    StartRequest,
    TrialFailure,
    TrialSuccess,
)
from search.execution.worker import JobBatch, TrialBatch, describe_versions

DRIVER_SECONDS_PER_TRIAL = 0.02  # the driver serves all workers from one loop
MAX_TRIALS = 5000  # Tune keeps every trial in memory; a round's end may add a few per worker
_TYPICAL_TRIAL_SECONDS = 2.0  # short enough for a progress bar, and to lose little on interrupt
_MIN_TRIAL_SECONDS = 0.1
_MIN_GROUP_SPLIT_SECONDS = 0.5  # splitting a group repeats its shared computation
_MAX_UNSPLIT_GROUP_SECONDS = 120.0
_MAX_WORKER_LOSSES = 4  # per trial; after that, the trial is assumed to crash its workers
_REMAINING_SECONDS_PER_WORKER = 30  # the work that justifies requesting one more cluster worker
_MAX_PENDING_TRIALS = 256
_EMPTY_ROUND = RoundRequest(0, [], [], [], [], b"", [])


class BatchQueue:
    """The pending jobs of a round. A batch is a range of job indices within one family.

    Batches shrink with the remaining work, so that workers finish together even if the estimates
    are wrong. Measured durations recalibrate the estimates.
    """

    def __init__(
        self,
        estimated_seconds: Sequence[float],
        group_ends: Sequence[int],
        family_ends: Sequence[int],
    ) -> None:
        # The total estimate of the jobs before each index. Every job has a positive cost.
        self._cumulative = [0.0, *accumulate(max(1e-6, seconds) for seconds in estimated_seconds)]
        self._group_ends, self._family_ends = group_ends, family_ends
        self._next_index = 0
        self._requeued: deque[range] = deque()
        self._estimated_seconds = self._measured_seconds = 0.0  # of the finished batches

    def __bool__(self) -> bool:
        return bool(self._requeued) or self._next_index < len(self._cumulative) - 1

    @property
    def remaining_seconds(self) -> float:
        return self._time_scale * (self._cumulative[-1] - self._cumulative[self._next_index])

    def pop_batch(self, n_workers: int) -> range:
        """Remove and return the next batch, ending at a group boundary where possible."""
        if self._requeued:
            return self._requeued.popleft()
        total, remaining = self._time_scale * self._cumulative[-1], self.remaining_seconds
        # The driver's utilization is 10% with typical trials, and 50% with the shortest.
        overhead = DRIVER_SECONDS_PER_TRIAL * n_workers
        typical = max(_TYPICAL_TRIAL_SECONDS, 10 * overhead, total / MAX_TRIALS)
        shortest = min(max(_MIN_TRIAL_SECONDS, 2 * overhead), total / n_workers)
        duration = max(shortest, min(typical, remaining / (4 * n_workers)))

        start = self._next_index
        family_end = self._family_ends[bisect_right(self._family_ends, start)]
        stop = min(self._find_stop_index(duration), family_end)
        group_end = self._group_ends[bisect_left(self._group_ends, stop)]
        n_complete_groups = bisect_right(self._group_ends, stop)
        worker_share = min(remaining / n_workers, _MAX_UNSPLIT_GROUP_SECONDS)
        max_duration = max(duration, _MIN_GROUP_SPLIT_SECONDS, worker_share)
        if self._time_scale * self._sum_estimates(range(start, group_end)) <= max_duration:
            stop = group_end
        elif n_complete_groups and self._group_ends[n_complete_groups - 1] > start:
            stop = self._group_ends[n_complete_groups - 1]
        else:
            split_duration = max(duration, _MIN_GROUP_SPLIT_SECONDS, max_duration / 2)
            stop = min(group_end, self._find_stop_index(split_duration))
        self._next_index = stop
        return range(start, stop)

    def requeue_batch(self, batch: range) -> None:
        self._requeued.append(batch)

    def record_duration(self, batch: range, seconds: float) -> None:
        self._estimated_seconds += self._sum_estimates(batch)
        self._measured_seconds += seconds

    @property
    def _time_scale(self) -> float:
        """Measured seconds per estimated second."""
        return self._measured_seconds / self._estimated_seconds if self._measured_seconds else 1.0

    def _sum_estimates(self, batch: range) -> float:
        return self._cumulative[batch.stop] - self._cumulative[batch.start]

    def _find_stop_index(self, seconds: float) -> int:
        """Return the end of the shortest batch that takes `seconds`, or the end of the round."""
        total = self._cumulative[self._next_index] + seconds / self._time_scale
        return bisect_left(self._cumulative, total, self._next_index + 1, len(self._cumulative) - 1)


def summarize_configs(configs: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return the distinct values of each config entry as text, such as "outer 1 to 40"."""
    distinct_values: dict[str, dict[str, None]] = {}
    for config in configs:
        for name, value in config.items():
            distinct_values.setdefault(name, {})[str(value)] = None
    return {name: _format_ranges(list(values)) for name, values in distinct_values.items()}


def _format_ranges(values: list[str]) -> str:
    def get_range_key(index: int) -> object:
        match = re.fullmatch(r"(.* )?(\d+)", values[index])
        return (match[1], int(match[2]) - index) if match else index

    index_runs = groupby(range(len(values)), get_range_key)
    runs = ([values[index] for index in indices] for _, indices in index_runs)
    return ", ".join(
        f"{run[0]} to {run[-1].split()[-1]}" if len(run) > 2 else ", ".join(run) for run in runs
    )


class BatchSearcher(Searcher):
    """Suggests the round's next batch, and blocks for a new round once all have finished."""

    def __init__(
        self,
        start: StartRequest,
        requests: SimpleQueue[RoundRequest],
        replies: SimpleQueue[object],
        temp_directory: Path,
    ) -> None:
        super().__init__()  # no metric: the search is exhaustive, and each round names its own
        self.active_batches: dict[str, TrialBatch] = {}  # by trial id
        self._requests, self._replies = requests, replies
        self._preload_modules = start.preload_modules
        self._max_workers = start.workers or math.inf
        self._on_cluster = start.address is not None
        self._versions = describe_versions() if self._on_cluster else None
        self._temp_directory, self._round, self._n_idle = temp_directory, _EMPTY_ROUND, 0
        self._start_round(_EMPTY_ROUND)

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        while not self._requests.empty() or not (self._queue or self.active_batches):
            self._start_round(self._requests.get())
        has_idle_worker, self._n_idle = self._n_idle > 0, max(0, self._n_idle - 1)
        if not self._queue:
            # Tune would terminate an idle worker, and the next round would have to start one.
            keep_worker = has_idle_worker and not self._on_cluster
            return {"standby": str(self._round_marker)} if keep_worker else None
        n_workers = self._max_workers
        if self._on_cluster:  # more trials than cores make the autoscaler add nodes
            n_workers = min(n_workers, _count_cluster_cores(int(time.monotonic())))
            n_useful = self._queue.remaining_seconds / _REMAINING_SECONDS_PER_WORKER
            max_active = min(max(n_workers + 1, n_useful), n_workers + _MAX_PENDING_TRIALS)
            if len(self.active_batches) >= max_active:
                return None
        indices = self._queue.pop_batch(int(n_workers))
        first, last = indices[0] // PAYLOADS_PER_CHUNK, indices[-1] // PAYLOADS_PER_CHUNK
        batch = self.active_batches[trial_id] = TrialBatch(
            self._round.round_id,
            indices,
            self._round.payload_chunks[first : last + 1],
            self._context,
            self._preload_modules,
            self._versions,
        )
        return {**self._summarize_batch(indices), "batch": batch}

    def finish_trial(self, trial_id: str, outcome: TrialSuccess | TrialFailure) -> None:
        self._n_idle += 1
        if self.active_batches.pop(trial_id).round_id == self._round.round_id:
            if isinstance(outcome, TrialSuccess):
                self._queue.record_duration(outcome.job_indices, outcome.seconds)
            else:  # discards the later results of the round's other trials
                self._start_round(_EMPTY_ROUND)
            self._replies.put(outcome)

    def record_worker_loss(self, trial_id: str) -> int:
        """Return the number of workers that this trial's batch has lost, including this one."""
        batch = self.active_batches[trial_id]
        self._loss_counts[batch.round_id, batch.job_indices] += 1
        return self._loss_counts[batch.round_id, batch.job_indices]

    def handle_trial_error(self, trial_id: str, cause: str) -> None:
        """Requeue the batch or fail the round. Tune skips retries if an idle worker is lost."""
        batch = self.active_batches[trial_id]
        if self.record_worker_loss(trial_id) >= _MAX_WORKER_LOSSES:
            message = (
                f"A trial lost its worker {_MAX_WORKER_LOSSES} times. If memory ran out, use fewer "
                f"workers. Its config is {self._summarize_batch(batch.job_indices)}.\n{cause}"
            )
            self.finish_trial(trial_id, TrialFailure(batch.round_id, message))
        elif self.active_batches.pop(trial_id).round_id == self._round.round_id:
            self._queue.requeue_batch(batch.job_indices)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: `_OutcomeCallback` reports the outcome."""

    def save(self, checkpoint_path: str) -> None:
        """Do nothing: a rerun submits only the jobs that the study directory lacks."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    @property
    def _round_marker(self) -> Path:
        """A file that exists until the next round starts."""
        return self._temp_directory / f"round-{self._round.round_id}"

    def _start_round(self, request: RoundRequest) -> None:
        self._round_marker.unlink(missing_ok=True)
        self._round = request
        self._queue = BatchQueue(request.estimated_seconds, request.group_ends, request.family_ends)
        self._round_marker.touch()
        self._context = ray.put(np.frombuffer(request.context, np.uint8))  # zero-copy for workers
        self._loss_counts: Counter[tuple[int, range]] = Counter()

    def _summarize_batch(self, indices: range) -> dict[str, str]:
        return summarize_configs(self._round.configs[indices.start : indices.stop])


@lru_cache(maxsize=1)
def _count_cluster_cores(current_second: int) -> float:
    """Return the cluster's CPU count. The cache key limits queries to one per second."""
    return max(1, ray.cluster_resources().get("CPU", 0))


class _NewestFirstScheduler(FIFOScheduler):
    """Assigns an idle worker to the newest pending trial.

    An older trial's worker may be starting. Tune would cancel that start, repeatedly if trials
    are short, and one worker would compute every trial.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        trials = reversed(tune_controller.get_trials())
        return next((trial for trial in trials if trial.status == Trial.PENDING), None)


class _OutcomeCallback(tune.Callback):
    def __init__(self, searcher: BatchSearcher) -> None:
        self._searcher = searcher

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        del result["config"]  # Tune keeps everything that remains in `result` in memory
        if "batch" in trial.config:
            self._searcher.finish_trial(trial.trial_id, result.pop("outcome"))

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        if "batch" in trial.config:
            self._searcher.record_worker_loss(trial.trial_id)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        if "batch" in trial.config:
            self._searcher.handle_trial_error(trial.trial_id, Path(trial.error_file).read_text())


def run_experiment(searcher: BatchSearcher, workers: int | None, temp_directory: Path) -> None:
    """Run trials until this process is terminated."""
    while True:
        tuner = tune.Tuner(
            JobBatch,  # uses one core, by default
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=_NewestFirstScheduler(),
                num_samples=-1,
                max_concurrent_trials=workers,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="neurofold",
                storage_path=str(temp_directory / "tune"),
                stop={"training_iteration": 1},
                failure_config=tune.FailureConfig(max_failures=_MAX_WORKER_LOSSES - 1),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                callbacks=[_OutcomeCallback(searcher)],
                verbose=0,
            ),
        )
        try:
            tuner.fit()
            return
        except Exception:
            # Tune aborts the experiment if Ray kills a worker for memory, or loses a result.
            if not searcher.active_batches:
                raise
            for trial_id in list(searcher.active_batches):
                searcher.handle_trial_error(trial_id, traceback.format_exc())
