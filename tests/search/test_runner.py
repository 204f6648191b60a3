from contextlib import contextmanager

import pytest

from search import Study
from search.execution import InProcessExecutor
from search.planning.builder import build_plan
from search.runner import run_plan
from search.terminal import Terminal
from tests.studies import generate_table, make_data_options


class RecordingExecutor(InProcessExecutor):
    def __init__(self):
        self.events = []

    def run_jobs(self, compute, shared, jobs, metric):
        self.events.append(metric and metric.name)
        return super().run_jobs(compute, shared, jobs, metric)

    def close(self):
        self.events.append("closed")


def make_plan(table, **data_options):
    study = Study(
        data=make_data_options(table, **data_options),
        space={"embeddings": ["none"]},
        evaluation={"outer": 3, "inner": 3, "repeats": 0},
    )
    return build_plan(study)


@pytest.mark.parametrize(("continuous", "metric"), [(False, "inner_auc"), (True, "inner_r2")])
def test_trials_report_the_metric_of_the_target(tmp_path, continuous, metric):
    table = generate_table()
    if continuous:
        table["dx"] = table["m0"] + table.pop("m1")
    plan, executor = make_plan(table, continuous=continuous), RecordingExecutor()
    trials = run_plan(plan, tmp_path, executor, Terminal(quiet=True)).trials
    assert executor.events == [metric, None, "closed"]
    assert list(trials.filter(like="inner_")) == [metric]
    assert 0 < trials[metric].max() <= 1


def test_finished_study_is_published_without_running_jobs(tmp_path):
    plan, executor = make_plan(generate_table()), RecordingExecutor()
    run_plan(plan, tmp_path, InProcessExecutor(), Terminal(quiet=True))

    @contextmanager
    def open_publisher():
        executor.events.append("opened")
        yield executor.events.append

    results = run_plan(plan, tmp_path, executor, Terminal(quiet=True), open_publisher())
    assert executor.events == ["opened", "closed", results]
