"""Compute calibration.csv for format 1, whose report computed the curve without storing it."""

import numpy as np
import pandas as pd

from search.storage.directory import Manifest
from search.storage.files import get_score_columns
from trials.inference.metrics import (
    compute_log_probabilities,
    compute_reliability_curve,
    fit_calibration_slopes,
)
from trials.model_selection.splits import assign_folds

_N_FOLDS = 5


def compute_calibration_table(
    predictions: pd.DataFrame, manifest: Manifest, seed: int
) -> pd.DataFrame:
    """Return the points of each search's reliability curve.

    Format 1 stored no inner scores, so the calibration slope is cross-fitted on the held-out
    scores: each fold of subjects gets the slope that was fitted to the other folds.
    """
    nested = predictions.query("method == 'search' and evaluation == 'nested'")
    rows_by_search, points = nested.groupby(["task", "features"]), []
    for search in manifest.searches:
        rows = rows_by_search.get_group((search.task, search.features))
        labels = pd.Index(search.classes).get_indexer(rows["label"])
        scores = rows[get_score_columns(search.classes)].to_numpy()
        margins = scores - rows[["threshold"]].to_numpy()
        folds = assign_folds(pd.factorize(rows["subject"], sort=True)[0], labels, _N_FOLDS, seed)
        train_masks = folds != np.arange(_N_FOLDS)[:, None]
        slopes = fit_calibration_slopes(np.array([margins] * _N_FOLDS), labels, train_masks)
        probabilities = np.exp(compute_log_probabilities(margins, slopes[folds, None]))
        equal = np.full(len(search.classes), 1 / len(search.classes))
        curve = compute_reliability_curve(
            probabilities, labels, equal, sum(search.subjects_by_class)
        )
        points += [
            (search.task, search.features, search.classes[label], *point) for label, *point in curve
        ]
    return pd.DataFrame(points, columns=["task", "features", "class", "probability", "observed"])
