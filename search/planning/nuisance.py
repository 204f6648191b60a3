"""Collect the nuisance variables of a search: confounds, head size and missing values."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from search.cohort.model import Cohort, Task
from search.config.data import CONFOUNDS_SET
from search.planning.layout import FeatureLayout
from trials.dataset import ColumnData, IntArray
from trials.inference.nuisance import MISSINGNESS, NuisanceAdjustment, find_nuisance_adjustment


def plan_nuisance_adjustment(
    cohort: Cohort,
    task: Task,
    subjects: IntArray,
    sites: IntArray | None,
    feature_sets: Collection[str],
) -> NuisanceAdjustment | None:
    """Return the adjustment for a model of the uncombined `feature_sets`, or None.

    A confound that the study also lists as a feature is a predictor.
    """
    features = list(dict.fromkeys(c for name in feature_sets for c in cohort.feature_sets[name]))
    names: list[str] = []
    for feature_set in feature_sets:
        if feature_set != CONFOUNDS_SET:
            head_size = FeatureLayout.from_cohort(cohort, feature_set, task.rows).head_size
            names += filter(None, [*cohort.get_corrections(feature_set).confounds, head_size])
    names = [name for name in dict.fromkeys(names) if name not in features]
    confounds = [(name, _encode_column(cohort.table[name].iloc[task.rows])) for name in names]
    is_missing = cohort.table.isna()[list(dict.fromkeys([*features, *names]))].to_numpy()
    is_missing = is_missing.T.take(task.rows, axis=1).T  # keeps each column contiguous
    return find_nuisance_adjustment(task.target, subjects, sites, confounds, is_missing)


def describe_missingness(adjustment: NuisanceAdjustment | None, task: Task) -> list[str]:
    """Return a notice if the missing values predict the label of `task`."""
    if adjustment is None or MISSINGNESS not in adjustment.names:
        return []
    return [
        f"Which values are missing predicts the label in {task.name}, and a model can recognise "
        f"imputed values. Its verdicts therefore compare subjects of equal {MISSINGNESS}."
    ]


def _encode_column(column: pd.Series) -> ColumnData:
    if pd.api.types.is_numeric_dtype(column):
        return ColumnData(column.to_numpy(np.float64)[:, None], np.array([False]))
    codes = pd.factorize(column, sort=True)[0]
    return ColumnData(np.where(codes < 0, np.nan, codes)[:, None], np.array([True]))
