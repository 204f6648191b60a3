"""A search problem: a dataset, its splits, the candidates and the evaluation protocol."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trials.dataset import Dataset, IntArray
from trials.families import FAMILIES
from trials.families.base import EmbeddingFamily
from trials.hyperparameters import Hyperparameters
from trials.inference.nuisance import NuisanceAdjustment
from trials.learners import CLASSIFIERS
from trials.learners.base import Learner
from trials.learners.ridge import Ridge
from trials.model_selection.splits import LabelPermuter, Split, create_rng
from trials.targets import Target

_LEARNER_ORDER = [Ridge.name, *CLASSIFIERS]


@dataclass(frozen=True)
class EmbeddingConfig:
    """One decomposition, and the numbers of leading dimensions to evaluate."""

    family: EmbeddingFamily
    hyperparameters: Hyperparameters
    dimensions: tuple[int, ...]  # ascending; a family without dimensions uses all of its columns
    searched: bool = True  # False for a baseline that is only evaluated for comparison


@dataclass(frozen=True)
class LearnerGrid:
    """A learner, and the hyperparameter sets that are solved together."""

    learner: Learner
    hyperparameters: tuple[Hyperparameters, ...]


@dataclass(frozen=True, eq=False)
class ScreeningRule:
    """Marks a family of which the inner search solves only the promising candidates."""

    candidate_embeddings: tuple[EmbeddingConfig, ...]  # all configurations of the family
    learner_grid: LearnerGrid  # the cheapest learner


@dataclass(frozen=True)
class CandidateBlock:
    """Candidates solved and stored together: each dimension count with each hyperparameter set."""

    embedding: EmbeddingConfig
    learner_grid: LearnerGrid
    screening_rule: ScreeningRule | None = None

    def __hash__(self) -> int:
        """Hash only two fields, since hashing the whole grid costs as much as a small fit."""
        return hash((self.embedding.hyperparameters, self.learner_grid.learner))

    def __len__(self) -> int:
        return len(self.embedding.dimensions) * len(self.learner_grid.hyperparameters)


@dataclass(frozen=True)
class Candidate:
    embedding: EmbeddingConfig
    dimensions: int
    learner: Learner
    hyperparameters: Hyperparameters

    @property
    def family(self) -> str:
        return self.embedding.family.name

    def get_complexity(self) -> tuple[object, ...]:
        return (
            _get_rank(self.family, list(FAMILIES)),
            self.dimensions,
            self.embedding.hyperparameters.get_complexity(),
            _get_rank(self.learner.name, _LEARNER_ORDER),
            self.hyperparameters.get_complexity(),
        )


def _get_rank(name: str, names: list[str]) -> tuple[int, str]:
    return (names.index(name) if name in names else len(names), name)


@dataclass(frozen=True)
class EvaluationProtocol:
    n_inner_folds: int | None = None  # None leaves one subject out
    refit_all: bool = False
    balanced: bool = True
    otsu: bool = False
    seed: int = 0


@dataclass(frozen=True, eq=False)
class Stratification:
    """Groups of rows with equal nuisance variables. A verdict must also hold within them."""

    suffix: str  # of the columns of the metrics that compare rows only within a stratum
    strata: IntArray  # (n_rows,)


WITHIN_SITES, ADJUSTED = "_within_sites", "_adjusted"


@dataclass(frozen=True)
class SearchProblem:
    dataset: Dataset
    splits: tuple[Split, ...]
    blocks: tuple[CandidateBlock, ...]  # the blocks of one embedding are adjacent
    protocol: EvaluationProtocol
    sites: IntArray | None = None  # (n_rows,) set if sites are held out or predict the target
    nuisance: NuisanceAdjustment | None = None  # set if other nuisance variables predict it

    @property
    def target(self) -> Target:
        return self.dataset.target

    @cached_property
    def stratifications(self) -> tuple[Stratification, ...]:
        """The sites, then their subdivision by the other nuisance variables; each only if set."""
        by_suffix = {
            WITHIN_SITES: self.sites,
            ADJUSTED: None if self.nuisance is None else self.nuisance.strata,
        }
        return tuple(
            Stratification(suffix, strata)
            for suffix, strata in by_suffix.items()
            if strata is not None
        )

    @property
    def strata(self) -> IntArray | None:
        """The codes of the finest stratification, shape (n_rows,)."""
        return self.sites if self.nuisance is None else self.nuisance.strata

    @cached_property
    def permuter(self) -> LabelPermuter:
        return LabelPermuter(self.dataset.subjects, self.target.values, self.strata)

    def permute_target(self, permutation: int) -> Target:
        """Return the target under the numbered permutation; 0 is the identity."""
        if permutation == 0:
            return self.target
        rng = create_rng(self.protocol.seed, self.dataset.subjects, f"permutation {permutation}")
        return self.target.take(self.permuter.draw_permutation(rng))

    @cached_property
    def embeddings(self) -> tuple[EmbeddingConfig, ...]:
        return tuple(dict.fromkeys(block.embedding for block in self.blocks))

    @cached_property
    def candidates(self) -> tuple[Candidate, ...]:
        """All candidates, in block order."""
        return tuple(
            Candidate(block.embedding, dimensions, block.learner_grid.learner, params)
            for block in self.blocks
            for dimensions in block.embedding.dimensions
            for params in block.learner_grid.hyperparameters
        )

    @cached_property
    def block_indices(self) -> IntArray:
        """Each candidate's index in `blocks`."""
        return np.repeat(np.arange(len(self.blocks)), list(map(len, self.blocks)))

    @cached_property
    def embedding_indices(self) -> IntArray:
        """Each candidate's index in `embeddings`."""
        indices = {embedding: index for index, embedding in enumerate(self.embeddings)}
        return np.array([indices[block.embedding] for block in self.blocks])[self.block_indices]


class WorkUnit(NamedTuple):
    """The smallest unit of work in a trial, as indices into a sequence of problems."""

    problem: int
    split: int
    permutation: int
    blocks: tuple[int, ...]
