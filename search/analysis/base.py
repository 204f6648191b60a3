"""The interface for the parts of the analysis that depend on the target type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from search.cohort.model import Cohort, Task
from search.planning.plan import StudyPlan
from trials.dataset import FloatArray, IntArray
from trials.inference.estimates import MetricEstimate
from trials.model_selection.selection import HeldOutScores, SelectionResult
from trials.model_selection.splits import Split
from trials.problem import Stratification

if TYPE_CHECKING:
    from search.analysis.search_results import SearchResults

type Row = dict[str, Any]  # one table row, by column
type Groups = Mapping[str, IntArray]  # the cohort rows of each group

# The columns of results.csv that all target types have.
METHOD_KEYS = ["task", "features", "method"]
LEADING_COLUMNS = [*METHOD_KEYS, "evaluation", "outer", "positive", "subjects", "rows"]
VERDICT_COLUMNS = ["better_than_chance", "permutation_p", "beats_baseline"]
TRAILING_COLUMNS = ["synthetic", "family", "classifier", "blended", "empty_folds"]


class TargetAnalysis(ABC):
    """The statistics of one search that depend on its target type.

    The static methods describe the cohort, and need no search results.
    """

    result_columns: ClassVar[list[str]]  # of results.csv, in order
    interval_metrics: ClassVar[list[str]]  # the metrics that have a confidence interval
    secondary_metric: ClassVar[str]  # its gain is reported beside that of the main metric
    table_names: ClassVar[tuple[str, ...]] = ()  # the keys that `build_tables` returns

    def __init__(self, results: SearchResults) -> None:
        self.results, self.target, self.task = results, results.target, results.search.task

    @property
    def min_group_size(self) -> int:
        """The number of subjects that limits the precision of the metric."""
        return len(np.unique(self.results.problem.dataset.subjects))

    def count_comparable_subjects(self, within: Stratification | None) -> int:
        """Return `min_group_size`, or fewer if few subjects share a stratum with another label."""
        if within is None:
            return self.min_group_size
        subjects = self.results.problem.dataset.subjects
        rows = pd.DataFrame(
            {"stratum": within.strata, "subject": subjects, "label": self.target.values.tolist()}
        )
        counts = rows.drop_duplicates().value_counts(["stratum", "label"])
        n_minority = counts.sum() - counts.groupby("stratum").max().sum()
        return int(np.clip(n_minority, 1, self.min_group_size))

    def is_degenerate(self, held_out: HeldOutScores) -> bool:
        """Return whether the scores carry no information about the metric's variance."""
        return False

    def compute_bounds(
        self, held_out: HeldOutScores, metric: str, estimate: MetricEstimate
    ) -> tuple[float, float]:
        """Return the 95% interval of `metric`, a key of `SearchResults.get_estimates`."""
        if np.isnan(estimate.value):
            return np.nan, np.nan
        return self.widen_interval(metric, estimate.value, *estimate.compute_interval())

    @abstractmethod
    def widen_interval(
        self, metric: str, value: float, low: float, high: float
    ) -> tuple[float, float]:
        """Return (low, high), widened to the minimum width for the number of subjects."""

    @abstractmethod
    def build_prediction_columns(
        self, held_out: HeldOutScores, subjects: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the columns of predictions.csv that follow `id`, each of shape (n_held_out,)."""

    @abstractmethod
    def summarize_repeats(self, held_out: HeldOutScores) -> list[Row]:
        """Return rows of dimensions.csv: the mean and standard deviation over the splits."""

    @abstractmethod
    def summarize_subgroup(self, predictions: pd.DataFrame) -> dict[str, float]:
        """Return the metrics and intervals of one subgroup's nested predictions."""

    @abstractmethod
    def compute_effects(self, features: FloatArray, y: np.ndarray) -> FloatArray:
        """Return a signed effect size for each column of `features`, shape (n_columns,)."""

    def compute_pooled_columns(self, method: str) -> Row:
        """Return additional columns of results.csv for the pooled scores of `method`."""
        return {}

    def compute_nested_columns(self, method: str, predictions: pd.DataFrame) -> Row:
        """Return columns to append to results.csv, given the nested predictions of `method`."""
        return {}

    def compute_paired_tests(self, method: str, other: SearchResults, baseline: str) -> Row:
        """Return additional p-values for `method` against the method `baseline` of `other`."""
        return {}

    def describe_model(self, split: Split, selection: SelectionResult, is_empty: bool) -> Row:
        """Return additional fields of the model card. An empty model has a constant score."""
        return {}

    def build_tables(self, plan: StudyPlan, predictions: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Return the tables that only this target type has, given the ensemble's predictions."""
        return {}

    @staticmethod
    @abstractmethod
    def group_rows(plan: StudyPlan, rows: IntArray) -> Groups:
        """Divide the cohort `rows` into the groups of groups.csv, which may overlap."""

    @staticmethod
    def refine_map_groups(plan: StudyPlan, groups: Groups) -> Groups:
        """Return the groups of the cohort map, given the disjoint groups of groups.csv."""
        return groups

    @staticmethod
    def get_target_variables(cohort: Cohort) -> dict[str, pd.Series]:
        """Return the numeric target columns to summarize in groups.csv, for every cohort row."""
        return {}

    @staticmethod
    @abstractmethod
    def score_variable(task: Task, y: pd.Series, values: pd.Series, kind: str, seed: int) -> Row:
        """Return the in-sample metric of predicting `y` from `values` alone, and its p-value.

        An in-sample fit overstates the metric of a variable with many levels.
        """
