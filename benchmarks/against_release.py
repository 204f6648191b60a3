"""Time the default study, as a whole command, in this checkout and in another one.

Usage: against_release.py CHECKOUT [N_SUBJECTS...]

The default is 150, 300 and 500 subjects with 162 synthetic features. Both checkouts run in this
environment, with their kernels already compiled.
"""

import sys
from pathlib import Path

import pandas as pd
from harness import (
    COMMAND,
    SYNTHETIC,
    create_temporary_directory,
    report_ratio,
    time_command,
    write_study,
)

from search.cohort.synthetic import synthetic_cohort

DEFAULT_SIZES = [150, 300, 500]
STUDY = {"data": SYNTHETIC, "tasks": [["sMCI", "cMCI"]]}
CHECK_IMPORT_PATH = """
import pathlib, sys, search.cli, search.report
assert pathlib.Path(search.__file__).parents[1].samefile(sys.argv[1]), search.__file__
"""


def time_in_checkout(checkout: Path, command: list[str], directory: Path) -> float:
    """Return the wall time of `command` when it imports neurofold from `checkout`."""
    return time_command(["env", f"PYTHONPATH={checkout}", *command], directory)[0]


def compare_checkouts(checkouts: dict[str, Path], n_subjects: int, directory: Path) -> None:
    sizes = {"sMCI": n_subjects // 2, "cMCI": n_subjects - n_subjects // 2}
    study_file = write_study(directory, STUDY, synthetic_cohort(seed=21, sizes=sizes))
    print(f"The default study on {n_subjects} × 162")
    seconds = {}
    for name, checkout in checkouts.items():
        command = [COMMAND, "run", study_file.name, "--out", name]
        seconds[name] = time_in_checkout(checkout, command, directory)
        results = pd.read_csv(directory / name / "results.csv").query("evaluation == 'nested'")
        aucs = results.set_index("method")["auc"][["ensemble", "search"]]
        print(f"  {name}: {seconds[name]:.1f} s, nested AUC {aucs.round(3).to_dict()}")
    report_ratio("against the release", seconds["release"] / seconds["current"], 3)


def main(release: str, *sizes: str) -> None:
    checkouts = {"current": Path(__file__).resolve().parents[1], "release": Path(release).resolve()}
    with create_temporary_directory() as directory:
        for checkout in checkouts.values():
            for arguments in (["-c", CHECK_IMPORT_PATH, str(checkout)], ["-m", "trials.warm_up"]):
                time_in_checkout(checkout, [sys.executable, *arguments], directory)
        for n_subjects in [int(size) for size in sizes] or DEFAULT_SIZES:
            compare_checkouts(checkouts, n_subjects, directory / str(n_subjects))


if __name__ == "__main__":
    if not sys.argv[1:]:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
