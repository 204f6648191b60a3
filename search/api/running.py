"""Run a study on Ray.

Heavy imports are local, so that the Tune driver starts loading its libraries first.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from threading import Timer
from typing import TYPE_CHECKING, Any

from search.config.study import Study
from search.execution import ComputeFunction, Job, RayExecutor, TrialMetric, TrialResult

if TYPE_CHECKING:
    from search.planning.plan import StudyPlan
    from search.storage.results import Results
    from search.terminal import Terminal

_DEFAULT_OUTPUT_ROOT = "neurofold-results"
_WORKER_MODULES = (
    "trials.model_selection.inner_cv",
    "trials.model_selection.refit",
    "scipy.linalg",
)
_ANALYSIS_MODULES = ("scipy.optimize", "scipy.stats", "sklearn.metrics", "search.report")
_COMPILE_NOTICE_DELAY_SECONDS = 6  # loading cached kernels takes less than this


def run(
    study: Study | str | Path,
    out: str | Path | None = None,
    *,
    address: str | None = None,
    workers: int | None = None,
    mlflow: bool = True,
    quiet: bool = False,
) -> Results:
    """Run a study, resume an interrupted one, or extend one on the same data.

    Parameters
    ----------
    study : Study, str or Path
        The study, or the path of a study file.
    out : str or Path, optional
        The study directory. Defaults to a directory under `neurofold-results` that is named
        after the study, its data and its options.
    address : str, optional
        The Ray cluster to join: "auto" or "host:port". By default, a private local Ray is started.
    workers : int, optional
        Maximum number of concurrent trials. Defaults to all usable cores. It affects no result.
    mlflow : bool, default=True
        Whether to log the finished study to MLflow.
    quiet : bool, default=False
        Whether to suppress all output except warnings.

    Returns
    -------
    Results
        The tables of the study directory, which also contains the report and the final models.

    Raises
    ------
    StudyError
        If an option or an input table is invalid, or `out` contains a study of other data.

    See Also
    --------
    check : Validate a study and estimate its runtime, without running it.
    load_results : Open a finished study directory.

    Examples
    --------
    >>> from search import Study, run
    >>> study = Study(data={"tables": ["cohort.csv"], "label": "diagnosis"}, positive="AD")
    >>> results = run(study, "my-study", quiet=True)  # doctest: +SKIP
    >>> results.results[["method", "auc", "auc_low", "auc_high"]]  # doctest: +SKIP
    """
    with RayExecutor(address, workers, _WORKER_MODULES) as executor:
        from search.api.checking import choose_local_worker_count, resolve_study
        from search.api.publishing import open_publisher
        from search.planning.builder import build_plan
        from search.planning.cost import estimate_runtime
        from search.runner import run_plan
        from search.terminal import Terminal

        study = resolve_study(study)
        plan = build_plan(study)
        directory = Path(out or _choose_output_directory(study, plan)).expanduser().resolve()
        terminal = Terminal(quiet)
        terminal.show_cohort(plan, verbose=False)
        if not executor.address:
            executor.workers = workers = choose_local_worker_count(plan, workers)
        terminal.show_plan(plan, estimate_runtime(plan, workers) if workers else None, workers)
        preloading_executor = _PreloadingExecutor(executor, plan, terminal)
        publisher = open_publisher(terminal, mlflow)
        return run_plan(plan, directory, preloading_executor, terminal, publisher)


class _PreloadingExecutor:
    """Wraps a `RayExecutor` to compile kernels and import modules while Ray starts."""

    def __init__(self, executor: RayExecutor, plan: StudyPlan, terminal: Terminal) -> None:
        self._executor, self._plan, self._terminal = executor, plan, terminal
        self._is_started = False

    def run_jobs(
        self, compute: ComputeFunction, shared: Any, jobs: Sequence[Job], metric: TrialMetric | None
    ) -> Iterator[TrialResult]:
        if not self._is_started:
            self._is_started = True
            self._executor.start()
            self._compile_kernels()
        trials = self._executor.run_jobs(compute, shared, jobs, metric)
        for module in _ANALYSIS_MODULES:  # this process is otherwise idle until the first result
            import_module(module)
        return trials

    def close(self) -> None:
        self._executor.close()

    def _compile_kernels(self) -> None:
        from trials.warm_up import warm_up

        message = "Compiling the solvers, once only."
        notice = Timer(_COMPILE_NOTICE_DELAY_SECONDS, self._terminal.print_line, [message])
        notice.start()
        try:
            blocks = [block for problem in self._plan.problems for block in problem.blocks]
            warm_up(
                {block.embedding.family.name for block in blocks},
                sorted({block.learner_grid.learner.name for block in blocks}),
                self._plan.cohort.target_type,
            )
        finally:
            notice.cancel()


def _choose_output_directory(study: Study, plan: StudyPlan) -> Path:
    """Return the default directory, or the one that this study file was saved in by a run."""
    from search.storage.directory import Manifest
    from search.storage.files import slugify

    for table in study.data.tables:
        for parent in table.path.parents if table.path else ():
            manifest = Manifest.read_if_valid(parent)
            if manifest and (
                manifest.identity == plan.identity or manifest.resolve_study(parent) == study
            ):
                return parent
    return Path(_DEFAULT_OUTPUT_ROOT, f"{slugify(plan.name)}-{plan.identity[:6]}")
