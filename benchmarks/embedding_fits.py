"""Time LLE and Isomap against scikit-learn, on synthetic tables and one core.

Each case first checks that the coordinates agree, then prints the speedup.
"""

import argparse
import sys
from functools import partial

import numpy as np
from harness import measure_min_cpu_time, report_ratio
from sklearn import datasets, manifold
from threadpoolctl import threadpool_limits

from embeddings import LLE, Isomap
from embeddings.arrays import FloatArray

TOLERANCE = 1e-6
N_NEW_ROWS = 2000
METHODS = {"LLE": (LLE, manifold.LocallyLinearEmbedding), "Isomap": (Isomap, manifold.Isomap)}


def make_factor_table(n_rows: int) -> FloatArray:
    """Return 162 noisy features of six latent factors, like a table of brain regions."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(n_rows, 6)) @ rng.normal(size=(6, 162))
    return 0.4 * factors + rng.normal(size=(n_rows, 162))


def make_swiss_roll(n_rows: int) -> FloatArray:
    """Return a 3-feature manifold, the best case for scikit-learn's trees and sparse solver."""
    return datasets.make_swiss_roll(n_rows, noise=0.1, random_state=0)[0]


TABLES = {"factor_table": make_factor_table, "swiss_roll": make_swiss_roll}
# The table, n_neighbors and n_components.
CASES = [("factor_table", 10, 10), ("factor_table", 30, 20), ("swiss_roll", 12, 2)]


def compute_max_error(actual: FloatArray, expected: FloatArray) -> float:
    """Return the maximum absolute difference, after aligning the sign of each column."""
    return float(np.abs(actual * np.sign((actual * expected).sum(axis=0)) - expected).max())


def time_method(method: str, table: FloatArray, n_neighbors: int, n_components: int) -> list[float]:
    """Return the CPU seconds of `fit`, then of `transform`, each for neurofold and the peer."""
    rows, new_rows = table[:-N_NEW_ROWS], table[-N_NEW_ROWS:]
    models = [
        estimator_type(n_neighbors=n_neighbors, n_components=n_components).fit(rows)
        for estimator_type in METHODS[method]
    ]
    error = compute_max_error(
        *(np.vstack([model.embedding_, model.transform(new_rows)]) for model in models)
    )
    if not error <= TOLERANCE:
        sys.exit(f"{method} differs from scikit-learn by {error:.1e} on {len(rows)} rows.")
    calls = [partial(model.fit, rows) for model in models]
    calls += [partial(model.transform, new_rows) for model in models]
    return [measure_min_cpu_time(call)[0] for call in calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 2000])
    print(f"{'':32}{'fit':>27}{f'{N_NEW_ROWS:,} new rows':>27}")
    print(f"{'method':7}{'table':13}{'rows':>6}{'K':>3}{'d':>3}", end="")
    print(f"{'ms':>9}{'peer ms':>11}{'ratio':>7}" * 2)
    ratios = []
    for n_rows in parser.parse_args().rows:
        for table_name, n_neighbors, n_components in CASES:
            table = TABLES[table_name](n_rows + N_NEW_ROWS)
            for method in METHODS:
                times = time_method(method, table, n_neighbors, n_components)
                line = f"{method:7}{table_name:13}{n_rows:6}{n_neighbors:3}{n_components:3}"
                for seconds, peer_seconds in (times[:2], times[2:]):
                    ratios.append(peer_seconds / seconds)
                    line += f"{1e3 * seconds:9.1f}{1e3 * peer_seconds:11.1f}{ratios[-1]:6.1f}×"
                print(line, flush=True)
    report_ratio("slowest case", min(ratios), 2)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
