"""Measure the default search space on generated tables: time, memory, growth and estimate error.

Usage: shapes.py [SHAPE...]
"""

import sys

from harness import (
    GENERATED,
    create_temporary_directory,
    generate_table,
    report_ratio,
    select_cases,
    time_study,
    write_study,
)
from peer_runtime import estimate_peer_runtime

MAX_PEER_FEATURES = 500  # above this, one fit of scikit-learn's LDA takes too long
# The arguments of `generate_table`, and the study's `evaluation` options.
SHAPES: dict[str, tuple[dict, dict]] = {
    "small": ({"sizes": (30, 30), "n_features": 10}, {}),
    "wide": ({"sizes": (50, 50), "n_features": 500}, {"outer": 10, "importance": False}),
    "wider": ({"sizes": (50, 50), "n_features": 5000}, {"outer": 10}),
    "widest": ({"sizes": (50, 50), "n_features": 50_000}, {"outer": 10}),
    "classes": ({"sizes": (30, 30, 30, 30), "n_features": 40}, {"outer": 20}),
    "unequal": ({"sizes": (270, 30), "n_features": 80}, {"outer": 10}),
    "visits": ({"sizes": (40, 40), "n_features": 60, "visits": 4}, {"outer": 10}),
    "separable": (
        {"sizes": (75, 75), "n_features": 100, "effect": 2.2},
        {"outer": 20},
    ),
    "long": ({"sizes": (2000, 2000), "n_features": 100}, {"outer": 3, "repeats": 0}),
}


def benchmark_shape(name: str, shape: dict, evaluation: dict) -> float:
    """Print the measurements of one shape, and return the study's wall time in seconds."""
    with create_temporary_directory() as directory:
        study = {"data": GENERATED, "evaluation": evaluation}
        run = time_study(write_study(directory, study, generate_table(**shape)))
        print(f"{name}: {shape | evaluation}\n  command: {run}")
        run.report_estimate_error()
        if shape["n_features"] <= MAX_PEER_FEATURES:
            peer = estimate_peer_runtime(run, n_samples=2)
            print(f"  scikit-learn: {peer}: {peer.seconds / run.seconds:.3g}×")
    return run.seconds


if __name__ == "__main__":
    cases = select_cases(SHAPES, sys.argv[1:])
    seconds = {name: benchmark_shape(name, *case) for name, case in cases.items()}
    for smaller, larger in (("wide", "wider"), ("wider", "widest")):
        if smaller in seconds and larger in seconds:
            growth = seconds[larger] / seconds[smaller]
            report_ratio(f"{larger} against {smaller}", growth, 10, at_most=True)
