"""The study plan: its searches, and the keys under which their results are stored."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from search.cohort.model import Cohort, Task
from search.config.study import Study
from search.planning.digests import compute_digest
from search.planning.layout import FeatureLayout
from trials.custom import CustomStep
from trials.dataset import Dataset, IntArray
from trials.model_selection.splits import Split, SplitPurpose
from trials.problem import CandidateBlock, SearchProblem


@dataclass(frozen=True)
class PlannedSearch:
    """One task under one feature set and one evaluation protocol."""

    task: Task
    features: str  # the name of the feature set
    layout: FeatureLayout
    rows: IntArray  # (n_rows,) the cohort index of each dataset row
    subjects: np.ndarray  # (n_rows,) subject ids; the dataset holds hashes of kinship groups
    outer: str | int
    inner: str | int
    problem: SearchProblem
    n_permutations: int = 0
    importance: bool = False
    paper: bool = False  # whether it follows the optimistic protocol of `evaluation.paper`
    site: str | None = None  # the variable that `problem.sites` encodes
    parts: tuple[PlannedSearch, ...] = ()  # of a combined set; `problem` is then their joint model

    @property
    def subjects_by_class(self) -> tuple[int, ...]:
        """Subject counts by first-visit class; a single count for a target without classes."""
        first_rows = np.unique(self.subjects, return_index=True)[1]
        labels = self.problem.target.class_indices[first_rows]
        return tuple(np.bincount(labels, minlength=len(self.task.classes)).tolist())

    @property
    def joint_name(self) -> str:
        """The name of a combined set's joint model. It is longer than the name of any part."""
        return " + ".join(part.features for part in self.parts)

    @property
    def component_names(self) -> list[str]:
        """The names of the models that a combined set blends; empty for any other set."""
        return [*(part.features for part in self.parts), self.joint_name] if self.parts else []

    @property
    def n_searched(self) -> int:
        """The number of candidates that can be selected, including those of `parts`."""
        n_candidates = sum(candidate.embedding.searched for candidate in self.problem.candidates)
        return n_candidates + sum(part.n_searched for part in self.parts)

    def get_split_indices(self, purpose: SplitPurpose, train_fraction: float = 1.0) -> list[int]:
        """Return the indices of the matching splits in `problem.splits`."""
        return [
            index
            for index, split in enumerate(self.problem.splits)
            if (split.purpose, split.train_fraction) == (purpose, train_fraction)
        ]

    def count_runs(self, split: Split) -> int:
        """Count the evaluations of `split`: one with the true labels, one per permutation."""
        return 1 + self.n_permutations if split.purpose == "nested" else 1

    def get_result_key(self, split: int, permutation: int, block: int) -> str:
        """Return a block result's storage key, which depends on its inputs, not its indices."""
        permutation_key = f"{permutation}-{self._strata_key}" if permutation else ""
        return f"{self.split_keys[split]}/{permutation_key}/{self.block_keys[block]}"

    @cached_property
    def dataset_key(self) -> str:
        dataset = self.problem.dataset  # of a combined set, without the parts: see `split_keys`
        values = [getattr(dataset, field.name) for field in fields(Dataset)]
        return compute_digest([self.problem.target.target_type, values])

    @cached_property
    def split_keys(self) -> list[str]:
        shared = [self.dataset_key, compute_digest(self.problem.protocol)]
        shared += [part.dataset_key for part in self.parts]
        # No key needs the purpose: only a `selection` split has equal train and test rows.
        return [compute_digest([shared, split.train, split.test]) for split in self.problem.splits]

    @cached_property
    def block_keys(self) -> list[str]:
        return [_compute_block_key(block) for block in self.problem.blocks]

    @cached_property
    def _strata_key(self) -> str:
        return compute_digest(self.problem.strata)[:6]


@dataclass(frozen=True)
class StudyPlan:
    """All searches of a study."""

    study: Study  # with every default and range resolved
    cohort: Cohort
    tasks: tuple[Task, ...]
    searches: tuple[PlannedSearch, ...]
    notices: tuple[str, ...]

    @property
    def problems(self) -> tuple[SearchProblem, ...]:
        return tuple(search.problem for search in self.searches)

    @property
    def custom_steps(self) -> set[CustomStep]:
        """The embedding families and learners that wrap custom estimators."""
        return {
            step
            for problem in self.problems
            for block in problem.blocks
            for step in (block.embedding.family, block.learner_grid.learner)
            if isinstance(step, CustomStep)
        }

    @property
    def target_type(self) -> str:
        return self.cohort.target_type

    @property
    def name(self) -> str:
        return self.study.name or "study"

    @cached_property
    def data_hash(self) -> str:
        """A digest of the parsed data, which does not depend on the tables' file format."""
        ids = self.cohort.ids
        inputs = [
            [search.layout.columns, search.layout.levels, ids[search.rows], search.dataset_key]
            for search in self.searches
        ]
        return compute_digest(inputs)

    @cached_property
    def identity(self) -> str:
        """A digest that two plans share only if their results do. It ignores paths and workers."""
        searches = [
            (
                search.task.classes,
                search.features,
                [part.features for part in search.parts],
                search.split_keys,
                search.block_keys,
                search.n_searched,
                search.problem.strata,
            )
            for search in self.searches
        ]
        return compute_digest([self.data_hash, self.study.evaluation, self.study.seed, searches])


def _compute_block_key(block: CandidateBlock) -> str:
    # `embedding.searched` is omitted, because it does not change the block's result.
    embedding = [
        block.embedding.family,
        block.embedding.hyperparameters,
        block.embedding.dimensions,
    ]
    return compute_digest([*embedding, block.learner_grid, block.screening_rule])
