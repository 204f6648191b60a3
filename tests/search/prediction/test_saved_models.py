"""A saved and loaded model scores subjects as its study did. The features are synthetic."""

import numpy as np
import pytest
from sklearn.base import is_regressor

from search import Study, load_model, predict
from search.analysis.output import fit_split_model
from search.analysis.search_results import load_search_results
from search.api.classifier import _load_pyfunc
from search.planning.builder import build_plan
from search.storage.directory import claim_directory
from search.storage.files import get_score_columns
from search.storage.models import FinalModel
from tests.studies import generate_table, make_data_options, run_in_process

TWO_CLASSES, THREE_CLASSES = (("CN", 30), ("AD", 30)), (("CN", 21), ("MCI", 21), ("AD", 21))
SPACE = {
    "embeddings": {
        "none": {},
        "pca": {"dimensions": [3]},
        "lle": {"neighbors": [8], "dimensions": [3]},
        "trees": {},
        "normal_scores": {},
        "kernel": {},
    }
}
FEATURE_SETS = {
    "all": {"combine": ["imaging", "clinical"]},
    "imaging": {"columns": ["m0", "m2", "m3", "m4"], "harmonize": True, "confounds": ["years"]},
    "clinical": {"columns": ["m1", "m5", "genotype"], "harmonize": False, "confounds": []},
}


def make_table(sizes, is_regression, seed=0):
    rng = np.random.default_rng(seed)
    table = generate_table(sizes, effect=1.5, seed=seed)
    table["genotype"] = rng.choice(["e3", "e4"], len(table))
    table["centre"] = np.resize(["north", "south", "west"], len(table))
    table["years"] = rng.normal(70, 5, len(table))
    table["m0"] += 0.5 * (table["centre"] == "west")
    if is_regression:
        table["dx"] = 50 + 4 * table["m0"] + 4 * table["m1"] + rng.normal(0, 2, len(table))
    table.loc[3, "m2"] = np.nan
    return table


def run_and_load_search(study, directory):
    plan, results = build_plan(study), run_in_process(study, directory)
    with claim_directory(directory, plan.cohort) as store:
        return plan, load_search_results(plan, store.results)[0], results


@pytest.mark.parametrize(
    ("sizes", "is_regression", "combined", "new_sites"),
    [
        (TWO_CLASSES, False, False, None),
        (THREE_CLASSES, False, False, None),
        (TWO_CLASSES, True, False, None),
        (TWO_CLASSES, False, True, "controls"),
        (TWO_CLASSES, True, True, "all"),
    ],
)
def test_saved_model_reproduces_the_held_out_scores(
    tmp_path, sizes, is_regression, combined, new_sites
):
    table = make_table(sizes, is_regression)
    data = make_data_options(table, site="centre", continuous=is_regression)
    evaluation = {"outer": 3, "inner": 3, "repeats": 0, "importance": False}
    if combined:
        data |= {"features": FEATURE_SETS}
        evaluation |= {"outer": "site", "new_sites": new_sites, "model": "search"}
    classifiers = ["ridge"] if is_regression else ["lda", "gaussian_svm"]
    study = Study(data=data, space=SPACE | {"classifiers": classifiers}, evaluation=evaluation)
    plan, search_results, results = run_and_load_search(study, tmp_path)
    model_directory = tmp_path / results.manifest.searches[0].model
    assert FinalModel.read(model_directory).card.method == "ensemble"
    assert is_regressor(load_model(tmp_path)) == is_regression

    nested = results.predictions[results.predictions["features"] == search_results.search.features]
    columns = (
        ["predicted", "gap"]
        if is_regression
        else get_score_columns(search_results.search.task.classes)
    )
    max_blend_size = 0
    splits = search_results.search.get_split_indices("nested")
    # A family may get zero weight in the blend, so each of these is also saved alone.
    single_family_methods = (
        [] if combined else ["trees", "normal_scores_ensemble", "kernel_ensemble"]
    )
    for method, split in [
        *(("ensemble", index) for index in splits),
        *zip(single_family_methods, splits, strict=False),
    ]:
        model = fit_split_model(plan, search_results, method, split)
        model.write(model_directory)
        max_blend_size = max(max_blend_size, len(model.card.weights))
        ids = plan.cohort.ids[search_results.search.rows[search_results.problem.splits[split].test]]
        new_subjects, expected = table[table["id"].isin(ids)], nested[nested["method"] == method]
        expected = expected.set_index("id").loc[ids]
        estimator = load_model(tmp_path, new_sites=new_sites)
        tables = [
            estimator.score_table(new_subjects),
            _load_pyfunc(str(model_directory)).predict(new_subjects, {"new_sites": new_sites}),
        ]
        assert list(tables[0]) == list(model.card.output_columns)
        assert list(estimator.predict(new_subjects)) == list(tables[0]["predicted"])
        command_output = predict(
            tmp_path, new_subjects, new_sites=new_sites, mlflow=False
        ).predictions
        for actual in (
            command_output,
            *(scored.assign(id=new_subjects["id"]) for scored in tables),
        ):
            actual = actual.set_index("id").loc[ids]
            np.testing.assert_allclose(actual[columns], expected[columns].astype(float), atol=1e-5)
            assert is_regression or list(actual["predicted"]) == list(expected["predicted"])
    assert max_blend_size > 1
