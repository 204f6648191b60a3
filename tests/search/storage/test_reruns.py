"""A rerun in the same directory computes only what is missing, and archives what it replaces."""

import json
import shutil
import stat
from pathlib import Path

import pandas as pd
import pytest

from search import Study, load_model, load_results, runner
from search.analysis.output import write_plan
from search.config.study import read_study
from search.planning.builder import build_plan
from search.storage.results import get_table_names
from tests.studies import generate_table, make_data_options, run_in_process

TABLE = generate_table((("CN", 12), ("MCI", 11), ("AD", 10)), effect=0.5)
LLE = {"neighbors": [6], "dimensions": [2]}
ORIGINAL = {
    "data": make_data_options(TABLE, features={"every": ["m*"]}),
    "tasks": [["CN", "AD"]],
    "space": {"embeddings": {"none": {}, "lle": LLE}, "classifiers": ["lda"]},
    "evaluation": {"outer": 3, "inner": 3, "repeats": 2},
}
N_SPLITS = 3 + 2 + 1


def override_options(section, **options):
    return {section: ORIGINAL[section] | options}


@pytest.fixture
def evaluated_blocks(monkeypatch):
    blocks, evaluate_units = [], runner.evaluate_units

    def record_and_evaluate(problems, units):
        blocks.extend(block for unit in units for block in unit.blocks)
        return evaluate_units(problems, units)

    monkeypatch.setattr(runner, "evaluate_units", record_and_evaluate)
    return blocks


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return run_in_process(Study(**ORIGINAL), tmp_path_factory.mktemp("first") / "study")


@pytest.mark.parametrize(
    ("change", "section", "n_blocks"),
    [
        (
            override_options("space", embeddings={"none": {}, "lle": LLE | {"neighbors": [5, 6]}}),
            "space",
            6,
        ),
        (override_options("space", classifiers=["lda", "svm"]), "space", 2 * N_SPLITS),
        (override_options("space", embeddings=["none"]), "space", 0),
        ({"tasks": [["CN", "MCI"], ["CN", "AD"]]}, "tasks", 2 * N_SPLITS),
        (
            override_options("data", features={"two": ["m0", "m5"], "every": ["m*"]}),
            "feature sets",
            12,
        ),
        (override_options("evaluation", permutations=19), "evaluation", 19 * 3 * 2),
        (override_options("evaluation", repeats=3), "evaluation", 2),
        (override_options("evaluation", margin=0.1), "evaluation", 0),
    ],
)
def test_extended_study_equals_a_fresh_one(
    original, tmp_path, evaluated_blocks, change, section, n_blocks
):
    shutil.copytree(original.folder, tmp_path / "extended")
    extended = run_in_process(Study(**ORIGINAL | change), tmp_path / "extended")
    assert len(evaluated_blocks) == n_blocks
    fresh = run_in_process(Study(**ORIGINAL | change), tmp_path / "fresh")
    for name in set(get_table_names()) - {"trials"}:
        pd.testing.assert_frame_equal(
            getattr(extended, name), getattr(fresh, name), check_exact=True
        )
    models = [
        sorted(path.name for path in results.folder.glob("models/*"))
        for results in (extended, fresh)
    ]
    assert models[0] == models[1]
    assert f"changed after a result had been seen ({section})" in extended.manifest.notices[0]
    assert not fresh.manifest.revisions
    archived = load_results(extended.folder / "earlier/1")
    pd.testing.assert_frame_equal(archived.results, original.results)


def test_unchanged_rerun_computes_and_archives_nothing(original, tmp_path, evaluated_blocks):
    shutil.copytree(original.folder, tmp_path / "rerun")
    rerun = run_in_process(read_study(tmp_path / "rerun/study.yaml"), tmp_path / "rerun")
    assert not evaluated_blocks
    assert not rerun.manifest.revisions


def test_units_of_other_numerics_are_recomputed(original, tmp_path, evaluated_blocks, monkeypatch):
    shutil.copytree(original.folder, tmp_path / "upgraded")
    monkeypatch.setattr("search.storage.directory.get_numerics_version", lambda: "later")
    run_in_process(Study(**ORIGINAL), tmp_path / "upgraded")
    assert len(evaluated_blocks) == 2 * N_SPLITS
    assert [path.name for path in (tmp_path / "upgraded/units").glob("*/")] == ["later"]


def test_new_directory_is_private_to_its_owner(original):
    files = [path for path in original.folder.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (original.folder, *files)} == {0}


@pytest.mark.parametrize("finished", [True, False])
def test_format_1_directory_is_finished_by_recomputing(tmp_path, finished):
    fixture, directory = Path(__file__).with_name("format_1") / "study", tmp_path / "study"
    shutil.copytree(fixture, directory)
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | {"finished": finished}))
    with pytest.raises(ValueError, match="other data"):
        run_in_process(Study(**ORIGINAL), directory)
    rerun, stored = (
        run_in_process(read_study(directory / "study.yaml"), directory),
        load_results(fixture),
    )
    keys = ["task", "features", "method", "evaluation"]
    stored_auc = stored.results.query("method != 'ensemble'").set_index(keys)["auc"]
    recomputed = rerun.results.set_index(keys)["auc"][stored_auc.index]
    # Corrected sets differ from format 1, which imputed a missing value before the correction.
    is_uncorrected = stored_auc.index.get_level_values("features") == "confounds"
    assert is_uncorrected.any()
    pd.testing.assert_series_equal(
        recomputed[is_uncorrected], stored_auc[is_uncorrected], atol=0.03
    )
    fresh = run_in_process(read_study(fixture / "study.yaml"), tmp_path / "fresh")
    pd.testing.assert_frame_equal(rerun.results, fresh.results, check_exact=True)
    assert (directory / "earlier").exists() == finished
    if finished:
        assert "after an upgrade" in rerun.manifest.notices[0]
        assert load_model(directory / "earlier/1", "CN vs AD").model.card.format_version == 1


def test_interrupted_change_hides_no_later_change_and_user_files_are_kept(original, tmp_path):
    directory = shutil.copytree(original.folder, tmp_path / "study")
    shutil.copytree(directory / original.manifest.searches[0].model, directory / "models/my-copy")
    write_plan(
        build_plan(Study(**ORIGINAL | override_options("evaluation", margin=0.1))), directory
    )
    extended = run_in_process(Study(**ORIGINAL, seed=1), directory)
    assert [revision.changed for revision in extended.manifest.revisions] == [("seed",)]
    assert (directory / "models/my-copy/model.json").exists()
    write_plan(build_plan(Study(**ORIGINAL, seed=1)), directory)
    assert load_results(directory).manifest.notices == extended.manifest.notices


def read_result_files(directory):
    paths = [*directory.glob("*.csv"), *directory.glob("models/*/*")]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def edit_manifest(directory, **values):
    path = directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    ("finished", "seed", "changes"), [(True, 0, [()]), (True, 7, [("seed",)]), (False, 0, [])]
)
def test_rerun_of_format_2_archives_a_finished_result(tmp_path, finished, seed, changes):
    fixture = Path(__file__).with_name("format_2") / "quantity"
    directory = shutil.copytree(fixture, tmp_path / "study")
    edit_manifest(directory, finished=finished)
    study = read_study(directory / "study.yaml").model_copy(update={"seed": seed})
    manifest = run_in_process(study, directory).manifest
    assert (manifest.format_version, manifest.target_type) == (3, "regression")
    assert [revision.changed for revision in manifest.revisions] == changes
    expected = read_result_files(fixture) if finished else {}
    assert read_result_files(directory / "earlier/1") == expected


@pytest.mark.parametrize("code_digest", ["numerics", "analysis"])
def test_result_of_other_code_is_archived(original, tmp_path, code_digest):
    directory = shutil.copytree(original.folder, tmp_path / "study")
    edit_manifest(directory, **{code_digest: "other"})
    assert "after an upgrade" in run_in_process(Study(**ORIGINAL), directory).manifest.notices[0]
    assert read_result_files(directory / "earlier/1") == read_result_files(original.folder)


def test_changed_data_option_that_only_affects_tables_is_archived(tmp_path):
    data = make_data_options(TABLE, features={"two": ["m0", "m1"]})
    before = run_in_process(
        Study(**ORIGINAL | {"data": data | {"describe": ["m2", "m3"]}}), tmp_path
    )
    after = run_in_process(Study(**ORIGINAL | {"data": data | {"describe": ["m2"]}}), tmp_path)
    assert after.manifest.result_key == before.manifest.result_key
    assert [revision.changed for revision in after.manifest.revisions] == [("data section",)]
    pd.testing.assert_frame_equal(load_results(tmp_path / "earlier/1").groups, before.groups)
    assert not after.groups.equals(before.groups)


def test_damaged_manifest_loses_no_result(original, tmp_path):
    directory = shutil.copytree(original.folder, tmp_path / "study")
    run_in_process(Study(**ORIGINAL, seed=1), directory)
    second_files = read_result_files(directory)
    (directory / "manifest.json").write_text("{")
    manifest = run_in_process(Study(**ORIGINAL, seed=2), directory).manifest
    assert [revision.folder for revision in manifest.revisions] == ["earlier/1", "earlier/2"]
    assert "manifest was damaged" in manifest.notices[1]
    assert read_result_files(directory / "earlier/1") == read_result_files(original.folder)
    assert read_result_files(directory / "earlier/2") == second_files
