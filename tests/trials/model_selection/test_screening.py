"""Screening, compared with a search of the full space."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.problems import (
    evaluate_split,
    make_classification_dataset,
    make_problem,
    make_regression_dataset,
    replace_labels,
)
from tests.studies import SMALL_SPACE
from trials.dataset import ColumnData
from trials.families.pgdm_isomap import PGDMIsomapFamily

PGDM_GRID = {
    "constraints": [{"kind": "all"}, *({"kind": "random", "pairs": n} for n in (10, 20, 40))],
    "shrinkage": [0.0, 1.0],
    "neighbors": [6, 9],
    "dimensions": [2],
}
PGDM_SPACE = {
    "embeddings": {"pgdm_isomap": PGDM_GRID},
    "classifiers": {"lda": {"shrinkage": [0.5]}},
}


def run_full_and_screened(dataset, space, **protocol):
    problem = make_problem(dataset, space, screen=True, **protocol)
    full = evaluate_split(make_problem(dataset, space, **protocol), 0)
    return problem.candidates, full, evaluate_split(problem, 0)


def test_costly_learners_run_only_on_the_best_lda_embedding():
    candidates, full, screened = run_full_and_screened(
        make_classification_dataset((20, 18), seed=4), SMALL_SPACE
    )
    table = pd.DataFrame(
        {"family": c.family, "lda": c.learner.name == "lda", "config": (c.embedding, c.dimensions)}
        for c in candidates
    ).assign(auc=full.inner_metric, solved=~screened.screened_out)
    for family, rows in table.groupby("family"):
        by_lda = rows[rows["lda"]]
        (selected,) = set(rows.loc[rows["solved"] & ~rows["lda"], "config"])
        assert by_lda["solved"].all(), family
        assert (
            by_lda["auc"][[config == selected for config in by_lda["config"]]].max()
            == by_lda["auc"].max()
        )
    assert not table["solved"].all()
    assert_array_equal(screened.candidates[table["solved"]], full.candidates[table["solved"]])
    assert np.isnan(screened.inner_metric[~table["solved"]]).all()


@pytest.mark.parametrize("refit_all", [False, True])
def test_penalty_path_stops_when_the_inner_metric_decreases(refit_all):
    grid = {"C": [1, 0.003, 30, 0.03, 0.2], "l1_ratio": [0, 0.5]}
    classifiers = {"lda": {"shrinkage": [0.1, 0.5, 0.9]}, "elastic_net": grid}
    space, n_skipped = {"embeddings": {"none": {}}, "classifiers": classifiers}, 0
    for seed in range(5):
        dataset = make_classification_dataset((20, 18), 30, seed=seed)
        candidates, full, screened = run_full_and_screened(dataset, space, refit_all=refit_all)
        solved = ~screened.screened_out
        table = pd.DataFrame(dict(result.hyperparameters) for result in candidates)
        table = table.assign(auc=full.inner_metric.round(12), solved=solved).sort_values("C")
        for _, path in table.groupby("l1_ratio"):
            decreased = (path["auc"].diff() < 0).cummax().shift(fill_value=False)
            assert_array_equal(path["solved"], ~decreased)
        assert solved[:3].all()
        assert_allclose(screened.candidates[solved], full.candidates[solved], atol=1e-4)
        n_skipped += (~solved).sum()
    assert n_skipped > 5


@pytest.mark.parametrize("refit_all", [False, True])
@pytest.mark.parametrize("target_type", ["classification", "regression"])
def test_one_distance_metric_is_selected_with_all_neighbor_counts(target_type, refit_all):
    # Two of forty features are informative, and shrinkage 1 cannot isolate them.
    dataset = make_classification_dataset((30, 30), 40, effect=2)
    space = PGDM_SPACE | {"embeddings": {"pgdm_isomap": PGDM_GRID | {"dimensions": [1]}}}
    if target_type == "regression":
        dataset = make_regression_dataset(60, 40, effect=3)
        space |= {"classifiers": {"ridge": {"alpha": [1]}}}
    candidates, full, screened = run_full_and_screened(
        dataset, space, refit_all=refit_all, n_inner_folds=5
    )
    solved = np.flatnonzero(~screened.screened_out)
    one, other = (candidates[index].embedding.hyperparameters for index in solved)
    assert (one.constraints, one.shrinkage) == (other.constraints, 0)
    assert (one.neighbors, other.neighbors, other.shrinkage) == (6, 9, 0)
    raw = (result.scores[solved, 0, 0] / result.scale[solved] for result in (screened, full))
    assert_allclose(*raw)


def test_selected_distance_metric_is_unbiased_on_noise():
    space = PGDM_SPACE | {"embeddings": {"pgdm_isomap": PGDM_GRID | {"shrinkage": [0.1, 0.9]}}}
    selected_aucs, mean_aucs, max_aucs = [], [], []
    for seed in range(60):
        _, full, screened = run_full_and_screened(
            make_classification_dataset((20, 20), 12, 0, seed=seed), space
        )
        selected_aucs.append(np.nanmean(screened.inner_metric))
        mean_aucs.append(full.inner_metric.mean())
        max_aucs.append(full.inner_metric.reshape(-1, 2).mean(axis=1).max())
    assert np.mean(max_aucs) - np.mean(mean_aucs) > 0.1
    assert abs(np.mean(selected_aucs) - np.mean(mean_aucs)) < 0.03


def test_other_distance_metrics_are_searched_if_the_best_has_too_few_dimensions():
    dataset = make_classification_dataset((20, 20), effect=0)
    # The learned metric will use only this feature.
    dataset.feature_data.features.values[:, 0] += 20 * dataset.target.values
    metrics = PGDM_GRID | {"constraints": [{"kind": "all"}], "neighbors": [25]}
    space = PGDM_SPACE | {"embeddings": {"pgdm_isomap": metrics}}
    _, full, screened = run_full_and_screened(dataset, space)
    assert_array_equal(np.isnan(full.inner_metric), [True, False])
    assert_array_equal(screened.inner_metric, full.inner_metric)


def test_held_out_subject_does_not_affect_screening():
    dataset = make_classification_dataset((20, 18), seed=1)
    values, labels = dataset.feature_data.features.values.copy(), dataset.target.values.copy()
    values[0], labels[0] = 9.0, 1
    features = ColumnData(values, dataset.feature_data.features.is_category)
    other = replace(
        replace_labels(dataset, labels),
        feature_data=replace(dataset.feature_data, features=features),
    )
    one, two = (
        evaluate_split(make_problem(s, PGDM_SPACE, screen=True), 0) for s in (dataset, other)
    )
    assert_array_equal(one.inner_metric, two.inner_metric)


def test_numerical_failure_of_one_distance_metric_is_isolated(monkeypatch):
    def inject_failure(method):
        def call(self, data, params, *args):
            if params.constraints.kind == "all":
                raise np.linalg.LinAlgError
            return method(self, data, params, *args)

        return call

    for name in ("learn_metric", "fit"):
        monkeypatch.setattr(PGDMIsomapFamily, name, inject_failure(getattr(PGDMIsomapFamily, name)))
    results = evaluate_split(
        make_problem(make_classification_dataset(), PGDM_SPACE, screen=True), 0
    )
    assert_array_equal(results.failed, np.arange(16) < 4)
    assert np.isfinite(results.inner_metric[4:]).all()
