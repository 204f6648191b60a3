"""Compare the default ensemble's AUC with tuned peers, on 20 shared splits of the public cohorts.

Usage: accuracy.py DATA_DIRECTORY [CACHE_DIRECTORY [AUTOGLUON_PYTHON]]

AutoGluon's scores take an hour, so they are cached in CACHE_DIRECTORY. AUTOGLUON_PYTHON is an
interpreter that has the learners of `autogluon.tabular[all]`.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from cohorts import build_cohort_study
from harness import CORES, MISSED, build_feature_frame
from joblib import Parallel, delayed
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from search import SearchClassifier, Study
from search.planning.builder import build_plan
from trials.dataset import Dataset
from trials.model_selection.fold import Fold

COHORTS = ("csf-ad", "darwin", "aomic", "abide1")
PEERS = ["logistic regression", "Gaussian SVM", "random forest"]
N_SPLITS = 20


def compute_ensemble_scores(dataset: Dataset, train, test) -> np.ndarray:
    """Return the test scores, (n_test,), of a study's final model fitted to the training rows."""
    frame = build_feature_frame(dataset)
    model = SearchClassifier().fit(frame.iloc[train], dataset.target.values[train])
    return model.decision_function(frame.iloc[test])


def compute_peer_scores(dataset: Dataset, train, test) -> dict[str, np.ndarray]:
    """Return each peer's test scores, with neurofold's preprocessing and five-fold tuning."""
    fold, labels = Fold(dataset, train, test, 0), dataset.target.values[train]
    gammas = np.logspace(-2, 0.5, 4) / fold.train_rows.shape[1]
    grids = (
        (LogisticRegression(max_iter=2000), {"alpha": 1 / np.logspace(-4, 2, 7)}),
        (SVC(), {"C": np.logspace(-1, 2, 4), "gamma": gammas}),
    )
    scores = [
        GridSearchCV(model.set_params(class_weight="balanced"), grid, scoring="roc_auc")
        .fit(fold.train_rows, labels)
        .decision_function(fold.test_rows)
        for model, grid in grids
    ]
    forest = RandomForestClassifier(500, class_weight="balanced", random_state=0)
    scores.append(forest.fit(fold.train_rows, labels).predict_proba(fold.test_rows)[:, 1])
    return dict(zip(PEERS, scores, strict=True))


def load_autogluon_scores(
    dataset: Dataset, train, test, split_path: Path, python: str | None
) -> np.ndarray | None:
    """Return AutoGluon's cached test scores. On a cache miss, run it in `python` or return None."""
    features, scores_path = dataset.feature_data.features, split_path.with_suffix(".autogluon.npy")
    split = {
        "train": features.values[train],
        "test": features.values[test],
        "labels": dataset.target.values[train],
        "is_category": features.is_category,
    }
    is_current = False
    if split_path.exists():
        with np.load(split_path) as cached:
            is_current = all(np.array_equal(cached[k], split[k], equal_nan=True) for k in split)
    if not is_current:
        np.savez(split_path, **split)
        scores_path.unlink(missing_ok=True)
    if python and not scores_path.exists():
        script = Path(__file__).with_name("autogluon_peer.py")
        subprocess.run([python, script, split_path], check=True)
    return np.load(scores_path) if scores_path.exists() else None


def evaluate_split(
    dataset: Dataset, train, test, split_path: Path | None, python: str | None
) -> dict[str, float]:
    """Return the test AUC of the ensemble and of each peer."""
    with threadpool_limits(1):
        scores = {"ensemble": compute_ensemble_scores(dataset, train, test)}
        scores |= compute_peer_scores(dataset, train, test)
    if split_path:
        autogluon_scores = load_autogluon_scores(dataset, train, test, split_path, python)
        if autogluon_scores is not None:
            scores["AutoGluon"] = autogluon_scores
    labels = dataset.target.values[test]
    return {name: roc_auc_score(labels, values) for name, values in scores.items()}


def report_difference(label: str, difference: float, target: float) -> None:
    verdict = "met" if difference >= target else MISSED
    print(f"  {label}: {difference:+.4f} (target ≥ {target:+.2f}: {verdict})")


def main(data_directory: str, cache: str | None = None, python: str | None = None) -> None:
    mean_aucs = {}
    for name in COHORTS:
        study = Study(**build_cohort_study(Path(data_directory), name))
        dataset = build_plan(study).problems[0].dataset
        labels = dataset.target.values
        splitter = StratifiedShuffleSplit(N_SPLITS, test_size=0.25, random_state=0)
        aucs = Parallel(CORES)(
            delayed(evaluate_split)(
                dataset, *split, cache and Path(cache, f"{index:02}-{name}.npz"), python
            )
            for index, split in enumerate(splitter.split(labels, labels))
        )
        mean_aucs[name] = pd.DataFrame(aucs).mean(skipna=False)
    table = pd.DataFrame(mean_aucs).T
    print(pd.concat([table, table.mean(skipna=False).to_frame("mean").T]).round(3).to_string())
    gains = table.drop(columns="ensemble").rsub(table["ensemble"], axis=0)
    for peer in gains:
        target = 0.01 if peer in PEERS else 0
        report_difference(f"mean AUC gain over {peer}", gains[peer].mean(skipna=False), target)
    report_difference("minimum gain over a cohort's best peer", gains[PEERS].min(axis=None), -0.01)


if __name__ == "__main__":
    if not 1 <= len(sys.argv[1:]) <= 3:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
