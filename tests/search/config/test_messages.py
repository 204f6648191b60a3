"""Suggested flags survive a shell, exist for the command, and resolve their error."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from search import Study, StudyError, check, load_model
from search.cli import _build_parser, _load_study, main
from search.config.messages import format_flag
from tests.search.api.test_initialization import generate_cohort
from tests.studies import run_in_process


def split_in_shell(flags):
    """Return the arguments that a POSIX shell passes for `flags`."""
    return subprocess.check_output(f"printf '%s\\0' {flags}", shell=True, text=True).split("\0")[
        :-1
    ]


def check_arguments(arguments):
    return check(_load_study(_build_parser().parse_args(["check", *arguments])), quiet=True)


@pytest.mark.parametrize("text", ["a b", "it's", '"', "$HOME", "a;b", "*", "<5", "-4", "-a b", "-"])
def test_a_value_reaches_the_parser_unchanged(text):
    flags = f"{format_flag('positive', text)} {format_flag('not_missing', ['x', text, 'y'])}"
    arguments = vars(_build_parser().parse_args(["check", "a.csv", *split_in_shell(flags)]))
    assert (arguments["positive"], arguments["data.not_missing"]) == (text, ["x", text, "y"])


def set_cells(table, rows, value):
    return table.assign(
        **{"left m3": table["m3"].astype(object).mask(table.index.isin(rows), value)}
    )


DOUBTFUL_TABLES = {
    "positive class": lambda table: table.replace({"dx": {"CN": "-ve (it's)", "AD": "$high a"}}),
    "text cells": lambda table: set_cells(table, [3, 4], pd.Series({3: "- not done", 4: "#REF!"})),
    "repeated value": lambda table: set_cells(table, range(0, 60, 9), 32767),
    "mixed units": lambda table: set_cells(table, range(10), table["m3"] / 1000),
    "leakage": lambda table: table.assign(**{"Bob's call": table["m0"] + 99 * (table.dx == "AD")}),
    "label type": lambda table: table.assign(dx=np.arange(60) % 8 * 3 + 2),
    "id stem": lambda _: generate_cohort(30, 2).assign(
        id=lambda table: table["id"] + np.tile(["_1", "_2"], 30)
    ),
}


@pytest.mark.parametrize("doubt", DOUBTFUL_TABLES)
def test_each_suggestion_resolves_its_error_and_keeps_the_study_files_entries(doubt, tmp_path):
    table = DOUBTFUL_TABLES[doubt](generate_cohort())
    table["m5"] = table["m5"].mask(table.index == 7, 51.5)
    table.assign(MMSE=np.arange(60) % 7 + 23).to_csv(tmp_path / "cohort.csv", index=False)
    path = tmp_path / "study.yaml"
    path.write_text(
        "data: {tables: cohort.csv, label: dx, exclude: [m6], include: [MMSE], missing: [m5=51.5]}"
    )
    with pytest.raises(StudyError) as raised:
        check(path, quiet=True)
    assert raised.value.suggestions
    for suggestion in raised.value.suggestions:
        flags = format_flag(suggestion.option, suggestion.value)
        assert flags in str(raised.value)
        cohort = check_arguments([str(path), *split_in_shell(flags)]).cohort
        assert "m6" not in cohort.table and "MMSE" in cohort.feature_sets["all"]
        assert cohort.table["m5"].isna().sum() == 1


def test_every_flag_in_the_source_exists():
    commands = _build_parser()._subparsers._group_actions[0].choices.values()
    existing = {flag for command in commands for flag in command._option_string_actions}
    source = "".join(map(Path.read_text, (Path(__file__).parents[3] / "search").rglob("*.py")))
    named = set(re.findall(r"` \((--[a-z-]+)", source))
    options = re.findall(r"""(?:Suggestion|format_flag)\(["'](\w+)""", source)
    named |= {f"--{option.replace('_', '-')}" for option in options}
    assert len(named) > 10 and named <= existing


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    table = generate_cohort(classes=("CN", "early MCI", "AD")).assign(sex=np.arange(60) % 2)
    study = Study(
        data={"tables": [table], "label": "dx"},
        tasks=[["CN", "early MCI"], ["CN", "AD"]],
        space={"embeddings": ["none"], "classifiers": ["lda"]},
        evaluation={"outer": 3, "inner": 3, "repeats": 0},
    )
    directory = tmp_path_factory.mktemp("study")
    run_in_process(study, directory)
    return directory


def predict_tables(directory, tables, tmp_path, *flags):
    paths = [str(tmp_path / f"new{index}.csv") for index in range(len(tables))]
    for table, path in zip(tables, paths, strict=True):
        table.to_csv(path, index=False)
    return main(["predict", str(directory), *paths, "--no-mlflow", *flags])


def generate_new_subjects():
    table = generate_cohort(6).drop(columns="dx").assign(sex=1)
    return table.assign(id="N" + table["id"], m0=table["m0"] + 1)


def test_the_suggested_task_can_be_pasted(study_directory, tmp_path, capsys):
    tables = [generate_new_subjects()]
    assert predict_tables(study_directory, tables, tmp_path) == 2
    flags = re.search(r"--task .*?(?= or )", capsys.readouterr().err)[0]
    assert predict_tables(study_directory, tables, tmp_path, *split_in_shell(flags)) == 0


@pytest.mark.parametrize(
    ("build_tables", "expected"),
    [
        (lambda table: [table.assign(sex="M")], "In training, 'sex' was 0 or 1."),
        (lambda table: [table.assign(m1="n.d")], "In training, 'm1' was a number from"),
        (lambda table: [table.assign(m1=-9999)], "probably a code"),
        (lambda table: [table.drop(columns="sex"), pd.DataFrame({"id": ["X1", "X2"], "sex": 1})],
         "ids match"),
    ],
)  # fmt: skip
def test_predict_advises_no_study_option(study_directory, tmp_path, capsys, build_tables, expected):
    tables = build_tables(generate_new_subjects())
    assert predict_tables(study_directory, tables, tmp_path, "--task", "CN vs AD") == 2
    message = capsys.readouterr().err
    assert expected in message
    assert not re.search("--[a-z]|`|study file", message)


def test_a_loaded_model_advises_no_study_option(study_directory):
    model = load_model(study_directory, task="CN vs AD")
    with pytest.raises(StudyError, match="'M', not a finite number") as raised:
        model.predict(generate_new_subjects().assign(sex="M"))
    assert "`" not in str(raised.value)
