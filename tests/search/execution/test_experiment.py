import heapq
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from search.execution.experiment import (
    DRIVER_SECONDS_PER_TRIAL,
    MAX_TRIALS,
    BatchQueue,
    summarize_configs,
)


def simulate_round(estimates, group_ends, durations, n_workers, family_ends=None):
    """Assign each batch to the next idle worker. Return the batches and the finish time."""
    queue = BatchQueue(estimates, group_ends, family_ends or [len(estimates)])
    batches, running, now = [], [], 0.0
    while queue or running:
        while queue and len(running) < n_workers:
            batch = queue.pop_batch(n_workers)
            batches.append(batch)
            seconds = float(np.sum(durations[batch.start : batch.stop]))
            heapq.heappush(running, (now + seconds, len(batches), batch, seconds))
        now, _, batch, seconds = heapq.heappop(running)
        queue.record_duration(batch, seconds)
    return batches, now


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    groups=st.lists(st.lists(st.floats(0, 500), min_size=1, max_size=8), min_size=1, max_size=20),
    n_workers=st.integers(1, 64),
    time_scale=st.sampled_from([0, 1e-3, 1, 50]),
    groups_per_family=st.integers(1, 20),
)
def test_every_job_is_in_one_batch_of_one_family(groups, n_workers, time_scale, groups_per_family):
    seconds = [estimate for group in groups for estimate in group]
    ends = list(accumulate(map(len, groups)))
    family_ends = sorted(ends[::-groups_per_family])
    batches, _ = simulate_round(
        seconds, ends, time_scale * np.array(seconds), n_workers, family_ends
    )
    assert set(family_ends) <= {batch.stop for batch in batches}
    assert all(batches)
    assert [index for batch in batches for index in batch] == list(range(len(seconds)))


@pytest.mark.parametrize("n_workers", [2, 16, 100])
@pytest.mark.parametrize("time_scale", [0.2, 1, 5])
def test_workers_finish_together_despite_wrong_estimates(n_workers, time_scale):
    n_jobs = 2000 * n_workers
    durations = 0.05 * time_scale * np.random.default_rng(0).lognormal(0, 0.7, n_jobs)
    batches, finish_time = simulate_round(
        [0.05] * n_jobs, range(5, n_jobs + 1, 5), durations, n_workers
    )
    assert (
        finish_time < durations.sum() / n_workers * 1.02 + 3 * DRIVER_SECONDS_PER_TRIAL * n_workers
    )
    assert (
        len(batches) * DRIVER_SECONDS_PER_TRIAL < 0.6 * finish_time
    )  # the driver is not the bottleneck


def test_groups_are_not_split_until_the_end_of_the_round():
    batches, _ = simulate_round([0.3] * 1200, range(12, 1201, 12), np.full(1200, 0.3), 4)
    assert all(batch.stop % 12 == 0 for batch in batches if batch.stop < 1200 - 4 * 12)


def test_large_group_is_split_across_all_workers():
    batches, finish_time = simulate_round([1.0] * 80, [80], np.ones(80), 8)
    assert finish_time <= 11
    assert len(batches) < 50


def test_trial_count_is_bounded_for_a_million_jobs():
    n_jobs = 1_000_000
    batches, _ = simulate_round([1.0] * n_jobs, range(1, n_jobs + 1), np.full(n_jobs, 3.0), 8)
    assert len(batches) < 1.05 * MAX_TRIALS
    assert all(first.stop == second.start for first, second in pairwise(batches))


def test_requeued_batch_is_returned_unchanged():
    queue = BatchQueue([5.0, 5.0], [1, 2], [2])
    first, _ = queue.pop_batch(2), queue.pop_batch(2)
    assert not queue
    queue.requeue_batch(first)
    assert queue.pop_batch(2) == first
    assert not queue


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([f"outer {n}" for n in range(1, 41)] + ["final 41"], "outer 1 to 40, final 41"),
        ([8, 9, 8, 9, 12, 13, 14, 20], "8, 9, 12 to 14, 20"),
        ([0.1, 0.2, 0.3, None, "lle"], "0.1, 0.2, 0.3, None, lle"),
    ],
)
def test_config_summary_lists_every_value(values, expected):
    assert summarize_configs([{}, *({"setting": value} for value in values)]) == {
        "setting": expected
    }
