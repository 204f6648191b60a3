"""The MLflow model on synthetic tables whose columns the reader decodes or renames."""

import shutil

import numpy as np
import pandas as pd
import pytest

from search import Study, load_model, load_results, predict
from search.tracking.content import build_study_runs
from tests.studies import generate_table, run_in_process

DIALECTS = {
    "ADNIMERGE": (
        ["Hippocampus", "Entorhinal", "Fusiform"],
        {"VISCODE": "bl", "DX_bl": ["LMCI", None] * 18, "COLPROT": "ADNI1"},
    ),
    "UCSF": (["ST29SV", "ST88SV", "ST12SV"], {"VISCODE": "bl"}),
    "spelled out": (["Left-Hippocampus VOLUME", "right hippocampus", " Left  Amygdala"], {}),
    "ENIGMA": (["Lhippo", "Rhippo", "Lamyg"], {}),
}


@pytest.mark.parametrize(
    ("dialect", "train_with_markers", "missing_code"),
    [
        ("ADNIMERGE", True, -4),
        ("ADNIMERGE", False, -4),
        ("ADNIMERGE", False, -1),
        ("UCSF", True, -4),
        ("ENIGMA", True, np.nan),
        ("spelled out", True, np.nan),
    ],
)
def test_model_reads_tables_like_predict(tmp_path, dialect, train_with_markers, missing_code):
    from mlflow import pyfunc

    from search.tracking.writers import save_mlflow_model

    names, markers = DIALECTS[dialect]
    generated = generate_table(n_features=3)
    table = (3500 + 300 * generated[["m0", "m1", "m2"]]).set_axis(names, axis=1)
    table = table.assign(RID=100 + table.index, group=generated["dx"], **markers)
    training = table if train_with_markers else table.drop(columns=list(markers))
    study = Study(
        data={"tables": [training], "label": "group", "id": "RID"},
        space={"embeddings": ["none"], "classifiers": ["lda"]},
        evaluation={"outer": 3, "inner": 3, "repeats": 0, "importance": False},
    )
    results = run_in_process(study, tmp_path / "study")
    save_mlflow_model(build_study_runs(results).parent.models[0].content, tmp_path / "model")

    new_table, with_missing = table.drop(columns="group"), table.drop(columns="group")
    new_table.loc[2, names[0]], with_missing.loc[2, names[0]] = missing_code, np.nan
    scored = pyfunc.load_model(str(tmp_path / "model")).predict(new_table)
    pd.testing.assert_frame_equal(scored, load_model(results.folder).score_table(with_missing))
    expected = predict(results.folder, new_table, mlflow=False).predictions
    np.testing.assert_array_equal(scored["score"], expected["score"])


def test_combined_regression_model_matches_its_signature(regression_study, cohort, tmp_path):
    from mlflow import pyfunc

    from search.tracking.writers import save_mlflow_model

    save_mlflow_model(
        build_study_runs(regression_study).parent.models[0].content, tmp_path / "model"
    )
    model, new_table = pyfunc.load_model(str(tmp_path / "model")), cohort.assign(dx=cohort["m0"])
    scored = model.predict(new_table)
    pd.testing.assert_frame_equal(
        scored, load_model(regression_study.folder).score_table(new_table)
    )
    assert scored["gap"].notna().all()
    assert model.metadata.get_output_schema().input_names() == list(scored)
    inputs = model.metadata.get_input_schema().required_input_names()
    assert sorted(inputs) == ["m0", "m2", "m3", "m4", "m5"]


def test_signature_does_not_depend_on_the_input_tables(regression_study, tmp_path):
    directory = shutil.copytree(regression_study.folder, tmp_path / "study")
    shutil.rmtree(directory / "tables")
    original, without_tables = (
        build_study_runs(results).parent.models[0].content.inputs
        for results in (regression_study, load_results(directory))
    )
    assert without_tables == original != {}
