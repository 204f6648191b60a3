"""Train/test splits and permutations of whole subjects, stratified by their first rows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from trials.dataset import Dataset, FloatArray, IntArray

# `selection` reports the inner scores of all rows, as optimistic protocols do.
SplitPurpose = Literal["nested", "repeats", "learning", "final", "selection"]


@dataclass(frozen=True)
class Split:
    """Train and test rows, as indices into a dataset."""

    purpose: SplitPurpose
    number: int
    train: IntArray
    test: IntArray
    train_fraction: float = 1.0  # of the subjects available for training

    @property
    def name(self) -> str:
        return f"{self.purpose} {self.number}"


@dataclass(frozen=True)
class SubjectIndex:
    """The distinct subjects of a dataset, in hash order."""

    row_subjects: IntArray  # (n_rows,)
    strata: IntArray  # (n_subjects,) the stratum of each subject's first row

    @classmethod
    def from_rows(cls, subjects: IntArray, strata: IntArray) -> SubjectIndex:
        _, first_rows, row_subjects = np.unique(subjects, return_index=True, return_inverse=True)
        return cls(row_subjects, strata[first_rows])

    def group_by_stratum(self) -> list[IntArray]:
        return [np.flatnonzero(self.strata == stratum) for stratum in np.unique(self.strata)]

    def get_rows(self, subject_indices: IntArray) -> IntArray:
        return np.flatnonzero(np.isin(self.row_subjects, subject_indices))


def index_subjects(subjects: IntArray) -> IntArray:
    """Return each row's subject as an index in range(n_subjects), in hash order."""
    return np.unique(subjects, return_inverse=True)[1]


def sum_by_subject(values: FloatArray, subject_indices: IntArray) -> FloatArray:
    """Return `values` (n, n_rows) summed over each subject's rows, shape (n, n_subjects)."""
    return np.array([np.bincount(subject_indices, row) for row in values], np.float64)


def create_rng(seed: int, subjects: IntArray, purpose: str) -> np.random.Generator:
    """Return a generator that depends only on `seed`, the set of `subjects` and `purpose`."""
    subjects_hash = int(np.bitwise_xor.reduce(np.unique(subjects)))
    return np.random.default_rng([seed, subjects_hash, *purpose.encode()])


def assign_folds(subjects: IntArray, strata: IntArray, n_folds: int | None, seed: int) -> IntArray:
    """Return each row's fold. If `n_folds` is None, each subject is a fold.

    Subjects are assigned round-robin by stratum, so the folds modulo any number are stratified too.
    """
    index = SubjectIndex.from_rows(subjects, strata)
    rng = create_rng(seed, subjects, "folds")
    order = np.concatenate([rng.permutation(members) for members in index.group_by_stratum()])
    ranks = np.argsort(order)[index.row_subjects]
    return ranks if n_folds is None else ranks % n_folds


def make_outer_splits(folds: IntArray) -> list[Split]:
    """Return one split for each fold, numbered from 1 in order of the folds' first appearance."""
    _, first_rows = np.unique(folds, return_index=True)
    return [
        Split("nested", number, np.flatnonzero(folds != fold), np.flatnonzero(folds == fold))
        for number, fold in enumerate(folds[np.sort(first_rows)], 1)
    ]


def make_repeated_splits(
    dataset: Dataset, n_repeats: int, test_size: float, seed: int
) -> list[Split]:
    """Return random splits. `test_size` is a fraction of each stratum or, if ≥ 1, a count."""
    subject_index = SubjectIndex.from_rows(dataset.subjects, dataset.strata)
    rng = create_rng(seed, dataset.subjects, "repeats")
    splits = []
    for number in range(1, n_repeats + 1):
        test_subjects = [
            rng.permutation(members)[: count_test_subjects(len(members), test_size)]
            for members in subject_index.group_by_stratum()
        ]
        test = subject_index.get_rows(np.concatenate(test_subjects))
        train = np.delete(np.arange(len(dataset.strata)), test)
        splits.append(Split("repeats", number, train, test))
    return splits


def count_test_subjects(n_subjects: int, test_size: float) -> int:
    return int(test_size) if test_size >= 1 else max(1, round(test_size * n_subjects))


def subsample_training(dataset: Dataset, split: Split, fraction: float, seed: int) -> Split:
    """Return `split` with only a `fraction` of each stratum's training subjects."""
    subjects = dataset.subjects[split.train]
    index = SubjectIndex.from_rows(subjects, dataset.strata[split.train])
    rng = create_rng(seed, subjects, "learning")
    train_subjects = [
        rng.permutation(members)[: round(fraction * len(members))]
        for members in index.group_by_stratum()
    ]
    train = split.train[index.get_rows(np.concatenate(train_subjects))]
    return Split("learning", split.number, train, split.test, fraction)


class LabelPermuter:
    """Permutes labels between subjects, within each site if `sites` is given.

    If labels change between visits, whole label sequences are exchanged between subjects with the
    same number of visits.
    """

    def __init__(self, subjects: IntArray, labels: np.ndarray, sites: IntArray | None) -> None:
        self._n_rows = len(labels)
        # For each set of exchangeable subjects: the destination rows, the source rows, and the
        # index that expands the permuted sources to the destinations.
        self._pools: list[tuple[IntArray, IntArray, IntArray | slice]] = []
        sites = np.zeros(len(labels), int) if sites is None else sites
        for site in np.unique(sites):
            rows = np.flatnonzero(sites == site)
            _, first_rows, row_subjects = np.unique(
                subjects[rows], return_index=True, return_inverse=True
            )
            if np.array_equal(labels[rows[first_rows]][row_subjects], labels[rows]):
                self._pools.append((rows, rows[first_rows], row_subjects))
                continue
            order = np.argsort(row_subjects, kind="stable")
            n_visits = np.bincount(row_subjects)[row_subjects[order]]
            for count in np.unique(n_visits):
                histories = rows[order[n_visits == count]].reshape(-1, count)
                self._pools.append((histories, histories, slice(None)))

    @property
    def source_rows(self) -> IntArray:
        """The rows whose labels are permuted: each subject's first row, or whole sequences."""
        return np.sort(np.concatenate([sources.ravel() for _, sources, _ in self._pools]))

    def draw_permutation(self, rng: np.random.Generator) -> IntArray:
        """Return, for each row, the index of the row whose label it takes."""
        permutation = np.empty(self._n_rows, np.int64)
        for rows, sources, expansion in self._pools:
            permutation[rows] = rng.permutation(sources)[expansion]
        return permutation
