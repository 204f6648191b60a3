"""Validation, fingerprints and pickling of custom estimators."""

import os
import pickle
import subprocess
import sys

import cloudpickle
import psutil
import pytest
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC

from search import Study, StudyError
from search.analysis.output import write_plan
from search.planning.builder import build_plan
from search.planning.cost import estimate_cpu_seconds
from search.planning.digests import compute_fingerprint
from search.storage.directory import Manifest
from tests.studies import generate_table, make_data_options

NOTEBOOK = """
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

POWER = 2

def apply_power(rows):
    return np.abs(rows) ** POWER

class Base(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.kinds_ = "a" in {"a", "b", "c"}
        return self

class PowerTransform(Base):
    def __init__(self, shift=0):
        super().__init__()
        self.shift = shift

    def transform(self, X):
        return np.array([apply_power(row) + self.shift for row in X])
"""


def make_plan(embeddings="none", classifiers="lda", **evaluation):
    space = {"embeddings": embeddings, "classifiers": classifiers}
    evaluation = {"outer": 2, "repeats": 0} | evaluation
    return build_plan(
        Study(data=make_data_options(generate_table()), space=space, evaluation=evaluation)
    )


def define_notebook_class(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["PowerTransform"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"estimator": "collections.Counter"}, "not an installed package that depends on"),
        ({"estimator": "pandas.DataFrame"}, "pandas"),
        ({"estimator": "sklearn.base.clone"}, "not a scikit-learn estimator class"),
        ({"estimator": "sklearn.model_selection.KFold"}, "not a scikit-learn estimator class"),
        ({"estimator": "sklearn.svm._classes.SVC"}, "not the public name"),
        ({"estimator": "sklearn.svm.SCV"}, "cannot import sklearn.svm.SCV"),
        ({"estimator": 3}, "3 is not a scikit-learn estimator"),
        ({"estimator": "sklearn.svm.SVR"}, "is classification, and SVR is not a classifier"),
        ({"estimator": "sklearn.svm.SVC", "kernal": "rbf"}, "Did you mean 'kernel'"),
        (
            {"estimator": "sklearn.svm.SVC", "C": [1, -1]},
            r"'custom' \(SVC, C -1\) raised InvalidPar",
        ),
        ({"estimator": "sklearn.pipeline.Pipeline", "memory": "cache"}, "would load pickles"),
        ({"estimator": make_pipeline(PCA(5), SVC())}, "to 2 columns, the fewest that"),
    ],
)
def test_invalid_learner_is_rejected_before_the_search(entry, message):
    with pytest.raises(StudyError, match=message):
        make_plan({"pca": {"dimensions": [2, 6]}}, {"custom": entry})


@pytest.mark.parametrize(
    ("embeddings", "message"),
    [
        ({"custom": {"estimator": "sklearn.manifold.TSNE"}}, "cannot transform held-out subjects"),
        ({"pca": PCA()}, "'pca' is reserved"),
        ({"a+b": PCA()}, "a name has up to"),
    ],
)
def test_invalid_embedding_is_rejected(embeddings, message):
    with pytest.raises(StudyError, match=message):
        make_plan(embeddings)


def test_local_module_is_not_imported_by_name(tmp_path, monkeypatch):
    (tmp_path / "local_module.py").write_text(NOTEBOOK)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StudyError, match="pass the estimator itself from Python"):
        make_plan({"custom": {"estimator": "local_module.PowerTransform"}})
    assert "local_module" not in sys.modules


def test_grid_sets_nested_parameters_without_mutating_the_estimator():
    pipeline = Pipeline([("pca", PCA()), ("classifier", SVC())])
    steps = [KNeighborsClassifier(), RandomForestClassifier(3, n_jobs=-1, random_state=5)]
    entry = {"estimator": pipeline, "pca__n_components": [2, 3], "classifier": steps}
    plan = make_plan(classifiers={"custom": entry})
    estimators = list(plan.problems[0].blocks[0].learner_grid.learner.estimators.values())
    assert [(pca.n_components, learner.n_jobs) for pca, learner in estimators] == [
        (2, None), (2, 1), (3, None), (3, 1),
    ]  # fmt: skip
    assert estimators[1][1].random_state == 5
    assert (pipeline[0].n_components, steps[1].n_jobs) == (None, -1)


def test_serialized_study_has_the_same_identity():
    scaler = {"estimator": "sklearn.preprocessing.MinMaxScaler", "feature_range": [[-1, 1]]}
    svc = {"estimator": "sklearn.svm.SVC", "class_weight": [None, {0: 1, 1: 3}]}
    svc["C"] = {"loguniform": [0.1, 10], "samples": 2}
    plan = make_plan(
        {"scaled": scaler, "builtin": {"estimator": "embeddings.LLE"}}, {"custom": svc}
    )
    serialized = plan.study.space.model_dump(mode="json")
    assert make_plan(serialized["embeddings"], serialized["classifiers"]).identity == plan.identity


def test_runtime_estimate_uses_the_probe_timings():
    plan = make_plan(classifiers={"custom": SVC()}, importance=False)
    classifier = plan.problems[0].blocks[0].learner_grid.learner
    assert classifier.seconds_per_row[8] > 0
    classifier.seconds_per_row[8] = 1.0
    assert estimate_cpu_seconds(plan) == pytest.approx(6 * (18 + 18 + 36), rel=0.01)


@pytest.mark.parametrize(
    ("old", "new"),
    [("POWER = 2", "POWER = 3"), ("np.abs", "np.exp"), ("+ self", "- self"), ('"c"', '"d"')],
)
def test_any_change_to_a_notebook_class_changes_the_block_keys(old, new):
    first, redefined, changed = map(
        define_notebook_class, (NOTEBOOK, "\n" + NOTEBOOK, NOTEBOOK.replace(old, new))
    )
    keys = [
        make_plan({"custom": cls}).searches[0].block_keys
        for cls in (first, first, redefined, changed)
    ]
    assert keys[0] == keys[1] == keys[2] != keys[3]
    assert compute_fingerprint(first()) != compute_fingerprint(first(shift=1))


def test_fingerprint_is_equal_in_another_process():
    code = f"{NOTEBOOK}\nfrom search.planning.digests import compute_fingerprint\n"
    command = [sys.executable, "-c", code + "print(compute_fingerprint(PowerTransform()))"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    assert output.strip() == compute_fingerprint(define_notebook_class(NOTEBOOK)())


def test_local_module_is_pickled_by_value(tmp_path, monkeypatch):
    (tmp_path / "lab_models.py").write_text(NOTEBOOK)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        payload = cloudpickle.dumps(
            make_plan({"custom": __import__("lab_models").PowerTransform(1)}).problems[0]
        )
    del sys.modules["lab_models"]
    (estimator,) = pickle.loads(payload).blocks[-1].embedding.family.estimators.values()
    assert estimator.transform([[-3.0]]) == 10
    assert not cloudpickle.list_registry_pickle_by_value()


def test_planning_does_not_import_scikit_learn():
    code = "import sys, search.planning.builder, search.storage.models\n"
    code += "print('sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_manifest_records_the_versions_of_estimator_packages(tmp_path):
    write_plan(make_plan({"same": FunctionTransformer(inverse_func=psutil.cpu_count)}), tmp_path)
    assert Manifest.read(tmp_path).versions["psutil"] == psutil.__version__
