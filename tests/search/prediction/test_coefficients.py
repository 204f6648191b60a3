"""A linear model's coefficients reproduce its scores. The features are synthetic."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from search import Study, load_model
from search.storage.files import read_table
from tests.search.prediction.test_saved_models import (
    FEATURE_SETS,
    THREE_CLASSES,
    TWO_CLASSES,
    make_table,
)
from tests.studies import make_data_options, run_in_process

FAST_EVALUATION = {"outer": 3, "inner": 3, "repeats": 0, "importance": False}
LINEAR_EMBEDDINGS = {"none": {}, "pca": {"dimensions": [2, 3]}}


def train_model(
    directory, table, classifiers, embeddings=LINEAR_EMBEDDINGS, evaluation=FAST_EVALUATION, **data
):
    space = {"embeddings": embeddings, "classifiers": classifiers}
    study = Study(data=make_data_options(table, **data), space=space, evaluation=evaluation)
    model_directory = directory / run_in_process(study, directory).manifest.searches[0].model
    return load_model(directory), model_directory / "coefficients.csv"


@pytest.mark.parametrize(
    ("sizes", "classifiers", "data"),
    [
        (TWO_CLASSES, ["lda", "svm"], {"harmonize": True, "confounds": ["years"]}),
        (THREE_CLASSES, ["elastic_net"], {}),
        (TWO_CLASSES, ["ridge"], {"continuous": True}),
        (TWO_CLASSES, ["lda"], {"features": FEATURE_SETS}),
    ],
)
def test_terms_times_coefficients_equal_the_scores(tmp_path, sizes, classifiers, data):
    is_regression, otsu = "continuous" in data, {"threshold": "otsu"} if "harmonize" in data else {}
    table, new_subjects = (make_table(sizes, is_regression, seed) for seed in (0, 1))
    model, path = train_model(
        tmp_path,
        table,
        classifiers,
        LINEAR_EMBEDDINGS,
        FAST_EVALUATION | otsu,
        site="centre",
        **data,
    )
    terms = model.terms(new_subjects)
    assert any(name.endswith("genotype=e4") for name in terms)
    expected = (
        model.predict(new_subjects) if is_regression else model.decision_function(new_subjects)
    )
    actual = terms.to_numpy() @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(actual.squeeze(), expected, atol=1e-9)
    scored = model.score_table(new_subjects)
    for output, rows in read_table(path).groupby("output"):
        intercept, *slopes = rows["coefficient"]
        np.testing.assert_allclose(terms @ slopes + intercept, scored[output], atol=1e-9)


def test_uncorrected_coefficients_are_in_the_table_units(tmp_path):
    table, new_subjects = (
        make_table(TWO_CLASSES, True, seed).drop(3).filter(regex="^(m|dx|id|sub)")
        for seed in (0, 1)
    )
    for frame in (table, new_subjects):
        frame["m1"] = 1000 * frame["m1"] + 5000
    model, _ = train_model(tmp_path, table, ["ridge"], continuous=True)
    assert list(model.term_names_) == list(model.feature_names_in_)
    reference = LinearRegression().fit(new_subjects[model.term_names_], model.predict(new_subjects))
    np.testing.assert_allclose(model.coef_, reference.coef_, rtol=1e-6)
    assert model.intercept_ == pytest.approx(reference.intercept_)
    assert pd.Series(model.coef_, model.term_names_)["m1"] == pytest.approx(0.004, rel=0.25)


def test_nonlinear_model_has_no_coefficients_and_leaves_no_stale_file(tmp_path):
    table = make_table(TWO_CLASSES, False)
    _, path = train_model(tmp_path / "linear", table, ["lda"])
    model, _ = train_model(tmp_path / "nonlinear", table, ["lda"], {"normal_scores": {}})
    assert not hasattr(model, "coef_")
    assert path.exists()
    model.model.write(path.parent)
    assert not path.exists()
