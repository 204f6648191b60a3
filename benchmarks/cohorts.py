"""Time the default search space on public cohorts, against scikit-learn.

Usage: cohorts.py DATA_DIRECTORY [COHORT...]. docs/benchmarks.md lists the sources of the tables.
"""

import sys
from pathlib import Path

from harness import create_temporary_directory, select_cases, time_study, write_study
from peer_runtime import estimate_peer_runtime

COHORTS: dict[str, dict] = {
    "csf-ad": {"data": {"tables": ["ad_data.csv"], "label": "Class"}},
    "darwin": {"data": {"tables": ["darwin.csv"], "label": "class"}, "positive": "P"},
    "parkinsons-voice": {
        "data": {
            "tables": ["parkinsons.data"],
            "label": "status",
            "subject": {"column": "name", "pattern": "(.*)_[0-9]+"},
        }
    },
    "abide1": {
        "data": {
            "tables": ["aseg_table.tsv", "?h.aparc_table_thickness.tsv", "Phenotypic_*.csv"],
            "id": "FILE_ID",
            "label": "DX_GROUP",
        },
        "positive": "1",
    },
    "aomic": {"data": {"tables": ["*.tsv"], "label": "sex"}, "positive": "M"},
    "enigma": {"data": {"tables": ["*.csv"], "label": "Dx"}},
}


def build_cohort_study(data_directory: Path, name: str) -> dict:
    """Return the study options of the cohort `name`, with absolute table paths."""
    study = COHORTS[name]
    tables = [str(data_directory.resolve() / name / table) for table in study["data"]["tables"]]
    return study | {"data": study["data"] | {"tables": tables}}


def benchmark_cohort(name: str, study: dict) -> None:
    with create_temporary_directory() as directory:
        run = time_study(write_study(directory, study))
        search = run.plan.searches[0]
        shape = f"{len(search.rows)} × {len(search.layout.features)}"
        print(f"{name}: {shape}, {search.n_searched} candidates\n  command: {run}")
        peer = estimate_peer_runtime(run, n_samples=4)
    print(f"  scikit-learn: {peer}")
    run.report_estimate_error()
    run.report_speedup("scikit-learn", peer.seconds, 100)


if __name__ == "__main__":
    if not sys.argv[1:]:
        raise SystemExit(__doc__)
    for name in select_cases(COHORTS, sys.argv[2:]):
        benchmark_cohort(name, build_cohort_study(Path(sys.argv[1]), name))
