"""The analysis of a regression target: intervals of R², MAE and r, and the bias-corrected gap."""

from typing import ClassVar

import numpy as np
import pandas as pd
import scipy

from search.analysis.base import (
    LEADING_COLUMNS,
    TRAILING_COLUMNS,
    VERDICT_COLUMNS,
    Groups,
    Row,
    TargetAnalysis,
)
from search.analysis.variables import bin_into_tertiles, compare_samples, predict_from_variable
from search.cohort.model import Cohort, Task
from search.planning.plan import StudyPlan
from trials.dataset import FloatArray, IntArray
from trials.inference.estimates import MetricEstimate
from trials.inference.intervals import Z_95
from trials.inference.tails import widen_for_tails
from trials.model_selection.selection import HeldOutScores, SelectionResult
from trials.model_selection.splits import Split
from trials.targets import RegressionTarget


class RegressionAnalysis(TargetAnalysis):
    """The statistics of a search for a numeric target."""

    result_columns: ClassVar = [
        *LEADING_COLUMNS, "r2", "r2_low", "r2_high", "mae", "mae_low", "mae_high", "r", "r_low",
        "r_high", "r2_sd", "mae_sd", *VERDICT_COLUMNS, "optimistic", "r2_optimism", "mae_optimism",
        *TRAILING_COLUMNS,
    ]  # fmt: skip
    interval_metrics: ClassVar = ["r2", "mae", "r"]
    secondary_metric = "mae"

    def compute_bounds(
        self, held_out: HeldOutScores, metric: str, estimate: MetricEstimate
    ) -> tuple[float, float]:
        low, high = super().compute_bounds(held_out, metric, estimate)
        return widen_for_tails(metric, estimate.value, low, high, estimate.tail_weight)

    def widen_interval(
        self, metric: str, value: float, low: float, high: float
    ) -> tuple[float, float]:
        if metric == "mae":
            return max(low, 0.0), high
        n_subjects = self.min_group_size
        if metric == "r":  # Fisher's z interval, by the addition formula of tanh
            step = np.tanh(Z_95 / np.sqrt(max(1, n_subjects - 3)))
            minimum = (value - step) / (1 - value * step), (value + step) / (1 + value * step)
            return max(min(low, minimum[0]), -1.0), min(max(high, minimum[1]), 1.0)
        step = 4 * (1 - value) / n_subjects  # the R² that noise exceeds with probability 0.05
        return min(low, value - step), min(max(high, value + step), 1.0)

    def build_prediction_columns(
        self, held_out: HeldOutScores, subjects: np.ndarray
    ) -> dict[str, np.ndarray]:
        lines = map(self._fit_bias_line, held_out.splits, held_out.selections, strict=True)
        intercepts, slopes = map(held_out.repeat_per_row, zip(*lines, strict=True))
        y = self.target.values[held_out.rows]
        predicted = self.target.predict(held_out.scores, held_out.offsets)
        return {
            "label": y,
            "predicted": predicted,
            "score": held_out.scores[:, 0],
            "gap": predicted - y - intercepts - slopes * y,
            "subject": subjects,
        }

    def summarize_repeats(self, held_out: HeldOutScores) -> list[Row]:
        r2 = pd.DataFrame(held_out.compute_split_metrics(self.target))["r2"]
        return [{"r2": r2.mean(), "r2_sd": r2.std()}]

    def summarize_subgroup(self, predictions: pd.DataFrame) -> dict[str, float]:
        """Return means over rows, with t intervals that are clustered by subject."""
        errors = predictions["predicted"] - predictions["label"]
        subjects = pd.factorize(predictions["subject"])[0]
        row: dict[str, float] = {}
        for name, values in (("mae", errors.abs()), ("error", errors), ("gap", predictions["gap"])):
            mean = values.mean()
            influence = np.bincount(subjects, values - mean) / len(values)
            degrees_of_freedom = len(influence) - 1 or np.nan
            standard_error = np.sqrt(influence @ influence * len(influence) / degrees_of_freedom)
            half_width = scipy.special.stdtrit(degrees_of_freedom, 0.975) * standard_error
            low = np.maximum(mean - half_width, 0 if name == "mae" else -np.inf)
            row |= {name: mean, f"{name}_low": low, f"{name}_high": mean + half_width}
        return row

    def compute_effects(self, features: FloatArray, y: np.ndarray) -> FloatArray:
        """Return Pearson's r of each column with `y`, shape (n_columns,)."""
        return (y - y.mean()) @ features / (len(y) * y.std() * features.std(0))

    def describe_model(self, split: Split, selection: SelectionResult, is_empty: bool) -> Row:
        return {"bias_line": self._fit_bias_line(split, selection), "only_mean": is_empty}

    @staticmethod
    def group_rows(plan: StudyPlan, rows: IntArray) -> Groups:
        return {"all": rows}

    @staticmethod
    def refine_map_groups(plan: StudyPlan, groups: Groups) -> Groups:
        """Return the tertiles of the target."""
        (task,) = plan.tasks
        y = pd.Series(task.target.values, task.rows)[groups["all"]]
        tertiles = y.groupby(bin_into_tertiles(y), observed=True)
        return {f"{task.name} {name}": members.index.to_numpy() for name, members in tertiles}

    @staticmethod
    def get_target_variables(cohort: Cohort) -> dict[str, pd.Series]:
        return {str(cohort.data.label): pd.Series(cohort.labels.astype(float))}

    @staticmethod
    def score_variable(task: Task, y: pd.Series, values: pd.Series, kind: str, seed: int) -> Row:
        if values.nunique() < 2 or y.nunique() < 2:
            return {"r2": np.nan, "p": np.nan}
        if kind == "number":
            line = scipy.stats.linregress(values, y)
            return {"r2": line.rvalue**2, "p": line.pvalue}
        samples = [sample for _, sample in y.groupby(values) if len(sample) > 1]
        _, p_value = compare_samples(samples, "number", seed)
        return {"r2": predict_from_variable(y, values, kind).var() / y.var(), "p": p_value}

    def _fit_bias_line(self, split: Split, selection: SelectionResult) -> tuple[float, float]:
        """Return the intercept and slope of the error on the target, from training rows only."""
        target = RegressionTarget(self.target.values[split.train])
        return target.fit_bias_line(target.predict(selection.inner_scores, selection.offset))
