import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.problems import make_classification_dataset, replace_labels
from trials.model_selection.splits import (
    assign_folds,
    make_outer_splits,
    make_repeated_splits,
    subsample_training,
)
from trials.problem import EvaluationProtocol, SearchProblem


def permute_labels(dataset, permutation, seed):
    return (
        SearchProblem(dataset, (), (), EvaluationProtocol(seed=seed))
        .permute_target(permutation)
        .values
    )


datasets = st.builds(
    make_classification_dataset,
    sizes=st.lists(st.integers(6, 20), min_size=2, max_size=4),
    visits=st.integers(1, 3),
    seed=st.integers(0, 1000),
)


def count_subjects_by_class(dataset, rows):
    return np.array(
        [
            len(set(dataset.subjects[rows][dataset.target.values[rows] == k]))
            for k in range(dataset.target.n_classes)
        ]
    )


@given(datasets, st.none() | st.integers(2, 6))
def test_folds_test_every_row_once_and_never_split_a_subject(dataset, n_folds):
    splits = make_outer_splits(
        assign_folds(dataset.subjects, dataset.target.values, n_folds, seed=0)
    )
    assert sorted(np.concatenate([split.test for split in splits])) == list(
        range(len(dataset.target.values))
    )
    for split in splits:
        assert not set(dataset.subjects[split.train]) & set(dataset.subjects[split.test])
    assert (
        np.ptp([count_subjects_by_class(dataset, split.test) for split in splits], axis=0).max()
        <= 1
    )


@given(datasets)
def test_repeated_splits_test_a_fixed_count_of_each_class(dataset):
    splits = make_repeated_splits(dataset, 3, 2, seed=1)
    for split in splits:
        assert (count_subjects_by_class(dataset, split.test) == 2).all()
        assert not set(dataset.subjects[split.train]) & set(dataset.subjects[split.test])
        assert len(split.train) + len(split.test) == len(dataset.target.values)


@given(datasets)
def test_subsampling_preserves_class_proportions(dataset):
    (split,) = make_repeated_splits(dataset, 1, 0.2, seed=0)
    subsampled = subsample_training(dataset, split, 0.5, seed=0)
    assert set(subsampled.train) < set(split.train)
    full = count_subjects_by_class(dataset, split.train)
    assert (abs(count_subjects_by_class(dataset, subsampled.train) - full / 2) <= 0.5).all()


@given(datasets)
def test_permutation_exchanges_whole_label_sequences(dataset):
    progressing = dataset.target.values.copy()
    progressing[np.unique(dataset.subjects, return_index=True)[1][:3]] = 0

    def list_sequences(labels):
        return sorted(tuple(labels[dataset.subjects == values]) for values in set(dataset.subjects))

    for labels in (dataset.target.values, progressing):
        shuffled = [permute_labels(replace_labels(dataset, labels), p, 0) for p in (0, 1, 2, 3)]
        assert all(list_sequences(values) == list_sequences(labels) for values in shuffled)
        assert (shuffled[0] == labels).all()
        assert any((values != labels).any() for values in shuffled[1:])


def test_folds_depend_on_subjects_and_not_on_row_order():
    dataset = make_classification_dataset(visits=2)
    order = np.random.default_rng(0).permutation(len(dataset.target.values))
    folds = assign_folds(dataset.subjects, dataset.target.values, 5, seed=0)
    assert (
        assign_folds(dataset.subjects[order], dataset.target.values[order], 5, 0) == folds[order]
    ).all()
    assert (assign_folds(dataset.subjects, dataset.target.values, 5, seed=1) != folds).any()
