"""Print plans, progress and results. Users' text is never interpreted as markup."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pandas as pd
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table

from search.cohort import format_overview
from search.config.messages import format_count
from search.planning.grids import NO_EMBEDDING
from search.planning.plan import PlannedSearch, StudyPlan
from search.planning.splits import describe_scheme
from search.storage.directory import SearchRecord, describe_revision
from search.storage.results import Results
from search.wording.formatting import METRIC_TITLES, SYNTHETIC_MARK
from search.wording.verdicts import describe_verdicts
from trials.families import FAMILIES

SYNTHETIC_WARNING = f"{SYNTHETIC_MARK}: these figures are no evidence about any disease."
_LOG_INTERVAL_SECONDS = 15


class Terminal:
    """Console output. If `quiet` is set, only warnings are printed."""

    def __init__(self, quiet: bool = False, stderr: bool = False) -> None:
        self._console = Console(
            quiet=quiet, stderr=stderr, markup=False, highlight=False, emoji=False
        )

    def print_line(self, text: str = "", style: str | None = None) -> None:
        self._console.print(_replace_control_characters(text), style=style, soft_wrap=True)

    def print_warning(self, text: str) -> None:
        """Print `text` to standard error, even if the terminal is quiet."""
        print(_replace_control_characters(text), file=sys.stderr)

    def show_cohort(self, plan: StudyPlan, verbose: bool) -> None:
        """Print the cohort's overview and the plan's notices."""
        if plan.cohort.synthetic:
            self.print_line(SYNTHETIC_WARNING, "bold yellow")
        for line in format_overview(plan.cohort, verbose):
            self.print_line(line)
        for notice in plan.notices:
            self.print_line(f"Note: {notice}", "yellow")

    def show_plan(self, plan: StudyPlan, seconds: float | None, n_workers: int | None) -> None:
        """Print each task's splits and searches, and the estimated runtime if it is given."""
        evaluation = plan.study.evaluation
        resampling = f"{evaluation.repeats} train/test repeats"
        if evaluation.permutations:
            resampling += f", {evaluation.permutations} permutations"
        for task in plan.tasks:
            searches = [s for s in plan.searches if s.task is task and not s.paper]
            description = _TARGET_DISPLAYS[plan.target_type].describe_task(searches[0])
            self.print_line(f"Task {task.name}: {description}", "bold")
            outer, inner = describe_scheme(searches[0].outer), describe_scheme(searches[0].inner)
            self.print_line(f"  outer {outer}, inner {inner}, {resampling}")
            for search in searches:
                components = search.component_names or dict.fromkeys(
                    config.family.name for config in search.problem.embeddings if config.searched
                )
                self.print_line(
                    f"  {search.features}: {format_count(len(search.layout.features), 'feature')}, "
                    f"{format_count(search.n_searched, 'candidate')} ({', '.join(components)})"
                )
        if seconds is not None and n_workers is not None:
            workers = format_count(n_workers, "worker")
            self.print_line(f"Estimated time: {format_duration(seconds)} on {workers}")

    @contextmanager
    def track_progress(self, title: str, total: float) -> Iterator[Callable[[float], None]]:
        """Yield a function that advances the progress by some amount of `total`.

        A terminal or notebook shows a progress bar; a log gets a line at intervals.
        """
        is_interactive = self._console.is_terminal or self._console.is_jupyter
        columns = (TextColumn(title), BarColumn(), TaskProgressColumn())
        bar = Progress(
            *columns,
            TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            disable=not is_interactive or self._console.quiet,
            refresh_per_second=2,
        )
        task_id = bar.add_task("starting", total=total)
        completed = first_amount = 0.0
        start_time = last_log_time = time.monotonic()

        def advance_progress(amount: float) -> None:
            nonlocal completed, first_amount, start_time, last_log_time
            now, completed = time.monotonic(), completed + amount
            if not first_amount:  # the rate excludes Ray's start-up time
                first_amount, start_time = completed, now
            if now - start_time < 1 or completed == first_amount:
                bar.update(task_id, completed=completed)
                return
            seconds = (total - completed) * (now - start_time) / (completed - first_amount)
            remaining = f"{format_duration(seconds)} left"
            bar.update(task_id, completed=completed, description=remaining)
            if not is_interactive and now - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = now
                self.print_line(f"{title}: {completed / total:.0%}, {remaining}")

        with bar:
            yield advance_progress

    def show_results(self, results: Results) -> None:
        """Print each task's main nested estimates and its verdicts."""
        nested = results.results.query("evaluation == 'nested'")
        has_several_sets = nested["features"].nunique() > 1
        families = nested["family"]
        if has_several_sets:
            is_shown = nested["blended"] & (families.fillna(NO_EMBEDDING) == NO_EMBEDDING)
        else:
            fixed = [name for name, family in FAMILIES.items() if family.fixed_learners]
            is_shown = families.isna() | (nested["blended"] & ~families.isin(fixed))
        n_families = nested.groupby(["task", "features"])["family"].transform("nunique")
        is_shown &= families.isna() | (n_families > 1)  # a single family's blend is the ensemble
        label_columns = ["features", "method"] if has_several_sets else ["method"]
        for task, rows in nested[is_shown].groupby("task", sort=False):
            searches = [search for search in results.manifest.searches if search.task == task]
            self.print_line(f"\n{task}, nested {describe_scheme(rows['outer'].iloc[0])}", "bold")
            self._console.print(_build_metrics_table(rows, label_columns, searches[0]))
            for search in searches:
                prefix = f"{search.features}: " if has_several_sets else ""
                for sentence in describe_verdicts(results, search):
                    self.print_line(prefix + sentence)
        for revision in results.manifest.revisions:
            self.print_line(f"Note: {describe_revision(revision)}", "yellow")
        if results.manifest.synthetic:
            self.print_line(SYNTHETIC_WARNING, "bold yellow")


def format_duration(seconds: float) -> str:
    """Return a rounded duration in seconds, minutes, hours or days."""
    for unit, unit_seconds, max_count in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 72)):
        if seconds < unit_seconds * max_count:
            return f"{max(seconds, 0) / unit_seconds:.0f} {unit}"
    return f"{seconds / 86400:,.0f} days"


def format_class_sizes(classes: Iterable[str], sizes: Iterable[int]) -> str:
    """Return "20 CN, 16 AD", or "20 of class 1" where a name could be read as part of a count."""
    return ", ".join(
        f"{size:,} of class {name}" if name[:1].isdigit() else f"{size:,} {name}"
        for name, size in zip(classes, sizes, strict=True)
    )


def _build_metrics_table(
    rows: pd.DataFrame, label_columns: list[str], search: SearchRecord
) -> Table:
    metric, secondary = search.metric, _TARGET_DISPLAYS[search.target_type].secondary_metrics
    headings = [*label_columns, METRIC_TITLES[metric], "95% interval", *secondary.values()]
    table = Table(*headings, box=None, pad_edge=False, collapse_padding=True)
    for _, row in rows.iterrows():
        table.add_row(
            *map(_replace_control_characters, row[label_columns]),
            f"{row[metric]:.3f}",
            f"{row[f'{metric}_low']:.3f} to {row[f'{metric}_high']:.3f}",
            *(_format_metric(name, row[name]) for name in secondary),
        )
    return table


def _format_metric(name: str, value: float) -> str:
    # An absolute error is in the label's unit, so it may be arbitrarily small.
    return f"{value:.3g}" if name == "mae" and value < 0.1 else f"{value:.3f}"


def _replace_control_characters(text: str) -> str:
    """Return `text` without escape sequences, which a cell of a user's table could contain."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def _describe_classification_task(search: PlannedSearch) -> str:
    classes = search.task.classes
    sizes = format_class_sizes(classes, search.subjects_by_class)
    return f"{sizes}; positive class: {classes[1]}" if len(classes) == 2 else sizes


def _describe_regression_task(search: PlannedSearch) -> str:
    return f"regression, in {search.subjects_by_class[0]:,} subjects"


class _TargetDisplay(NamedTuple):
    describe_task: Callable[[PlannedSearch], str]
    secondary_metrics: dict[str, str]  # headings, by column of results.csv


_TARGET_DISPLAYS = {
    "classification": _TargetDisplay(
        _describe_classification_task,
        {
            "accuracy": "acc.",
            "balanced_accuracy": "balanced",
            "sensitivity": "sens.",
            "specificity": "spec.",
        },
    ),
    "regression": _TargetDisplay(_describe_regression_task, {"mae": "MAE", "r": "r"}),
}
