"""Score saved splits with AutoGluon, in a separate environment that does not need neurofold.

Usage: autogluon_peer.py SPLIT.npz... The test scores are written to SPLIT.autogluon.npy.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from autogluon.tabular import TabularPredictor

LEARNERS = ("GBM", "CAT", "XGB", "RF", "XT", "LR")
LEARNER_TIMEOUT_SECONDS = 30  # without a limit, CatBoost takes over ten minutes on a wide table


def build_frame(values: np.ndarray, is_category: np.ndarray) -> pd.DataFrame:
    frame = pd.DataFrame(values).add_prefix("m")
    return frame.astype(dict.fromkeys(frame.columns[is_category], "category"))


for path in map(Path, sys.argv[1:]):
    split = np.load(path)
    train, test = (build_frame(split[part], split["is_category"]) for part in ("train", "test"))
    with tempfile.TemporaryDirectory() as directory:
        predictor = TabularPredictor("label", eval_metric="roc_auc", path=directory, verbosity=0)
        predictor.fit(
            train.assign(label=split["labels"]),
            hyperparameters={name: {} for name in LEARNERS},
            num_bag_folds=5,
            num_cpus=1,
            ag_args_ensemble={
                "fold_fitting_strategy": "sequential_local",
                "ag.max_time_limit": LEARNER_TIMEOUT_SECONDS,
            },
        )
        np.save(path.with_suffix(".autogluon.npy"), predictor.predict_proba(test)[1].to_numpy())
