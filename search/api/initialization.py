"""Infer a study's options from its tables, and write them to a new study file."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from search.api.checking import resolve_study
from search.api.study_template import StudyDraft, render_study_file
from search.cohort import load_cohort, resolve_tasks
from search.config.messages import StudyError, Suggestion, format_count
from search.config.study import (
    STUDY_SUFFIXES,
    UNCONFIRMED_SECTION,
    Study,
    build_study,
    map_table_paths,
)
from search.terminal import Terminal

_MAX_ASSUMPTIONS = 20  # the tables are read again after each


def create_study_file(study: Study, path: Path) -> None:
    """Write `study` and its inferred options to `path`, which must not exist."""
    if path.suffix.lower() not in STUDY_SUFFIXES:
        raise StudyError(f"--out is {path}; expected a file name that ends in .yaml or .yml.")
    if os.path.lexists(path):
        raise StudyError(f"{path} exists, and is never overwritten. Give another --out.")
    draft = _infer_options(resolve_study(study))
    directory = path.resolve().parent
    portable = map_table_paths(draft.study, lambda table: _make_relative(table, directory))
    text = render_study_file(replace(draft, study=portable))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise StudyError(f"Cannot write {path}: {error.strerror}. Give another --out.") from None
    _show_next_steps(draft, path)


def _infer_options(study: Study) -> StudyDraft:
    """Load the cohort, and continue past each error by assuming its first suggestion."""
    assumed: list[StudyError] = []
    while True:
        cohort = None
        try:
            cohort = load_cohort(study.data, study.tasks, study.positive)
            tasks = resolve_tasks(cohort, study.tasks, study.positive)
        except StudyError as error:
            is_new = all(error.problem != earlier.problem for earlier in assumed)
            if error.suggestions and is_new and len(assumed) < _MAX_ASSUMPTIONS:
                assumed.append(error)
                study = _apply_suggestion(study, error.suggestions[0])
                continue
            # A file would not help with a mistyped argument, and would block the next attempt.
            if cohort is None and not (assumed or error.advice):
                raise
            study = study.model_copy(update={"data": cohort.data}) if cohort else study
            return StudyDraft(study, cohort, (), assumed, error)
        # With `tasks`, their order already states the positive classes.
        classes = () if study.tasks else tasks[0].classes
        positive = classes[1] if len(classes) == 2 else study.positive
        study = study.model_copy(update={"data": cohort.data, "positive": positive})
        return StudyDraft(study, cohort, tasks, assumed, None)


def _apply_suggestion(study: Study, suggestion: Suggestion) -> Study:
    section = "" if suggestion.option in Study.model_fields else "data."
    overrides = {f"{section}{suggestion.option}": suggestion.value}
    return build_study(study.model_dump(exclude_unset=True), overrides)


def _make_relative(table: Path, directory: Path) -> Path:
    """Return the path by which a study file in `directory` refers to `table`."""
    # The name is not resolved, because a table's content may be inferred from it.
    table = table.parent.resolve() / table.name
    relative = os.path.relpath(table, directory)
    shares_only_root = os.path.commonpath([table, directory]) == directory.anchor
    return table if shares_only_root or relative.startswith("~") else Path(relative)


def _show_next_steps(draft: StudyDraft, path: Path) -> None:
    terminal = Terminal()
    terminal.print_line(f"Wrote {path}" + (f": {draft.describe_size()}" if draft.cohort else "."))
    if draft.assumed:
        terminal.print_line(
            f"{format_count(len(draft.assumed), 'assumption')} must be confirmed before it runs "
            f"(see its `{UNCONFIRMED_SECTION}` section):",
            "yellow",
        )
    for error in draft.assumed:
        terminal.print_line(f"  {error.suggestions[0].option}: {error.problem}")
    if draft.error:
        terminal.print_line(f"It does not run yet: {draft.error}", "yellow")
    terminal.print_line(f"Review it, then run: neurofold check {shlex.quote(str(path))}")
