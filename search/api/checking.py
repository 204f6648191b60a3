"""Read a study and plan it, without running it."""

from pathlib import Path

from search.config.messages import StudyError, format_count
from search.config.study import Study, expand_home, map_table_paths, read_study
from search.planning.builder import build_plan
from search.planning.cost import estimate_max_workers, estimate_runtime
from search.planning.machine import get_usable_cores, get_usable_memory
from search.planning.plan import StudyPlan
from search.terminal import Terminal


def check(
    study: Study | str | Path, *, workers: int | None = None, quiet: bool = False
) -> StudyPlan:
    """Validate a study's tables, and print its plan and estimated runtime, without starting Ray.

    Parameters
    ----------
    study : Study, str or pathlib.Path
        The study, or the path of a study file.
    workers : int, optional
        The number of workers to estimate the runtime for. By default, as many as fit.
    quiet : bool, default False
        Whether to suppress the printed summary.

    Returns
    -------
    StudyPlan
        The cohort and the planned searches.

    Examples
    --------
    >>> plan = check("demo/demo.yaml", quiet=True)  # doctest: +SKIP
    >>> [search.task.name for search in plan.searches]  # doctest: +SKIP
    """
    plan = build_plan(resolve_study(study))
    terminal = Terminal(quiet)
    terminal.show_cohort(plan, verbose=True)
    n_workers = choose_local_worker_count(plan, workers)
    terminal.show_plan(plan, estimate_runtime(plan, n_workers), n_workers)
    return plan


def resolve_study(study: Study | str | Path) -> Study:
    """Return the study, read from its file if necessary, with absolute table paths."""
    if isinstance(study, Study):
        return map_table_paths(study, lambda path: expand_home(path).absolute())
    return read_study(Path(study))


def choose_local_worker_count(plan: StudyPlan, requested: int | None) -> int:
    """Return `requested`, limited to the usable cores and memory; more would not be faster."""
    if requested is not None and requested < 1:
        raise StudyError(f"The number of workers must be at least 1, not {requested}.")
    n_cores = get_usable_cores()
    max_workers = min(n_cores, estimate_max_workers(plan))
    if requested is not None and requested > max_workers:
        cause = (
            f"only {format_count(n_cores, 'core')} may be used here"
            if max_workers == n_cores
            else f"no more fit in the {get_usable_memory() / 2**30:.1f} GB of memory allowed here"
        )
        Terminal(quiet=True).print_warning(
            f"Using {format_count(max_workers, 'worker')}, not {requested}: {cause}."
        )
    return min(requested or max_workers, max_workers)
