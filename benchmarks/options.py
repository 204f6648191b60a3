"""Time each study option through the command line and the Python API, against scikit-learn.

Usage: options.py [OPTION...]

The peer is the search alone on the same splits. It is not charged for corrections, Otsu's threshold
or the paper's protocol.
"""

import sys

from harness import SYNTHETIC, create_temporary_directory, select_cases, time_study, write_study
from peer_runtime import estimate_peer_runtime

from search.cohort.synthetic import synthetic_cohort

SPACE = {
    "embeddings": {"lle": {"neighbors": [12, 24], "dimensions": [5, 15]}},
    "classifiers": {"lda": {"shrinkage": [0.5]}, "elastic_net": {"C": [0.1], "l1_ratio": [0.5]}},
}
# The `data` and `evaluation` options of each case.
OPTIONS: dict[str, tuple[dict, dict]] = {
    "none": ({}, {}),
    "permutations": ({}, {"permutations": 19}),
    "curve": ({}, {"learning_curve": {"shares": [0.8]}}),
    "paper": ({}, {"paper": {"threshold": "otsu"}, "threshold": "otsu"}),
    "corrections": (
        {"site": "site", "harmonize": True, "confounds": ["age", "sex"], "head_size": True},
        {},
    ),
    "sites": ({"site": "site"}, {"outer": "site"}),
}


def benchmark_option(name: str, data: dict, evaluation: dict) -> None:
    table = synthetic_cohort(seed=11, sizes={"CN": 60, "AD": 50})
    study = {"data": SYNTHETIC | data, "space": SPACE, "evaluation": evaluation}
    with create_temporary_directory() as directory:
        runs = {
            interface: time_study(
                write_study(directory / interface, study, table),
                use_python_api=interface == "Python",
            )
            for interface in ("command", "Python")
        }
        peer = estimate_peer_runtime(runs["command"], n_samples=4)
    print(f"{name}: {data | evaluation}\n  scikit-learn: {peer}")
    for interface, run in runs.items():
        print(f"  {interface}: {run}: {peer.seconds / run.seconds:.3g}×")
    runs["command"].report_estimate_error()


if __name__ == "__main__":
    for name, options in select_cases(OPTIONS, sys.argv[1:]).items():
        benchmark_option(name, *options)
