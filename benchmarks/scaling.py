"""Measure how a study scales with workers and work units, and the driver's cost per trial.

Usage: scaling.py [long] [short] [engine]. `engine` takes about a minute, the others several.
"""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from harness import (
    SYNTHETIC,
    create_temporary_directory,
    report_ratio,
    select_cases,
    time_study,
    write_study,
)

from search.cohort.synthetic import synthetic_cohort
from search.execution import Job, RayExecutor
from search.execution.experiment import DRIVER_SECONDS_PER_TRIAL


def build_study(n_embeddings: int, n_penalties: int) -> dict[str, Any]:
    """Return a study with `n_embeddings` LLE units per split, each with `n_penalties` penalties."""
    penalties = np.geomspace(0.003, 1, n_penalties).round(6).tolist()
    lle_grid = {"neighbors": list(range(8, 8 + n_embeddings)), "dimensions": [5, 15, 30]}
    return {
        "data": SYNTHETIC,
        "tasks": [["CN", "AD"]],
        "space": {
            "embeddings": {"lle": lle_grid},
            "classifiers": {"elastic_net": {"C": penalties, "l1_ratio": [0.5]}},
        },
    }


def benchmark_executor(jobs_per_family: int = 500) -> None:
    """Time jobs that only sleep, in five families whose runtime estimates are wrong by up to 3×."""
    from benchmarks.sleep_job import sleep_for_payloads  # the module path that workers can import

    durations = 0.02 * np.repeat([1, 3, 1 / 3, 1, 2], jobs_per_family)
    jobs = [
        Job((str(index),), 0.02, str(index // 4), {"family": index // jobs_per_family}, duration)
        for index, duration in enumerate(durations.tolist())
    ]
    with RayExecutor(workers=2) as executor:
        list(executor.run_jobs(sleep_for_payloads, None, jobs[:1]))
        (supervisor,) = psutil.Process().children()
        (driver,) = (child for child in supervisor.children() if "-m" in child.cmdline())
        start, cpu_start = time.perf_counter(), sum(driver.cpu_times()[:2])
        n_trials = len(list(executor.run_jobs(sleep_for_payloads, None, jobs)))
        elapsed, cpu_seconds = time.perf_counter() - start, sum(driver.cpu_times()[:2]) - cpu_start
    print(f"{durations.sum():.0f} s of sleep take two workers {elapsed:.1f} s, after start-up.")
    report_ratio("two workers against a serial loop", durations.sum() / elapsed, 1.8)
    print(
        f"Each of {n_trials} trials costs the driver {cpu_seconds / n_trials * 1e3:.0f} ms, "
        f"including polling; batching assumes {DRIVER_SECONDS_PER_TRIAL * 1e3:g} ms."
    )


def benchmark_workers(title: str, study: dict[str, Any]) -> None:
    seconds = {}
    for n_workers in (1, 2):
        with create_temporary_directory() as directory:
            study_file = write_study(directory, study, synthetic_cohort())
            run = time_study(study_file, "--workers", str(n_workers))
            seconds[n_workers] = run.seconds
            trials = pd.read_csv(run.output_directory / "trials.csv")
    print(f"{title}: {trials['units'].sum():,} units, {seconds[1]:.0f} s and {seconds[2]:.0f} s")
    report_ratio("two workers against one", seconds[1] / seconds[2], 1.8)
    idle_fraction = 1 - trials["seconds"].sum() / (2 * seconds[2])
    report_ratio("idle fraction of two workers", idle_fraction, 0.1, at_most=True)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    cases = {
        "long": partial(benchmark_workers, "Long units", build_study(3, 80)),
        "short": partial(benchmark_workers, "Ten times as many short units", build_study(30, 8)),
        "engine": benchmark_executor,
    }
    for benchmark in select_cases(cases, sys.argv[1:]).values():
        benchmark()
