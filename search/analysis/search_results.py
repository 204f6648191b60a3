"""Selections, held-out scores and metrics of one search, computed from its stored results."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property

import numpy as np
import pandas as pd

from search.analysis import TARGET_ANALYSES
from search.config.messages import StudyError
from search.planning.plan import PlannedSearch, StudyPlan
from search.storage.directory import StoredArrays
from trials.dataset import IntArray
from trials.inference.association import compute_association_p_value
from trials.inference.estimates import MetricEstimate, estimate_metrics
from trials.model_selection.refit import SelectedModel
from trials.model_selection.results import SplitResults
from trials.model_selection.selection import (
    ENSEMBLE,
    CandidatePool,
    EnsembleBuilder,
    HeldOutScores,
    Method,
    ModelSelector,
    SelectionResult,
    list_methods,
)
from trials.model_selection.splits import SplitPurpose
from trials.problem import Stratification


def load_search_results(plan: StudyPlan, stored: Mapping[str, StoredArrays]) -> list[SearchResults]:
    """Return the results of each search, in the order of `plan.searches`."""
    single = {
        id(search): SearchResults(index, search, stored)
        for index, search in enumerate(plan.searches)
        if not search.parts
    }
    return [
        single.get(id(search))
        or CombinedSearchResults(index, search, stored, [single[id(part)] for part in search.parts])
        for index, search in enumerate(plan.searches)
    ]


def concat_tables(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the rows of `tables`, ignoring the columns of empty ones."""
    non_empty = [table for table in tables if len(table)]
    return pd.concat(non_empty, ignore_index=True) if non_empty else pd.DataFrame()


class SearchResults:
    """The results of one search. Methods are passed by name, and splits by index."""

    def __init__(
        self, search_index: int, search: PlannedSearch, stored: Mapping[str, StoredArrays]
    ) -> None:
        self.search_index, self.search, self._stored = search_index, search, stored
        self.problem, self.target = search.problem, search.problem.target
        self.analysis = TARGET_ANALYSES[self.target.target_type](self)
        # Cached per instance, because several tables need the same splits and methods.
        self.get_split_results = cache(self._load_split_results)
        self.get_selector = cache(self._build_selector)
        self.get_held_out = cache(self._compute_held_out)
        self.get_pooled_metrics = cache(self._compute_pooled_metrics)
        self.get_repeat_metrics = cache(self._compute_repeat_metrics)
        self.get_estimates = cache(self._compute_estimates)

    @cached_property
    def candidate_pools(self) -> dict[Method, CandidatePool]:
        """The pools of the methods that could be fitted. Others have no metric, not chance."""
        splits = self.search.get_split_indices(self.purpose)
        inner_metrics = [self.get_split_results(split).inner_metric for split in splits]
        is_fitted = ~np.isnan(inner_metrics).all(axis=0)
        pools = {
            method: pool
            for method, pool in list_methods(self.problem).items()
            if is_fitted[pool.candidates].any()
        }
        if Method() not in pools:
            raise self.build_no_candidate_error()
        return pools

    @cached_property
    def methods(self) -> dict[str, Method]:
        return {method.name: method for method in self.candidate_pools}

    @property
    def families(self) -> list[str]:
        methods = self.methods.values()
        return list(dict.fromkeys(method.family for method in methods if method.family))

    @property
    def purpose(self) -> SplitPurpose:
        """The purpose of the splits whose scores are pooled."""
        return self.problem.splits[0].purpose

    @property
    def evaluations(self) -> dict[str, SplitPurpose]:
        """The split purpose for each value of the column `evaluation`."""
        if self.search.paper:
            return {"paper": self.purpose}
        purposes: tuple[SplitPurpose, ...] = ("nested", "repeats")
        return {purpose: purpose for purpose in purposes if self.search.get_split_indices(purpose)}

    @property
    def title(self) -> str:
        return f"{self.search.task.name} ({self.search.features})"

    @cached_property
    def failure_counts(self) -> IntArray:
        """The number of splits in which each candidate failed numerically, (n_candidates,)."""
        splits = range(len(self.problem.splits))
        return np.sum([self.get_split_results(split).failed for split in splits], axis=0)

    @cached_property
    def association_p_value(self) -> float:
        """The permutation p-value for any association between the features and the target."""
        return compute_association_p_value(self.problem)

    @property
    def test_train_ratio(self) -> float:
        """The number of test subjects per training subject in a repeat."""
        subjects = self.problem.dataset.subjects
        split = self.problem.splits[self.search.get_split_indices("repeats")[0]]
        return len(np.unique(subjects[split.test])) / len(np.unique(subjects[split.train]))

    @property
    def notices(self) -> list[str]:
        failed = [self.problem.candidates[i].family for i in np.flatnonzero(self.failure_counts)]
        notices = [
            f"{family} is left out of {self.title}: it needs more dimensions than the "
            "features span, or more neighbours than the folds have rows."
            for family in dict.fromkeys(config.family.name for config in self.problem.embeddings)
            if family not in (*self.families, *failed)
        ]
        smaller_splits = [
            index
            for index, split in enumerate(self.problem.splits)
            if split.purpose in ("repeats", "learning")
        ]
        notices += [
            f"{family} cannot be fitted to the fewer rows of some repeats or learning-curve "
            f"points of {self.title}, so those values are missing."
            for family in self.families
            if not self.evaluate_method(family, smaller_splits).is_complete
        ]
        if failed:
            notices.append(
                f"In {self.title}, {len(failed):,} candidates ({', '.join(dict.fromkeys(failed))}) "
                "failed numerically in some splits, and could not be selected there. "
                "candidates.csv counts them in failed_folds."
            )
        return notices

    def build_no_candidate_error(self) -> StudyError:
        if self.get_split_results(0).failed.any():
            cause = "the solvers failed numerically. Try stronger penalties."
        else:
            cause = "the features span too few dimensions. Request fewer `dimensions`."
        return StudyError(f"No candidate could be fitted to {self.title}: {cause}")

    def select_candidates(
        self, methods: Sequence[str], split: int, permutation: int = 0
    ) -> list[SelectionResult]:
        """Return each method's selection in `split`. Permutation 0 uses the true target."""
        # A permutation's selector is used once, so caching it would only consume memory.
        selector = (
            self._build_selector(split, permutation) if permutation else self.get_selector(split)
        )
        requested = (self.methods[name] for name in methods)
        return [selector.select(method, self.candidate_pools[method]) for method in requested]

    def evaluate_method(self, method: str, splits: Sequence[int]) -> HeldOutScores:
        """Return the held-out scores of the models that `method` selects in `splits`."""
        selections = [self.select_candidates([method], split)[0] for split in splits]
        return HeldOutScores([self.problem.splits[split] for split in splits], selections)

    def build_model_spec(
        self, selection: SelectionResult, split: int, calibration: float
    ) -> SelectedModel:
        """Return the specification from which a worker can refit `selection`."""
        members, weights = tuple(selection.members.tolist()), tuple(selection.weights.tolist())
        offset, intercepts = selection.offset, selection.intercepts
        return SelectedModel(
            self.search_index, split, members, weights, offset, calibration, intercepts
        )

    def fit_calibration(self, method: str) -> float:
        """Return the target's calibration parameter, fitted to the nested held-out scores."""
        held_out = self.get_held_out(method, "nested")
        return self.target.fit_calibration(held_out.balanced_margins[np.argsort(held_out.rows)])

    def estimate_metrics(
        self, held_out: HeldOutScores, within: Stratification | None = None
    ) -> dict[str, MetricEstimate]:
        """Return each pooled metric with its variance components, optionally `within` strata."""
        subjects, strata = self.problem.dataset.subjects, within.strata if within else None
        by_site = self.search.outer == "site"
        return estimate_metrics(held_out, self.target, subjects, strata, by_site)

    def build_table(
        self, content: Mapping[str, object] | Sequence[Mapping[str, object]]
    ) -> pd.DataFrame:
        """Return the columns or rows in `content`, preceded by `task` and `features`."""
        table = pd.DataFrame(content)
        table.insert(0, "features", self.search.features)
        table.insert(0, "task", self.search.task.name)
        return table

    def _load_split_results(self, split: int, permutation: int = 0) -> SplitResults:
        blocks = range(len(self.problem.blocks))
        keys = (self.search.get_result_key(split, permutation, block) for block in blocks)
        return SplitResults.from_blocks([self._stored[key] for key in keys])

    def _build_selector(self, split: int, permutation: int = 0) -> ModelSelector:
        if permutation:
            split_results = self._load_split_results(split, permutation)
        else:
            split_results = self.get_split_results(split)
        target = self.problem.permute_target(permutation)
        return ModelSelector(self.problem, self.problem.splits[split], split_results, target)

    def _compute_held_out(self, method: str, purpose: SplitPurpose) -> HeldOutScores:
        return self.evaluate_method(method, self.search.get_split_indices(purpose))

    def _compute_pooled_metrics(self, method: str) -> dict[str, float]:
        return self.get_held_out(method, self.purpose).compute_pooled_metrics(self.target)

    def _compute_repeat_metrics(self, method: str) -> pd.DataFrame:
        """Return one row of metrics per repeat, with NaN where no candidate could be fitted."""
        held_out = self.get_held_out(method, "repeats")
        is_fitted = pd.Series([len(selection.members) > 0 for selection in held_out.selections])
        return pd.DataFrame(held_out.compute_split_metrics(self.target)).where(is_fitted, axis=0)

    def _compute_estimates(
        self, method: str, within: Stratification | None = None
    ) -> dict[str, MetricEstimate]:
        return self.estimate_metrics(self.get_held_out(method, self.purpose), within)


class CombinedSearchResults(SearchResults):
    """The results of a combined set: a blend of its parts' ensembles and their joint model."""

    def __init__(
        self,
        search_index: int,
        search: PlannedSearch,
        stored: Mapping[str, StoredArrays],
        parts: Sequence[SearchResults],
    ) -> None:
        super().__init__(search_index, search, {})
        self.parts = {part.search.features: part for part in parts}
        self._joint = SearchResults(search_index, search, stored)
        self.components = self.parts | {search.joint_name: self._joint}

    @cached_property
    def methods(self) -> dict[str, Method]:
        return {ENSEMBLE: Method(blended=True)}

    @property
    def notices(self) -> list[str]:
        n_failed = np.count_nonzero(self._joint.failure_counts)
        notice = (
            f"In {self.title}, {n_failed:,} candidates of the joint model failed numerically in "
            "some splits, and could not be selected there."
        )
        return [notice] if n_failed else []

    @cached_property
    def association_p_value(self) -> float:
        """The Bonferroni-adjusted minimum over each part and their joint columns."""
        p_values = [part.association_p_value for part in self.components.values()]
        return min(1.0, len(p_values) * min(p_values))

    def select_candidates(
        self, methods: Sequence[str], split: int, permutation: int = 0
    ) -> list[SelectionResult]:
        target = self.problem.permute_target(permutation)
        selections = {
            name: part.select_candidates([ENSEMBLE], split, permutation)[0]
            for name, part in self.components.items()
        }
        return [EnsembleBuilder(self.problem, self.problem.splits[split], target).blend(selections)]
