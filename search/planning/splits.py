"""Build the splits of a study's `evaluation` section, and select those for feature importance."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from search.cohort.model import Cohort, Task
from search.config.messages import StudyError
from search.config.study import EvaluationConfig
from search.planning.plan import PlannedSearch
from trials.dataset import Dataset, IntArray
from trials.model_selection.splits import (
    Split,
    SubjectIndex,
    assign_folds,
    count_test_subjects,
    create_rng,
    make_outer_splits,
    make_repeated_splits,
)

MAX_SUBJECTS_FOR_LOO = 500
N_FOLDS = 10
# Per class. The inner loop holds out one more subject, and the class must remain fittable.
MIN_TRAINING_SUBJECTS = 3
# The approximate number of substitutions of each feature, over all splits.
N_SUBSTITUTIONS = 800
MAX_IMPORTANCE_REFITS, MIN_IMPORTANCE_REPEATS = 20, 5


class ImportanceSplit(NamedTuple):
    """The rows of one split on which permutation importance is measured."""

    split: int
    test_indices: tuple[int, ...]  # into the split's test rows
    n_donors: int  # training rows whose values are substituted into each test row


def resolve_scheme(scheme: str | int, dataset: Dataset) -> str | int:
    """Return "loo", "site" or a number of folds for the option `outer` or `inner`."""
    n_subjects = len(np.unique(dataset.subjects))
    if scheme == "auto":
        return "loo" if n_subjects <= MAX_SUBJECTS_FOR_LOO else N_FOLDS
    return "loo" if isinstance(scheme, int) and scheme >= n_subjects else scheme


def describe_scheme(scheme: str | int) -> str:
    """Return the display name of a resolved scheme, such as "10-fold"."""
    names: dict[str | int, str] = {"loo": "leave-one-subject-out", "site": "leave-one-site-out"}
    return names.get(scheme, f"{scheme}-fold")


def build_outer_splits(
    cohort: Cohort, task: Task, dataset: Dataset, scheme: str | int, seed: int
) -> list[Split]:
    """Return one split for each outer fold of the resolved `scheme`."""
    if scheme == "site":
        folds = assign_site_folds(cohort, task, dataset)
    else:
        n_folds = scheme if isinstance(scheme, int) else None
        folds = assign_folds(dataset.subjects, dataset.strata, n_folds, seed)
    splits = make_outer_splits(folds)
    check_training_sizes(task, dataset, splits, f"evaluation.outer: {scheme}")
    return splits


def build_repeat_splits(
    task: Task, dataset: Dataset, evaluation: EvaluationConfig, seed: int
) -> list[Split]:
    """Return `evaluation.repeats` stratified random train/test splits."""
    if evaluation.repeats == 0:
        return []
    labels, names = dataset.target.class_indices, _get_class_names(task)
    first_labels = SubjectIndex.from_rows(dataset.subjects, labels).strata
    sizes = np.bincount(first_labels, minlength=len(names)).tolist()
    for name, size in zip(names, sizes, strict=True):
        if size == 0:
            raise StudyError(
                f"In {task.name}, no subject is {name} at their first visit, by which the repeats "
                "are stratified. Set evaluation.repeats to 0, or label subjects with "
                "data.follow_up."
            )
        if size - count_test_subjects(size, evaluation.test_size) < MIN_TRAINING_SUBJECTS:
            raise StudyError(
                f"In {task.name}, class {name} starts with {size} subjects: too few to test "
                f"{evaluation.test_size:g} and train on {MIN_TRAINING_SUBJECTS}. Lower "
                "evaluation.test_size, or set evaluation.repeats to 0."
            )
    if evaluation.test_size >= 1:  # a count applies to each class, not to each stratum
        dataset = replace(dataset, strata=labels)
    return make_repeated_splits(dataset, evaluation.repeats, evaluation.test_size, seed)


def check_training_sizes(task: Task, dataset: Dataset, splits: list[Split], option: str) -> None:
    """Raise StudyError, naming `option`, if a split trains on too few subjects of a class."""
    for split in splits:
        subjects, labels = dataset.subjects[split.train], dataset.target.class_indices[split.train]
        for label, name in enumerate(_get_class_names(task)):
            if (n_subjects := len(pd.unique(subjects[labels == label]))) < MIN_TRAINING_SUBJECTS:
                raise StudyError(
                    f"In {task.name}, `{option}` leaves {n_subjects} subjects of class {name} to "
                    f"train on, and {MIN_TRAINING_SUBJECTS} are needed. Hold out fewer subjects, "
                    "or exclude that class."
                )


def assign_site_folds(cohort: Cohort, task: Task, dataset: Dataset) -> IntArray:
    """Return each row's fold: its subject's first site. Missing sites share one fold."""
    if cohort.site is None:
        raise StudyError("`evaluation.outer: site` needs data.site (--site), the column of sites.")
    sites, _ = pd.factorize(cohort.table[cohort.site].iloc[task.rows], use_na_sentinel=False)
    subjects = SubjectIndex.from_rows(dataset.subjects, sites)
    return subjects.strata[subjects.row_subjects]


def select_importance_splits(search: PlannedSearch) -> list[ImportanceSplit]:
    """Return the outer folds or, if those need too many refits of the ensemble, the repeats."""
    if not search.importance:
        return []
    splits, repeats = search.get_split_indices("nested"), search.get_split_indices("repeats")
    is_costly = len(splits) > MAX_IMPORTANCE_REFITS and search.outer != "site"
    if is_costly and len(repeats) >= MIN_IMPORTANCE_REPEATS and _is_fittable(search, repeats[0]):
        splits = repeats[:MAX_IMPORTANCE_REFITS]
    problem, labels = search.problem, search.task.target.class_indices
    n_per_class = -(-N_SUBSTITUTIONS // len(splits) // (labels.max() + 1))  # rounded up
    rng = create_rng(problem.protocol.seed, problem.dataset.subjects, "examined")
    sampled = {}
    for split in splits:
        test_labels = labels[problem.splits[split].test]
        indices = [
            rng.permutation(np.flatnonzero(test_labels == label))[:n_per_class]
            for label in set(test_labels)
        ]
        sampled[split] = tuple(sorted(np.concatenate(indices).tolist()))
    n_donors = max(1, N_SUBSTITUTIONS // sum(map(len, sampled.values())))
    return [ImportanceSplit(split, indices, n_donors) for split, indices in sampled.items()]


def _get_class_names(task: Task) -> tuple[str, ...]:
    """Return a name for each value of `class_indices`. A task without classes is one class."""
    return task.classes or (task.name,)


def _is_fittable(search: PlannedSearch, split: int) -> bool:
    shape = len(search.problem.splits[split].train), len(search.layout.features)
    return any(
        embedding.family.get_max_dimensions(embedding.hyperparameters, *shape)
        for embedding in search.problem.embeddings
        if embedding.searched
    )
