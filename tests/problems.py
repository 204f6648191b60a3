"""Search problems built directly from arrays, for the tests of `trials`."""

from dataclasses import replace

import numpy as np

from search.planning.grids import list_blocks, list_embeddings
from tests.studies import SMALL_SPACE
from trials.dataset import ColumnData, Dataset, FeatureData
from trials.model_selection.inner_cv import evaluate_units
from trials.model_selection.results import SplitResults
from trials.model_selection.selection import HeldOutScores, ModelSelector, list_methods
from trials.model_selection.splits import make_outer_splits
from trials.problem import EvaluationProtocol, SearchProblem, WorkUnit
from trials.targets import ClassificationTarget, RegressionTarget


def make_classification_dataset(sizes=(14, 12), n_features=6, effect=1.0, visits=1, seed=0):
    """Return a classification dataset with `sizes` subjects per class and `visits` rows each."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    subject_means = rng.normal(size=(len(labels), n_features))
    subject_means[:, :2] += effect * labels[:, None]
    values = subject_means.repeat(visits, axis=0)
    values += 0.3 * rng.normal(size=values.shape)
    subjects = rng.integers(2**62, size=len(labels))
    feature_data = FeatureData(ColumnData(values, np.zeros(n_features, dtype=bool)))
    return Dataset.from_target(
        feature_data,
        ClassificationTarget(labels.repeat(visits), len(sizes)),
        subjects.repeat(visits),
    )


def make_regression_dataset(n_subjects=40, n_features=6, effect=1.0, visits=1, seed=0):
    """Return a regression dataset whose target depends on the first feature."""
    dataset = make_classification_dataset((n_subjects,), n_features, 0, visits, seed)
    rng = np.random.default_rng([seed, 1])
    signal = effect * dataset.feature_data.features.values[::visits, 0]
    values = 50 + 10 * (signal + rng.normal(size=n_subjects)).repeat(visits)
    return Dataset.from_target(dataset.feature_data, RegressionTarget(values), dataset.subjects)


def replace_labels(sample, labels):
    return Dataset.from_target(
        sample.feature_data, replace(sample.target, values=labels), sample.subjects
    )


def make_problem(sample, space=SMALL_SPACE, splits=None, sites=None, screen=False, **protocol):
    splits = splits or make_outer_splits(sample.subjects)
    n_features = sample.feature_data.features.values.shape[1]
    embeddings, _ = list_embeddings(space["embeddings"], len(splits[0].train), n_features)
    blocks = list_blocks(embeddings, space["classifiers"], sample.target.target_type, screen)
    return SearchProblem(sample, tuple(splits), blocks, EvaluationProtocol(**protocol), sites)


def evaluate_split(problem, split, permutation=0):
    """Return the results of all blocks on the split with index `split`."""
    unit = WorkUnit(0, split, permutation, tuple(range(len(problem.blocks))))
    return SplitResults.from_blocks(evaluate_units([problem], [unit])[0])


def compute_held_out_scores(problem):
    """Return each method's held-out scores over all splits."""
    selectors = [
        ModelSelector(problem, split, evaluate_split(problem, index), problem.target)
        for index, split in enumerate(problem.splits)
    ]
    return {
        method.name: HeldOutScores(
            problem.splits, [selector.select(method, block_indices) for selector in selectors]
        )
        for method, block_indices in list_methods(problem).items()
    }
