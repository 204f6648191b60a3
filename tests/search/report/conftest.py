import numpy as np
import pandas as pd
import pytest

from search import Study
from search.cohort.synthetic import synthetic_cohort
from tests.search.report.pages import MINIMAL_SPACE, UNSAFE_CLASSES, UNSAFE_FEATURE, run_and_report
from tests.studies import generate_table, make_data_options


@pytest.fixture(scope="session")
def full_study(tmp_path_factory):
    """Return results with synthetic regions, two tasks, a named baseline, and most options."""
    table = synthetic_cohort(sizes={"CN": 24, "cMCI": 20, "AD": 20})
    features = {
        "main": ["*Hippocampus", "*Amygdala", "*temporal_thickness", "*entorhinal_thickness"],
        "caudate": {"columns": ["*Caudate"], "space": MINIMAL_SPACE},
    }
    metric = {"constraints": {"kind": "random", "pairs": 100}, "shrinkage": 0.5, "neighbors": 8}
    study = Study(
        data=make_data_options(table, label="diagnosis", features=features, confounds=["age"]),
        tasks=[["CN", "AD"], ["CN", "cMCI", "AD"]],
        space={
            "embeddings": {
                "pca": {"dimensions": [1, 2, 3]},
                "pgdm_isomap": metric | {"dimensions": [2, 3]},
            },
            "classifiers": {"lda": {"shrinkage": 0.5}},
        },
        evaluation={
            "outer": 3,
            "inner": 3,
            "repeats": 3,
            "reference": {"method": "pca"},
            "learning_curve": {"shares": [0.7], "tasks": [["CN", "AD"]], "features": ["main"]},
            "paper": {"scores": "repeats", "features": ["main"]},
        },
    )
    return run_and_report(study, tmp_path_factory.mktemp("full_study"))


@pytest.fixture(scope="session")
def unsafe_study(tmp_path_factory):
    """Return results whose names need escaping, with four classes and no ids or repeats."""
    table = generate_table([(name, 9) for name in UNSAFE_CLASSES], n_features=4)
    table = table.drop(columns=["id", "subject"]).rename(columns={"m0": UNSAFE_FEATURE})
    study = Study(
        name="</title><b>",
        data={"tables": [table], "label": "dx", "features": {"../<i>": ["all"]}},
        space=MINIMAL_SPACE | {"embeddings": {"pca": {"dimensions": 2}}},
        evaluation={"outer": 3, "inner": 3, "repeats": 0, "permutations": 19},
    )
    return run_and_report(study, tmp_path_factory.mktemp("unsafe_study"))


@pytest.fixture(scope="session")
def site_study(tmp_path_factory):
    """Return results with held-out sites and one class between two clusters of the other."""
    rng = np.random.default_rng(0)
    latent = np.repeat([-3.0, 3.0, 0.0], [24, 36, 60]) + 0.5 * rng.normal(size=120)
    values = np.outer(latent, rng.normal(size=10)) + 0.5 * rng.normal(size=(120, 10))
    table = pd.DataFrame(values).add_prefix("m")
    table["id"] = [f"P{index}" for index in range(120)]
    table["dx"], table["site"] = np.repeat([1, 2], 60), ["a", "b", "c", "d"] * 30
    study = Study(
        data={"tables": [table], "label": "dx", "id": "id", "site": "site", "features": ["m*"]},
        positive=2,
        space=MINIMAL_SPACE
        | {"embeddings": {"none": {}, "lle": {"neighbors": 10, "dimensions": [3, 5]}}},
        evaluation={"outer": "site", "inner": 3, "repeats": 0, "permutations": 19},
        report={"class_names": {1: "control", 2: "patient"}, "prevalence": 0.1},
    )
    return run_and_report(study, tmp_path_factory.mktemp("site_study"))
