"""Measure a study's overhead: start-up, statistics, the report, the final model and importance.

Usage: overheads.py [fixed] [shares]. `fixed` takes about a minute; `shares` runs a default study.
"""

import sys
import time
from pathlib import Path

import numpy as np
from harness import (
    COMMAND,
    CORES,
    SYNTHETIC,
    create_temporary_directory,
    report_ratio,
    select_cases,
    time_command,
    time_minimal_study,
    time_study,
    write_study,
)
from peer_runtime import load_run_results
from threadpoolctl import threadpool_limits

from search.analysis.inspection import list_inspection_jobs
from search.analysis.output import fit_final_model
from search.cohort.synthetic import synthetic_cohort
from trials.model_selection.inner_cv import evaluate_units
from trials.model_selection.refit import run_inspection_tasks
from trials.problem import WorkUnit

EMPTY_TUNE_SCRIPT = """
import os
import ray
from ray import tune
ray.init(address="local", include_dashboard=False, log_to_driver=False, logging_level="ERROR")
run = tune.RunConfig(storage_path=os.getcwd(), verbose=0)
tune.Tuner(lambda config: {"score": 0}, run_config=run).fit()
ray.shutdown()
"""


def benchmark_fixed_cost(directory: Path) -> None:
    times = [
        (
            time_command([sys.executable, "-c", EMPTY_TUNE_SCRIPT], directory)[0],
            time_minimal_study(),
            time_command([COMMAND, "--help"], directory)[0],
        )
        for _ in range(3)
    ]
    tune_seconds, study_seconds, help_seconds = np.median(times, axis=0)
    print(f"Fixed cost, as the whole command of a minimal study: {study_seconds:.1f} s")
    print(f"  start and stop of Ray and Tune alone: {tune_seconds:.1f} s")
    print(f"  --help: {help_seconds:.2f} s (all are medians of 3)")
    report_ratio("against Ray and Tune alone", study_seconds / tune_seconds, 2, at_most=True)


def benchmark_overhead_shares(directory: Path) -> None:
    study = {"data": SYNTHETIC, "tasks": [["sMCI", "cMCI"]]}
    study_file = write_study(directory, study, synthetic_cohort(seed=3))
    run = time_study(study_file)
    print(f"The default study on 190 × 162, {run.plan.searches[0].n_searched} candidates: {run}")
    run.report_estimate_error()
    # With every trial stored, a rerun computes only the statistics, the model and the report.
    rerun = [COMMAND, "run", study_file.name, "--out", "out", "--no-mlflow"]
    share = time_command(rerun, directory)[0] / run.seconds
    report_ratio("share of statistics and report", share, 0.2, at_most=True)

    results = load_run_results(run)
    problems = [results.problem]
    (final_split,) = results.search.get_split_indices("final")
    final_units = [WorkUnit(0, final_split, 0, tuple(range(len(results.problem.blocks))))]
    inspection_tasks = [job.payload for job in list_inspection_jobs(results)]
    with threadpool_limits(1):
        evaluate_units(problems, final_units)  # loads the compiled kernels
        fit_final_model(run.plan, results)
        start = time.perf_counter()
        evaluate_units(problems, final_units)
        run_inspection_tasks(problems, inspection_tasks)
        trials_end = time.perf_counter()
        fit_final_model(run.plan, results)
    added_seconds = (trials_end - start) / CORES + time.perf_counter() - trials_end
    increase = added_seconds / (run.seconds - added_seconds)
    report_ratio("final model and importance add", increase, 0.2, at_most=True)


if __name__ == "__main__":
    cases = {"fixed": benchmark_fixed_cost, "shares": benchmark_overhead_shares}
    for benchmark in select_cases(cases, sys.argv[1:]).values():
        with create_temporary_directory() as directory:
            benchmark(directory)
