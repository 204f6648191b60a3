"""Run every benchmark sequentially. Use an idle machine.

NEUROFOLD_COHORTS is the directory of the public cohorts, and NEUROFOLD_RELEASE a checkout of the
last release. If any target is missed, the script lists it and exits with status 1.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from harness import MISSED

SCRIPTS = [
    "equivalence", "end_to_end", "inner_loo", "embedding_fits", "shapes", "large_cohorts",
    "custom_estimators", "options", "table_loading", "scoring", "overheads", "scaling",
    "interval_coverage", "false_alarms",
]  # fmt: skip
# Scripts whose argument is a path, by the environment variable that holds it.
SCRIPTS_BY_VARIABLE = {
    "NEUROFOLD_RELEASE": ["against_release"],
    "NEUROFOLD_COHORTS": ["cohorts", "accuracy", "regression"],
}


def run_benchmark(name: str, *arguments: str) -> list[str]:
    """Run the script `name`, echo its output, and return its missed targets and failures."""
    print(f"\n== {name}", flush=True)
    command = [sys.executable, "-u", str(Path(__file__).with_name(f"{name}.py")), *arguments]
    start, failures = time.perf_counter(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if MISSED in line:
                failures.append(f"{name}: {line.strip()}")
    print(f"({time.perf_counter() - start:.0f} s)")
    return [*failures, f"{name} failed"] if process.returncode else failures


if __name__ == "__main__":
    runs = [[name] for name in SCRIPTS]
    for variable, names in SCRIPTS_BY_VARIABLE.items():
        if path := os.environ.get(variable):
            runs += [[name, path] for name in names]
        else:
            print(f"Skipping {', '.join(names)}: {variable} is not set.")
    raise SystemExit("\n".join(line for run in runs for line in run_benchmark(*run)) or 0)
