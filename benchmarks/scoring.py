"""Time the scoring of new subjects, against the same pipeline in scikit-learn.

Usage: scoring.py [FAMILY...]
"""

import sys
import timeit
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import (
    COMMAND,
    GENERATED,
    create_temporary_directory,
    generate_table,
    report_ratio,
    select_cases,
    time_command,
    time_study,
    write_study,
)
from peer_estimators import build_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from search import load_model

N_TRAIN = 190
GRIDS: dict[str, dict] = {
    "none": {},
    "lle": {"neighbors": [16], "dimensions": [10]},
    "isomap": {"neighbors": [16], "dimensions": [10]},
}


def benchmark_family(directory: Path, family: str, table: pd.DataFrame) -> None:
    """Train on `N_TRAIN` rows of `table`, check the scores against the peer, and time both."""
    train, features = table.iloc[:: len(table) // N_TRAIN][:N_TRAIN], table.filter(regex="^m")
    space = {"embeddings": {family: GRIDS[family]}, "classifiers": {"lda": {"shrinkage": [0.5]}}}
    study = {"data": GENERATED, "space": space, "evaluation": {"outer": 5, "repeats": 0}}
    run = time_study(write_study(directory, study, train))
    candidate = run.plan.searches[0].problem.candidates[-1]
    steps = [SimpleImputer(strategy="median"), StandardScaler()]
    if family != "none":
        steps += [build_transformer(candidate.embedding, len(train)), StandardScaler()]
    steps.append(LinearDiscriminantAnalysis("lsqr", shrinkage=0.5, priors=[0.5, 0.5]))
    peer = make_pipeline(*steps).fit(train[features.columns], train["dx"])
    model = load_model(run.output_directory)
    expected = peer.decision_function(features[:1000])
    actual = model.decision_function(features[:1000])
    scale = actual.std() / expected.std()  # a study rescales its scores
    np.testing.assert_allclose(actual, expected * scale, atol=1e-5)

    print(f"{family}, trained on {N_TRAIN} × {features.shape[1]}")
    for n_rows in (1, 100, len(features)):
        peer_seconds, seconds = (
            min(timeit.repeat(partial(predict, features[:n_rows]), number=1, repeat=5))
            for predict in (peer.predict_proba, model.predict_proba)
        )
        report_ratio(f"{n_rows:,} rows in {seconds * 1000:.1f} ms", peer_seconds / seconds, 2)
    tracemalloc.start()
    model.predict_proba(features)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"  peak memory for {len(features):,} rows: {peak_bytes / 2**20:.0f} MB")
    table.drop(columns="dx").to_csv(directory / "new.csv", index=False)
    command = [COMMAND, "predict", "out", "new.csv", "--out", "scored.csv"]
    seconds, _ = time_command(command, directory)
    print(f"  `neurofold predict` on {len(features):,} rows, file to file: {seconds:.1f} s")


if __name__ == "__main__":
    table = generate_table((10_000, 10_000), 162)
    for family in select_cases(GRIDS, sys.argv[1:]):
        with create_temporary_directory() as directory, threadpool_limits(1):
            benchmark_family(directory, family, table)
