"""Small synthetic studies, and a function that runs one without Ray."""

import numpy as np
import pandas as pd

from search.execution import InProcessExecutor
from search.planning.builder import build_plan
from search.runner import run_plan
from search.terminal import Terminal

IN_PROCESS_EXECUTOR = InProcessExecutor()
SMALL_SPACE = {
    "embeddings": {
        "none": {},
        "pca": {"dimensions": [2, 4]},
        "lle": {"neighbors": [6, 10], "dimensions": [2, 4]},
        "isomap": {"neighbors": [6], "dimensions": [2, 4]},
        "pgdm_isomap": {
            "constraints": [{"kind": "random", "pairs": 100}],
            "shrinkage": [0.5],
            "neighbors": [6],
            "dimensions": [3],
        },
    },
    "classifiers": {
        "lda": {"shrinkage": [0.5]},
        "elastic_net": {"C": [0.1, 1], "l1_ratio": [0.5]},
        "svm": {"C": [0.1]},
    },
}


def generate_table(sizes=(("CN", 20), ("AD", 16)), n_features=8, effect=1.0, visits=1, seed=0):
    """Return Gaussian noise, with class k shifted by k * `effect` in the first two features."""
    rng = np.random.default_rng(seed)
    class_indices = np.repeat(np.arange(len(sizes)), [size for _, size in sizes])
    subject_means = rng.normal(size=(len(class_indices), n_features))
    subject_means[:, :2] += effect * class_indices[:, None]
    values = subject_means.repeat(visits, axis=0)
    values += 0.3 * rng.normal(size=values.shape)
    table = pd.DataFrame(values, columns=[f"m{index}" for index in range(n_features)])
    table.insert(0, "dx", np.array([name for name, _ in sizes])[class_indices].repeat(visits))
    table.insert(
        0, "subject", np.repeat([f"P{index:03}" for index in range(len(class_indices))], visits)
    )
    table.insert(0, "id", [f"scan{index:04}" for index in range(len(table))])
    return table


def make_data_options(table, **options):
    return {"tables": [table], "label": "dx", "id": "id", "subject": "subject"} | options


def run_in_process(study, directory):
    """Return the results of `study`, computed without Ray, the report or MLflow."""
    return run_plan(build_plan(study), directory, IN_PROCESS_EXECUTOR, Terminal(quiet=True))
