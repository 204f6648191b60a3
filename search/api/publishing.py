"""Publish a finished study: its terminal summary, its report and its MLflow runs."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from search.storage.results import Results
from search.terminal import Terminal
from search.tracking import LoggedRun, TrackedValidation, Tracker, TrackingError, serve_ui


@contextmanager
def open_publisher(terminal: Terminal, mlflow: bool) -> Iterator[Callable[[Results], None]]:
    """Yield a function that publishes results. MLflow loads in the background meanwhile."""
    with Tracker() if mlflow else nullcontext() as tracker:
        yield partial(_publish_results, tracker=tracker, terminal=terminal)


def _publish_results(results: Results, tracker: Tracker | None, terminal: Terminal) -> None:
    from search.report import write_report

    terminal.show_results(results)
    write_report(results)
    directory = results.folder
    terminal.print_line(f"\nStudy directory: {directory}\nReport: {directory / 'report.html'}")
    if tracker is None:
        return
    try:
        terminal.print_line(f"{_describe_run(tracker.log_study(results))} Open it: neurofold ui")
    except TrackingError as error:
        terminal.print_warning(
            f"The study is finished, but is not logged to MLflow. {error}\n"
            f"Log it later with: neurofold ui --log-only {shlex.quote(str(directory))}"
        )


def log_directories(directories: Sequence[Path]) -> None:
    terminal = Terminal()
    with Tracker() as tracker:
        for directory in directories:
            terminal.print_line(f"{directory}: {_describe_run(tracker.log_study(directory))}")


def log_validation(tracker: Tracker, directory: Path, validation: TrackedValidation) -> str:
    """Log an external validation, and return a message that reports success or the error."""
    try:
        return _describe_run(tracker.log_validation(directory, validation))
    except TrackingError as error:
        return f"The validation is not logged to MLflow; run this again to log it. {error}"


def open_ui(directories: Sequence[Path], port: int | None, open_browser: bool) -> None:
    serve_ui(directories, port, open_browser, lambda url: Terminal().print_line(f"MLflow: {url}"))


def _describe_run(run: LoggedRun) -> str:
    message = f"{'Already logged' if run.already_logged else 'Logged'} to MLflow at {run.store_uri}"
    return message + (", without subject-level data." if run.subjects_withheld else ".")
