"""The `neurofold` command. Each command imports its dependencies, so `--help` is fast."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from search.config.messages import StudyError
from search.execution import TrialError

if TYPE_CHECKING:
    from search.config.study import Study


def _parse_number_or_name(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


_LIST_ARGUMENT: dict[str, Any] = {"nargs": "+", "action": "extend"}
_BOOLEAN_FLAG: dict[str, Any] = {"action": "store_true", "default": None}
# Each flag sets the study file's option of the same name.
STUDY_FLAGS: dict[str, dict[str, Any]] = {
    "data.label": {"help": "the column to predict"},
    "data.continuous": {
        "help": "regression: the label is a number, such as age, and not a class code",
        "action": argparse.BooleanOptionalAction,
    },
    "positive": {"help": "the positive class of a binary task"},
    "data.id": {"help": "the columns that identify a row, or COLUMN=PATTERN", **_LIST_ARGUMENT},
    "data.subject": {"help": "the column that identifies the subject, or COLUMN=PATTERN"},
    "data.features": {
        "help": "volumes, thickness, both, or columns and patterns",
        **_LIST_ARGUMENT,
    },
    "data.include": {
        "help": "columns to use as features, in addition to the defaults",
        **_LIST_ARGUMENT,
    },
    "data.exclude": {"help": "columns that are never features", **_LIST_ARGUMENT},
    "data.missing": {"help": "codes for missing values, as -9 or COLUMN=99", **_LIST_ARGUMENT},
    "data.not_missing": {"help": "values that are not codes, as COLUMN=99", **_LIST_ARGUMENT},
    "data.site": {"help": "the column that identifies the site"},
    "data.harmonize": {
        "help": "remove site effects with ComBat, inside each fold",
        **_BOOLEAN_FLAG,
    },
    "data.confounds": {"help": "columns to regress out, inside each fold", **_LIST_ARGUMENT},
    "data.head_size": {"help": "correct volumes for head size", "nargs": "?", "const": True},
    "evaluation.outer": {"help": "loo, site or a number of folds", "type": _parse_number_or_name},
    "evaluation.new_sites": {"help": "a held-out site's shift comes from: controls, all or as_is"},
    "evaluation.inner": {"help": "loo or a number of folds", "type": _parse_number_or_name},
    "evaluation.repeats": {"help": "train/test repeats (default: 10)", "type": int},
    "evaluation.refit": {"help": "what inner folds refit: classifier (default) or all"},
    "evaluation.permutations": {"help": "number of label permutations", "type": int},
    "evaluation.model": {"help": "model to save: ensemble (default), or search (best candidate)"},
    "seed": {"help": "default: 0", "type": int},
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return the exit status."""
    arguments = _build_parser().parse_args(argv)
    # Garbage collection during imports and at exit would take a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        arguments.handler(arguments)
    except StudyError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except TrialError as error:
        print(
            f"{error}\nError: a trial failed (see above). Finished work is kept.", file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        print("\nStopped. Finished work is kept: run the same command to resume.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="neurofold",
        description="Test by nested cross-validation if manifold learning improves prediction.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, handler: Any, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler=handler)
        return command

    demo = add_command("demo", _handle_demo, "run a study on a synthetic cohort in ADNI's format")
    init = add_command(
        "init", _handle_init, "write a commented study file that states what was inferred"
    )
    check = add_command(
        "check", _handle_check, "show what was read, what will run and how long it will take"
    )
    run = add_command("run", _handle_run, "run a study, or resume an interrupted one")
    ui = add_command("ui", _handle_ui, "log study directories to MLflow, then open its UI")
    predict = add_command(
        "predict", _handle_predict, "score new subjects with a study's final model"
    )

    demo.add_argument("--out", type=Path, metavar="DIR", help="default: neurofold-demo")
    demo.add_argument(
        "--subtypes", action="store_true", help="a cohort in which LLE has a real gain"
    )
    for command in (init, check, run):
        command.add_argument(
            "study", nargs="+", type=Path, metavar="STUDY", help="a YAML file, or tables to join"
        )
        for option, settings in STUDY_FLAGS.items():
            name = option.rpartition(".")[2]
            if settings.get("action") in (None, "extend"):
                settings = {"metavar": name.upper()} | settings
            command.add_argument(f"--{name.replace('_', '-')}", dest=option, **settings)
    init.add_argument(
        "--out", type=Path, default=Path("study.yaml"), metavar="YAML", help="default: study.yaml"
    )
    run.add_argument("--out", type=Path, metavar="DIR", help="default: under neurofold-results")
    run.add_argument("--address", help="join this Ray cluster: auto, or HOST:PORT")
    for command in (demo, check, run):
        command.add_argument("--workers", type=int, metavar="N", help="default: all cores")

    ui.add_argument("directories", nargs="*", type=Path, metavar="DIR")
    ui.add_argument("--port", type=int, help="default: the first free one from 5000")
    ui.add_argument("--no-browser", action="store_true", help="only print the address")
    ui.add_argument("--log-only", action="store_true", help="log without starting a server")

    predict.add_argument("directory", type=Path, metavar="DIR", help="a finished study directory")
    predict.add_argument("tables", nargs="+", type=Path, metavar="TABLE")
    predict.add_argument("--out", type=Path, metavar="CSV", help="default: print")
    predict.add_argument("--task", help='which model, as in "sMCI vs cMCI"')
    predict.add_argument("--features", help="which feature set; default: the first")
    predict.add_argument(
        "--new-sites",
        choices=("controls", "all", "as_is"),
        help="with harmonize: estimate a new site's shift from controls or all scans, or skip it",
    )
    predict.add_argument(
        "--prevalence",
        metavar="P",
        help="the population that probabilities are for: the positive class's fraction, or each "
        "class's, as in CN=0.7,MCI=0.2,AD=0.1 (default: the training cohort's)",
    )
    predict.add_argument(
        "--trust",
        default=[],
        metavar="TYPE",
        help="allow the model to load these types, which the error message lists",
        **_LIST_ARGUMENT,
    )
    predict.add_argument(
        "--no-validation",
        action="store_true",
        help="only score: compute and store no external validation, even with labels",
    )
    for command in (demo, run, predict):
        command.add_argument("--no-mlflow", action="store_true", help="log nothing to MLflow")
    return parser


def _load_study(arguments: argparse.Namespace) -> Study:
    from search.config.study import STUDY_SUFFIXES, build_study, read_study

    overrides = {key: value for key in STUDY_FLAGS if (value := vars(arguments)[key]) is not None}
    paths: list[Path] = arguments.study
    if not any(path.suffix.lower() in STUDY_SUFFIXES for path in paths):
        if "data.label" not in overrides:
            raise StudyError(
                "--label is required without a study file. Name the column to predict."
            )
        return build_study({"data": {"tables": paths}}, overrides)
    if len(paths) > 1:
        raise StudyError(
            f"Expected one study file or only tables, got {len(paths)} paths. "
            "List the tables in the study file."
        )
    return read_study(paths[0], overrides)


def _handle_demo(arguments: argparse.Namespace) -> None:
    from search.api.demo import run_demo

    run_demo(
        arguments.out
        or Path("neurofold-demo-subtypes" if arguments.subtypes else "neurofold-demo"),
        subtypes=arguments.subtypes,
        workers=arguments.workers,
        mlflow=not arguments.no_mlflow,
    )


def _handle_init(arguments: argparse.Namespace) -> None:
    from search.api.initialization import create_study_file

    create_study_file(_load_study(arguments), arguments.out)


def _handle_check(arguments: argparse.Namespace) -> None:
    from search.api.checking import check

    check(_load_study(arguments), workers=arguments.workers)


def _handle_run(arguments: argparse.Namespace) -> None:
    from search.api.running import run

    run(
        _load_study(arguments),
        arguments.out,
        address=arguments.address,
        workers=arguments.workers,
        mlflow=not arguments.no_mlflow,
    )


def _handle_ui(arguments: argparse.Namespace) -> None:
    from search.api.publishing import log_directories, open_ui

    if arguments.log_only and not arguments.directories:
        raise StudyError("--log-only requires a study directory: neurofold ui --log-only DIR")
    if arguments.log_only:
        log_directories(arguments.directories)
    else:
        open_ui(arguments.directories, arguments.port, open_browser=not arguments.no_browser)


def _handle_predict(arguments: argparse.Namespace) -> None:
    from search.api.prediction import check_output_path, predict, show_prediction

    if arguments.out is not None:
        check_output_path(arguments.out, arguments.tables)
    prediction = predict(
        arguments.directory,
        arguments.tables,
        task=arguments.task,
        features=arguments.features,
        new_sites=arguments.new_sites,
        prevalence=arguments.prevalence,
        validation=not arguments.no_validation,
        trust=arguments.trust,
        mlflow=not arguments.no_mlflow,
    )
    show_prediction(prediction, arguments.out)
