"""No command loses content from a study directory, and an unchanged rerun copies nothing."""

import itertools
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from search import Study, StudyError, load_results, predict
from search.analysis import output
from search.config.study import read_study
from search.report import write_report
from search.storage.files import write_file
from search.storage.results import read_validations
from search.storage.transaction import open_transaction
from tests.studies import generate_table, make_data_options, run_in_process

TABLE = generate_table()
NEW_SUBJECTS = generate_table(seed=1).assign(
    id=lambda table: "new" + table["id"], subject=lambda table: "new" + table["subject"]
)
OPTIONS = {
    "data": make_data_options(TABLE),
    "space": {"embeddings": ["none"], "classifiers": ["lda"]},
    "evaluation": {"outer": 3, "inner": 3, "repeats": 2},
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return run_in_process(Study(**OPTIONS), tmp_path_factory.mktemp("original") / "study")


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original.folder, tmp_path / "study")


def read_files(directory, pattern="**/*"):
    paths = filter(Path.is_file, directory.glob(pattern))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def commit_files(directory, contents, derived=True):
    """Write each of `contents` by name, or delete the file if its content is None."""
    with open_transaction(directory) as transaction:
        for name, content in contents.items():
            path = transaction.stage(name, derived=derived)
            if content is not None:
                write_file(path, content)


def interrupt_at_move(monkeypatch, move_index):
    counter, move = itertools.count(), shutil.move

    def move_or_interrupt(source, destination):
        if next(counter) == move_index:
            raise KeyboardInterrupt
        return move(source, destination)

    monkeypatch.setattr(shutil, "move", move_or_interrupt)


def test_predict_backs_up_only_the_edited_figure(directory, caplog):
    write_report(load_results(directory))
    (directory / "figures/summary.svg").write_text("edited")
    predict(directory, NEW_SUBJECTS, mlflow=False)
    ((name, content),) = read_files(directory, "backups/**/*").items()
    assert content == b"edited"
    assert name in caplog.text
    assert "External validation" in (directory / "report.html").read_text()


def test_user_files_stay_and_are_not_read_as_results(directory):
    (unit_directory,) = directory.glob("units/*/")
    names = ["regions.csv", "notes.txt", ".notes.partial", "units/mine/a.npz"]
    names += [f"units/{unit_directory.name}/a.npz", "models/1-CN-vs-AD-all/notes.txt"]
    for name in names:
        write_file(directory / name, "region\nmine\n")
    assert load_results(directory).regions.empty
    renamed = make_data_options(TABLE, features={"renamed": ["m*"]})
    for options in (OPTIONS, OPTIONS | {"data": renamed}):
        assert run_in_process(Study(**options), directory).regions.empty
        assert {(directory / name).read_text() for name in names} == {"region\nmine\n"}
    assert len(list(directory.glob("models/*/model.json"))) == 1


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("checksums", ["intact", "missing", "truncated"])
def test_rerun_keeps_every_edited_file(directory, caplog, checksums, seed):
    names = [name for name in read_files(directory) if not name.startswith((".", "units", "che"))]
    for name in names:
        with (directory / name).open("ab") as file:
            file.write(b"\n")
    edited = {name: (directory / name).read_bytes() for name in names}
    if checksums == "missing":
        (directory / "checksums.json").unlink()
    elif checksums == "truncated":
        (directory / "checksums.json").write_text('{"results')
    run_in_process(Study(**OPTIONS, seed=seed), directory)
    files = read_files(directory)
    assert [name for name in names if edited[name] not in files.values()] == []
    assert seed or "backups/results-" in " ".join(files)
    assert seed or "kept in backups/" in caplog.text
    paths = [directory, *directory.rglob("*")]
    copies = [path for path in paths if {"backups", "earlier"} & set(path.parts)]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in copies} == {0}
    assert str(directory).encode() not in files["checksums.json"]


@pytest.mark.parametrize("classifiers", [["lda"], {"custom": LogisticRegression()}])
def test_unchanged_rerun_copies_nothing_and_keeps_validations(tmp_path, classifiers, monkeypatch):
    monkeypatch.setattr("search.report.write_report", lambda results: None)  # for speed
    study = Study(**OPTIONS | {"space": {"embeddings": ["none"], "classifiers": classifiers}})
    run_in_process(study, tmp_path)
    predict(tmp_path, NEW_SUBJECTS, mlflow=False)
    before = read_files(tmp_path)
    manifest = run_in_process(study, tmp_path).manifest
    assert len(read_validations(tmp_path, manifest)) == 1
    predict(tmp_path, NEW_SUBJECTS, mlflow=False)
    assert read_files(tmp_path) == before


def test_rerun_from_the_stored_study_copies_nothing(tmp_path):
    TABLE.to_csv(tmp_path / "cohort.csv", index=False)
    directory = tmp_path / "study"
    run_in_process(
        Study(**OPTIONS | {"data": make_data_options(tmp_path / "cohort.csv")}), directory
    )
    before = read_files(directory)
    run_in_process(read_study(directory / "study.yaml"), directory)
    assert read_files(directory).keys() == before.keys()


def test_result_that_changes_with_equal_digests_is_backed_up(directory, monkeypatch):
    before, build_tables = (directory / "results.csv").read_bytes(), output._build_tables

    def build_other_tables(*arguments):
        tables = build_tables(*arguments)
        return tables | {"results": tables["results"].assign(auc=0.5)}

    monkeypatch.setattr(output, "_build_tables", build_other_tables)
    run_in_process(Study(**OPTIONS), directory)
    assert list(read_files(directory, "backups/**/*").values()) == [before]


def test_report_of_a_directory_without_checksums_is_backed_up_once(tmp_path):
    fixture = Path(__file__).with_name("format_1") / "study"
    directory = shutil.copytree(fixture, tmp_path / "study")
    for name in ("report.html", "figures/mine.png"):
        write_file(directory / name, name)
    for content in ("new", "newer"):
        commit_files(directory, {"report.html": content})
    assert list(read_files(directory, "backups/**/*").values()) == [b"report.html"]
    assert (directory / "figures/mine.png").exists()


def test_interrupted_archive_is_neither_repeated_nor_overwritten(original, tmp_path):
    # The moves are those of the archive, the table, study.yaml, the manifest and the first results.
    for move_index in (0, 3, 5):
        directory = shutil.copytree(original.folder, tmp_path / str(move_index))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_at_move(patch, move_index)
            run_in_process(Study(**OPTIONS, seed=1), directory)
        manifest = run_in_process(Study(**OPTIONS, seed=1), directory).manifest
        assert [(r.folder, r.changed) for r in manifest.revisions] == [("earlier/1", ("seed",))]
        assert read_files(directory / "earlier/1", "[!.]*") == read_files(original.folder, "[!.]*")
        assert not (directory / "backups").exists()


def test_lost_manifest_keeps_archives_and_notices_of_changes(directory):
    for seed in (1, 2, 3):
        run_in_process(Study(**OPTIONS, seed=seed), directory)
    shutil.rmtree(directory / "earlier/1")
    archived = read_files(directory / "earlier")
    (directory / "manifest.json").write_text("{")
    manifest = run_in_process(Study(**OPTIONS, seed=3), directory).manifest
    assert archived.items() < read_files(directory / "earlier").items()
    assert [revision.changed for revision in manifest.revisions[:3]] == [("seed",)] * 3
    assert manifest.revisions[3].folder == "earlier/4"


def test_upgraded_package_archives_the_result(directory, original, monkeypatch):
    monkeypatch.setattr(output, "version", lambda name: "99")
    run_in_process(Study(**OPTIONS), directory)
    archived = load_results(directory / "earlier/1")
    assert archived.manifest.versions == original.manifest.versions
    pd.testing.assert_frame_equal(archived.results, original.results)


@pytest.mark.parametrize("move_index", range(4))
def test_interrupted_commit_backs_up_the_edit_alone(tmp_path, move_index):
    commit_files(tmp_path, dict.fromkeys("abc", "first"))
    (tmp_path / "b").write_text("edited")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_move(patch, move_index)
        commit_files(tmp_path, dict.fromkeys("abc", "second"))
    commit_files(tmp_path, dict.fromkeys("abc", "third"))
    assert list(read_files(tmp_path, "backups/*").values()) == [b"edited"]


def test_deleted_edit_and_edited_backup_are_kept(tmp_path):
    for _ in range(2):
        commit_files(tmp_path, {"a.svg": "ours"})
        (tmp_path / "a.svg").write_text("edited")
        commit_files(tmp_path, {"a.svg": None})
        assert not (tmp_path / "a.svg").exists()
        (backup,) = (path for path in tmp_path.glob("backups/*") if path.read_text() == "edited")
        backup.write_text("edited again")
    assert len(read_files(tmp_path, "backups/*")) == 2


def test_file_is_not_replaced_if_its_backup_fails(tmp_path):
    (tmp_path / "a").write_text("mine")
    (tmp_path / "backups").write_text("not a directory")
    with pytest.raises(StudyError, match="Cannot write"):
        commit_files(tmp_path, {"a": "ours"})
    assert (tmp_path / "a").read_text() == "mine"


def test_concurrent_transactions_record_every_file(tmp_path):
    names = list("abcd")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: commit_files(tmp_path, {name: "first"}), names))
    commit_files(tmp_path, dict.fromkeys(names, "second"))
    assert not (tmp_path / "backups").exists()
