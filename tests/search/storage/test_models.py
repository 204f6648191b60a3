"""Damaged or untrusted model files are rejected. The features are synthetic."""

import json
import shutil

import numpy as np
import pytest

from embeddings import landmarks
from search import Study, StudyError
from search.api.classifier import create_estimator
from search.storage.models import ARRAYS_FILE, CARD_FILE, FinalModel
from tests.studies import SMALL_SPACE, generate_table, make_data_options, run_in_process

FAMILIES = ["pca", "lle", "isomap", "kernel", "trees"]
NEW_SUBJECTS = generate_table(seed=1)


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory):
    directory, columns = tmp_path_factory.mktemp("study"), [f"m{index}" for index in range(8)]
    feature_sets = {
        name: {
            "columns": columns,
            "space": {
                "embeddings": {name: SMALL_SPACE["embeddings"].get(name, {})},
                "classifiers": {"lda": {"shrinkage": 0.5}},
            },
        }
        for name in FAMILIES
    }
    evaluation = {"outer": 2, "inner": 3, "repeats": 0, "importance": False, "baseline": False}
    study = Study(
        data=make_data_options(generate_table(effect=2), features=feature_sets),
        evaluation=evaluation,
    )
    searches = run_in_process(study, directory).manifest.searches
    return {search.features: directory / search.model for search in searches}


@pytest.fixture
def model_directory(saved_models, tmp_path):
    return shutil.copytree(saved_models["pca"], tmp_path / "model")


def assert_rejected(model_directory, message="missing or damaged"):
    with pytest.raises(StudyError, match=message):
        FinalModel.read(model_directory)


def test_model_of_a_large_cohort_stores_only_its_landmarks(tmp_path, monkeypatch):
    monkeypatch.setattr(landmarks, "MAX_EXACT_ROWS", 40)
    space = {"embeddings": {"isomap": {"neighbors": 8, "dimensions": 2}}, "classifiers": "lda"}
    evaluation = {"outer": 2, "inner": 3, "repeats": 0, "importance": False, "baseline": False}
    table = generate_table((("CN", 60), ("AD", 60)), effect=2)
    study = Study(data=make_data_options(table), space=space, evaluation=evaluation)
    manifest = run_in_process(study, tmp_path).manifest
    assert any("approximated" in notice for notice in manifest.notices)
    (branch,) = FinalModel.read(tmp_path / manifest.searches[0].model).parts[0].pipeline.branches
    assert branch.embedding.projection.geodesics.shape == (40, 10)


@pytest.mark.parametrize("name", [CARD_FILE, ARRAYS_FILE])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: b"[]",
        lambda content: b"[" * 10**5,
    ],
)
def test_damaged_file_is_rejected(model_directory, name, damage):
    (model_directory / name).write_bytes(damage((model_directory / name).read_bytes()))
    assert_rejected(model_directory)
    (model_directory / name).unlink()
    assert_rejected(model_directory)


def test_later_format_is_reported_before_other_keys_are_read(model_directory):
    (model_directory / CARD_FILE).write_text(json.dumps({"format_version": 4, "another": "shape"}))
    assert_rejected(model_directory, "later neurofold")


@pytest.mark.parametrize(
    "change",
    [
        {"target_type": "regression"},
        {"target_type": "unknown"},
        {"classes": []},
        {"classes": ["a", "b", "c"]},
        {"layout": {"features": ["m0"], "levels": {}}},
    ],
)
def test_card_of_another_model_is_rejected(model_directory, change):
    (model_directory / CARD_FILE).write_text(
        json.dumps(json.loads((model_directory / CARD_FILE).read_text()) | change)
    )
    assert_rejected(model_directory)


@pytest.mark.parametrize(
    "change",
    [
        {"extra": np.array([{}], dtype=object)},
        {"parts.0.pipeline.branches.0.placement.projection": "os.system"},
        {"parts.0.pipeline.branches.0.heads.0.scorer": "Identity"},
        {"parts": 10**15},
        {"calibration": np.nan},
        {"offset": "0"},
    ],
)
def test_pickles_unknown_types_and_invalid_values_are_rejected(model_directory, change):
    np.savez(model_directory / ARRAYS_FILE, **dict(np.load(model_directory / ARRAYS_FILE)) | change)
    assert_rejected(model_directory)


def test_compressed_archive_is_rejected(model_directory):
    np.savez_compressed(
        model_directory / ARRAYS_FILE,
        **np.load(model_directory / ARRAYS_FILE),
        extra=np.zeros(10**6),
    )
    assert_rejected(model_directory)


@pytest.mark.parametrize("family", FAMILIES)
def test_truncated_or_out_of_range_array_is_rejected(saved_models, tmp_path, family):
    model_directory = shutil.copytree(saved_models[family], tmp_path / "model")
    arrays = dict(np.load(model_directory / ARRAYS_FILE))
    assert len(
        create_estimator(FinalModel.read(model_directory), None).predict(NEW_SUBJECTS)
    ) == len(NEW_SUBJECTS)
    accepted = []
    for name, array in arrays.items():
        changes = []
        # A forest with fewer roots is still valid.
        if array.ndim and len(array) > 1 and not name.endswith(".roots"):
            changes.append(array[:-1])
        if ".branches." in name and array.dtype.kind == "f":
            changes.append(array * np.nan)
        if name.endswith(("n_neighbors", "roots", "child", "feature")):
            changes += [array + 10**6, array - 10**6]
        for changed in changes:
            np.savez(model_directory / ARRAYS_FILE, **arrays | {name: changed})
            try:
                FinalModel.read(model_directory)
            except StudyError:
                continue
            accepted.append(name)
    unused = ("placement.center", "placement.spread") if family == "trees" else ()
    assert [name for name in accepted if not name.endswith(unused)] == []
