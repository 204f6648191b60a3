"""Run a plan in two rounds of trials: the search, then inspection of the selected models."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from threadpoolctl import threadpool_limits

from search.analysis.inspection import list_inspection_jobs
from search.analysis.output import write_plan, write_results
from search.analysis.search_results import SearchResults, load_search_results
from search.execution import ComputeFunction, Executor, Job, TrialMetric, TrialResult
from search.planning.cost import CostModel
from search.planning.grids import flatten_hyperparameters
from search.planning.plan import StudyPlan
from search.storage.directory import UnitStore, claim_directory
from search.storage.results import Results
from search.terminal import Terminal
from trials.model_selection.inner_cv import evaluate_units, get_best_inner_metric
from trials.model_selection.refit import run_inspection_tasks
from trials.problem import SearchProblem, WorkUnit


def run_plan(
    plan: StudyPlan,
    directory: Path,
    executor: Executor,
    terminal: Terminal,
    publisher: AbstractContextManager[Callable[[Results], None]] | None = None,
) -> Results:
    """Compute what the study directory lacks, write its tables and models, and return them.

    `executor` is closed after the last trial. `publisher` is entered once the directory is locked,
    and the function that it yields receives the results before the lock is released.
    """
    with claim_directory(directory, plan.cohort) as store, publisher or nullcontext() as publish:
        write_plan(plan, directory)
        with closing(executor):
            search_results = run_rounds(plan, store, executor, terminal)
        results = write_results(plan, search_results, store, directory)
        if publish:
            publish(results)
    return results


def run_rounds(
    plan: StudyPlan, store: UnitStore, executor: Executor, terminal: Terminal
) -> list[SearchResults]:
    """Compute and store the results that `store` lacks, and return those of each search."""

    def run_round(
        title: str, compute: ComputeFunction, jobs: Iterable[Job], metric: TrialMetric | None
    ) -> None:
        pending = {job.key: job for job in jobs if any(key not in store.results for key in job.key)}
        if not pending:
            return
        trials = executor.run_jobs(compute, plan.problems, list(pending.values()), metric)
        total_seconds = sum(job.estimated_seconds for job in pending.values())
        with terminal.track_progress(title, total_seconds) as advance:
            for trial in trials:
                _store_trial(store, trial)
                advance(sum(pending[key].estimated_seconds for key in trial.results))

    search_jobs, n_units = _list_search_jobs(plan, store.results)
    if 0 < len(search_jobs) < n_units:
        n_finished = n_units - len(search_jobs)
        terminal.print_line(f"Resuming: {n_finished:,} of {n_units:,} units were already done.")
    metric = TrialMetric(f"inner_{plan.problems[0].target.metric}", get_best_inner_metric)
    run_round("Searching", evaluate_units, search_jobs, metric)
    search_results = load_search_results(plan, store.results)
    with threadpool_limits(1):  # otherwise the weights' last digits depend on the core count
        nested = [results for results in search_results if not results.search.paper]
        inspection_jobs = [job for results in nested for job in list_inspection_jobs(results)]
    run_round("Inspecting the models", run_inspection_tasks, inspection_jobs, None)
    return search_results


def _store_trial(store: UnitStore, trial: TrialResult) -> None:
    results = {
        key: result
        for job_key, job_results in trial.results.items()
        for key, result in zip(job_key, job_results, strict=True)
    }
    summary = {"host": trial.host, "seconds": trial.seconds, "units": len(trial.results)}
    store.add_trial(results, {**trial.config, **summary, **trial.metrics})


def _list_search_jobs(plan: StudyPlan, stored_keys: Container[str]) -> tuple[list[Job], int]:
    """Return a job for each work unit with missing blocks, and the total number of units."""
    jobs, n_units = [], 0
    for search_index, search in enumerate(plan.searches):
        cost_model = CostModel(search.problem)
        for blocks, embedding_config in _group_blocks(search.problem):
            for split_index, split in enumerate(search.problem.splits):
                block_seconds = cost_model.estimate_block_seconds(len(split.train))
                config = {"split": split.name} | embedding_config
                for permutation in range(search.count_runs(split)):
                    n_units += 1
                    missing = {
                        block: key
                        for block in blocks
                        if (key := search.get_result_key(split_index, permutation, block))
                        not in stored_keys
                    }
                    if missing:
                        seconds = sum(block_seconds[block] for block in missing)
                        unit = WorkUnit(search_index, split_index, permutation, tuple(missing))
                        group = f"{search_index}/{split_index}"
                        jobs.append(Job(tuple(missing.values()), seconds, group, config, unit))
    # Adjacent jobs share a split's preprocessing, then the computations that use its labels.
    jobs.sort(key=lambda job: job.payload)
    return jobs, n_units


def _group_blocks(problem: SearchProblem) -> Iterator[tuple[list[int], dict[str, str]]]:
    """Yield the block indices of each embedding or screened family, with its trial config."""
    screened = {block.embedding.family for block in problem.blocks if block.screening_rule}
    groups: dict[object, list[int]] = {}
    for index, block in enumerate(problem.blocks):
        family = block.embedding.family
        groups.setdefault(family if family in screened else block.embedding, []).append(index)
    for indices in groups.values():
        embeddings = [problem.blocks[index].embedding for index in indices]
        settings = [flatten_hyperparameters(embedding.hyperparameters) for embedding in embeddings]
        config = {
            name: ", ".join(dict.fromkeys(str(setting[name]) for setting in settings))
            for name in settings[0]
        }
        yield indices, {"family": embeddings[0].family.name} | config
