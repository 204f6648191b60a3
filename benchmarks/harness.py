"""Time studies in a subprocess, as users run them, and report ratios against targets."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from ruamel.yaml import YAML

from search.config.study import read_study
from search.planning.builder import build_plan
from search.planning.cost import estimate_runtime
from search.planning.machine import get_usable_cores
from search.planning.plan import StudyPlan
from trials.dataset import Dataset

CORES = get_usable_cores()
MISSED = "MISSED"  # run_all.py collects the output lines that contain this marker
COMMAND = str(Path(sys.executable).with_name("neurofold"))
# The `data` options for the tables of `generate_table` and of `synthetic_cohort`.
GENERATED = {"label": "dx", "id": "id", "subject": "subject"}
SYNTHETIC = {"label": "diagnosis", "id": "id", "subject": "subject"}
MINIMAL_STUDY = {
    "data": GENERATED,
    "space": {"embeddings": ["none", "lle"], "classifiers": ["lda"]},
}


@dataclass(frozen=True)
class TimedRun:
    """A finished study, with its wall time and peak memory."""

    plan: StudyPlan
    output_directory: Path
    seconds: float
    peak_bytes: int  # resident memory of the largest process

    def __str__(self) -> str:
        estimate = estimate_runtime(self.plan, CORES)
        return (
            f"{self.seconds:.1f} s (estimated {estimate:.0f} s), "
            f"largest process {self.peak_bytes / 2**20:.0f} MB"
        )

    def report_estimate_error(self) -> None:
        ratio = estimate_runtime(self.plan, CORES) / self.seconds
        report_ratio("error of the runtime estimate", max(ratio, 1 / ratio), 1.5, at_most=True)

    def report_speedup(self, peer: str, peer_seconds: float, target: float) -> None:
        """Print the speedup over `peer`. `target` is waived if the fixed cost alone exceeds it."""
        speedup = peer_seconds / self.seconds
        if speedup < target and peer_seconds / target < get_fixed_cost():
            reason = f"{target:g}× would be under the fixed cost of {get_fixed_cost():.1f} s"
            print(f"  against {peer}: {speedup:.3g}× (no target: {reason})")
        else:
            report_ratio(f"against {peer}", speedup, target)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def write_study(directory: Path, study: dict, table: pd.DataFrame | None = None) -> Path:
    """Write `study` and its optional `table` to `directory`, and return the study file's path."""
    directory.mkdir(parents=True, exist_ok=True)
    if table is not None:
        table.to_csv(directory / "cohort.csv", index=False)
        study = study | {"data": {"tables": ["cohort.csv"]} | study["data"]}
    YAML().dump(study, directory / "bench.yaml")
    return directory / "bench.yaml"


def time_study(study_file: Path, *options: str, use_python_api: bool = False) -> TimedRun:
    """Run a study in a new process. The time includes start-up, the report and MLflow."""
    directory = study_file.parent
    command = [COMMAND, "run", study_file.name, "--out", "out", *options]
    if use_python_api:
        command = [sys.executable, "-c", f"import search; search.run({study_file.name!r}, 'out')"]
    seconds, peak_bytes = time_command(command, directory)
    return TimedRun(build_plan(read_study(study_file)), directory / "out", seconds, peak_bytes)


def time_command(command: list[str], directory: Path) -> tuple[float, int]:
    """Return the wall time in seconds, and the peak resident bytes of the largest process."""
    start, peak_bytes = time.perf_counter(), 0
    environment = {key: value for key, value in os.environ.items() if key != "MLFLOW_TRACKING_URI"}
    process = subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            tree = [root, *root.children(recursive=True)]
            peak_bytes = max(peak_bytes, *(member.memory_info().rss for member in tree))
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
    if process.returncode:
        raise SystemExit(f"{command} failed with exit code {process.returncode}.")
    return time.perf_counter() - start, peak_bytes


def time_minimal_study() -> float:
    """Return the wall time of a trivial search: the fixed cost of Ray, the report and MLflow."""
    with create_temporary_directory() as directory:
        table = generate_table((15, 15), 10)
        return time_study(write_study(directory, MINIMAL_STUDY, table)).seconds


get_fixed_cost = cache(time_minimal_study)


def measure_cpu_time(function: Callable, *arguments: object) -> float:
    """Return the CPU seconds of one call of `function`."""
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def measure_min_cpu_time[T](function: Callable[[], T]) -> tuple[float, T]:
    """Call `function` for 0.5 CPU seconds, and return the minimum time and the last result."""
    times: list[float] = []
    while sum(times) < 0.5:
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return min(times), result


def select_cases[T](cases: dict[str, T], names: list[str]) -> dict[str, T]:
    """Return the cases in `names`, or all cases if `names` is empty."""
    if unknown := [name for name in names if name not in cases]:
        raise SystemExit(f"Unknown case {unknown[0]!r}; expected one of: {', '.join(cases)}.")
    return {name: cases[name] for name in names or cases}


def generate_table(sizes, n_features, *, visits=1, effect=0.5, seed=0) -> pd.DataFrame:
    """Return a table of five latent factors plus noise, with `sizes` subjects per class.

    Consecutive classes are 2 * `effect` standard deviations apart along the first factor.
    """
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    factors = rng.normal(size=(len(labels), 5))
    factors[:, 0] += 2 * effect * labels
    values = factors @ rng.normal(0, 0.4, (5, n_features))
    values = (values + rng.normal(size=values.shape)).repeat(visits, axis=0)
    values += rng.normal(0, 0.3, values.shape)
    metadata = {
        "id": [f"scan{index}x" for index in range(len(values))],
        "subject": np.repeat([f"P{index}" for index in range(len(labels))], visits),
        "dx": np.array(["CN", "AD", "MCI", "FTD"])[labels].repeat(visits),
    }
    features = pd.DataFrame(values.round(4)).add_prefix("m")
    return pd.concat([pd.DataFrame(metadata), features], axis=1)


def build_feature_frame(dataset: Dataset) -> pd.DataFrame:
    """Return the raw features of `dataset`, with the category dtype where they are categorical."""
    features = dataset.feature_data.features
    frame = pd.DataFrame(features.values).add_prefix("m")
    return frame.astype(dict.fromkeys(frame.columns[features.is_category], "category"))


def report_ratio(label: str, ratio: float, target: float, *, at_most: bool = False) -> None:
    """Print `ratio` and whether it meets `target`, a lower bound unless `at_most` is set."""
    is_met = ratio <= target if at_most else ratio >= target
    formatted = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"
    verdict = "met" if is_met else MISSED
    print(f"  {label}: {formatted}× (target {'≤' if at_most else '≥'} {target:g}: {verdict})")
