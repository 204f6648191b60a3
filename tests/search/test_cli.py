"""End-to-end tests of the command, with real Ray and MLflow, in a user's working directory."""

import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pandas as pd
import psutil
import pytest
from ruamel.yaml import YAML

from search import load_results
from search.cli import main
from search.config.study import read_study
from tests.processes import filter_by_command, is_alive, wait_until
from tests.studies import SMALL_SPACE, generate_table, run_in_process

COMMAND = [str(Path(sys.executable).with_name("neurofold"))]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}


def write_study(directory, table, **sections):
    table.to_csv(directory / "cohort.csv", index=False)
    study = {"data": {"tables": ["cohort.csv"], "label": "dx"}, "space": SMALL_SPACE} | sections
    YAML().dump(study, directory / "study.yaml")


def run_command(directory, *arguments, **environment):
    return subprocess.run(
        [*COMMAND, *arguments],
        cwd=directory,
        env=ENVIRONMENT | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


def count_runs(directory):
    with closing(sqlite3.connect(directory / "mlflow.db")) as store:
        return store.execute("select count(*) from runs").fetchone()[0]


def interrupt_run(directory, arguments, signal_number):
    """Signal a run once it has stored a trial, and assert that all its processes exit."""
    n_before = len(list(directory.glob("out/units/*/*.npz")))
    process = subprocess.Popen(
        [*COMMAND, *arguments], cwd=directory, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True
    )
    while len(list(directory.glob("out/units/*/*.npz"))) <= n_before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    descendants = psutil.Process(process.pid).children(recursive=True)
    assert filter_by_command(descendants, "raylet/raylet")
    process.send_signal(signal_number)
    _, stderr = process.communicate(timeout=60)
    wait_until(lambda: not any(map(is_alive, descendants)), "its processes to exit", timeout=20)
    return process.returncode, stderr


def test_interrupted_study_resumes_to_identical_results(tmp_path):
    write_study(tmp_path, generate_table((("CN", 40), ("AD", 32)), n_features=20))
    for name in ("search", "trials", "embeddings"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    expected = run_in_process(read_study(tmp_path / "study.yaml"), tmp_path / "expected")
    arguments = ["run", "study.yaml", "--out", "out"]

    code, stderr = interrupt_run(tmp_path, [*arguments, "--workers", "1"], signal.SIGINT)
    assert (code, "Traceback" in stderr) == (130, False)
    interrupt_run(tmp_path, [*arguments, "--workers", "1"], signal.SIGKILL)
    truncated, *intact = tmp_path.glob("out/units/*/*.npz")
    truncated.write_bytes(truncated.read_bytes()[:-40])
    (tmp_path / "out/manifest.json").write_text("{")

    completed = run_command(tmp_path, *arguments, "--workers", "2")
    assert completed.returncode == 0
    (notice,) = completed.stderr.splitlines()
    assert "kept in backups/manifest-" in notice
    for text in ("positive class: AD", "outer leave-one-subject-out", "Resuming"):
        assert text in completed.stdout
    table = completed.stdout[completed.stdout.index("95% interval") :].splitlines()
    assert [line.split()[0] for line in table[1:3]] == ["ensemble", "search"]
    for name in ("results", "predictions", "candidates", "comparisons", "importance"):
        actual = (tmp_path / "out" / f"{name}.csv").read_bytes()
        assert actual == (expected.folder / f"{name}.csv").read_bytes()
    trials = load_results(tmp_path / "out").trials
    assert trials["units"].sum() == expected.trials["units"].sum()
    lle = trials.query("family == 'lle'")
    assert lle["inner_auc"].between(0.5, 1).all()
    assert lle["split"].str.contains("nested").any()
    assert lle["neighbors"].astype(str).str.contains("10").any()
    assert all(path.exists() for path in intact)
    assert (tmp_path / "out/report.html").exists()

    n_runs = count_runs(tmp_path)
    assert n_runs > 1 + 22 + 10
    rerun = run_command(tmp_path, "run", "out/study.yaml")
    assert "Already logged" in rerun.stdout
    assert count_runs(tmp_path) == n_runs
    pd.testing.assert_frame_equal(load_results(tmp_path / "out").trials, trials)

    write_study(tmp_path, generate_table((("CN", 40), ("AD", 32)), n_features=20, seed=1))
    other = run_command(tmp_path, *arguments)
    assert other.returncode == 2
    assert "holds a study of other data" in other.stderr


def test_study_finishes_without_its_mlflow_server_and_is_logged_later(tmp_path):
    space = {"embeddings": ["none"], "classifiers": ["lda"]}
    write_study(tmp_path, generate_table(), space=space, evaluation={"repeats": 2})
    run_in_process(read_study(tmp_path / "study.yaml"), tmp_path / "out")
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{unconnected.getsockname()[1]}"
        completed = run_command(
            tmp_path, "run", "study.yaml", "--out", "out", MLFLOW_TRACKING_URI=uri
        )
    assert completed.returncode == 0
    assert "is not logged to MLflow" in completed.stderr
    assert run_command(tmp_path, "ui", "--log-only", "out").returncode == 0
    assert count_runs(tmp_path) > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cohort.csv"], "--label"),
        (["cohort.csv", "--label", "dz"], "dz"),
        (["absent.csv", "--label", "dx"], "absent.csv"),
        (["study.yaml", "cohort.csv"], "one study file"),
        (["study.yaml", "--workers", "0"], "at least 1"),
        (["study.yaml", "--outer", "lo"], "Did you mean 'loo'"),
    ],
)
def test_invalid_arguments_print_one_error_and_create_no_files(
    tmp_path, monkeypatch, capsys, arguments, message
):
    write_study(tmp_path, generate_table())
    monkeypatch.chdir(tmp_path)
    assert main(["run", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path.name for path in tmp_path.iterdir()} == {"cohort.csv", "study.yaml"}


def test_continuous_flag_resolves_an_ambiguous_label(tmp_path, monkeypatch, capsys):
    table = generate_table([(5 * index, 6) for index in range(8)], effect=0)
    table.to_csv(tmp_path / "a.csv", index=False)
    monkeypatch.chdir(tmp_path)
    command = ["check", "a.csv", "--label", "dx", "--outer", "3"]
    assert main(command) == 2
    for flag, task in (("--continuous", "Task dx: regression"), ("--no-continuous", "Task 0 vs 5")):
        assert main([*command, flag]) == 0
        assert task in capsys.readouterr().out


def test_log_only_requires_a_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["ui", "--log-only"]) == 2
    assert "requires a study directory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "forbidden"),
    [
        (["--help"], {"ray", "mlflow", "sklearn", "pandas"}),
        (["check", "study.yaml"], {"ray", "mlflow", "matplotlib"}),
    ],
)
def test_fast_commands_avoid_heavy_imports(tmp_path, arguments, forbidden):
    write_study(tmp_path, generate_table())
    completed = run_command(tmp_path, *arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = {
        line.rpartition("|")[2].strip().partition(".")[0] for line in completed.stderr.splitlines()
    }
    assert completed.returncode == 0
    assert "search" in imported
    assert not imported & forbidden
