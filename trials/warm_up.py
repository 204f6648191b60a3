"""Compile the numba kernels, or load them from the cache: `python -m trials.warm_up`.

Running this once before the workers start keeps each of them from compiling the same code.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numba.core import event

from trials.dataset import ColumnData, Dataset, FeatureData, FloatArray
from trials.families import FAMILIES
from trials.learners import LEARNERS
from trials.model_selection.fold import Fold
from trials.model_selection.inner_cv import evaluate_units
from trials.model_selection.splits import make_outer_splits
from trials.problem import (
    CandidateBlock,
    EmbeddingConfig,
    EvaluationProtocol,
    LearnerGrid,
    SearchProblem,
    WorkUnit,
)
from trials.targets import ClassificationTarget, RegressionTarget, Target

_N_ROWS = 80  # enough to select the Lanczos solver
_TARGET_FACTORIES: dict[str, Callable[[FloatArray], Target]] = {
    "classification": lambda values: ClassificationTarget(np.arange(len(values)) % 2, 2),
    "regression": lambda values: RegressionTarget(values.sum(axis=1)),
}
# For a target type and a learner, the learner whose solver it uses, if that solver takes about as
# long to compile as all other kernels together.
_SLOW_SOLVERS = {
    ("classification", "elastic_net"): "elastic_net",
    ("classification", "svm"): "svm",
    ("classification", "gaussian_svm"): "svm",
}


def warm_up(
    families: Iterable[str], learners: Iterable[str], target_type: str = "classification"
) -> None:
    """Compile the kernels of the named families and learners. Custom estimators are ignored."""
    names = set(learners)
    slow = {name for name in names if (target_type, name) in _SLOW_SOLVERS}
    with _compile_in_background(target_type, {_SLOW_SOLVERS[target_type, name] for name in slow}):
        _run_kernels(set(families), names - slow, target_type)
    _run_kernels((), slow, target_type)


def _run_kernels(families: Collection[str], learners: Collection[str], target_type: str) -> None:
    rows = np.arange(_N_ROWS)
    values = np.random.default_rng(0).normal(size=(len(rows), 4))
    features = FeatureData(ColumnData(values, np.zeros(4, dtype=bool)))
    dataset = Dataset(features, _TARGET_FACTORIES[target_type](values), rows, rows % 2)
    split = make_outer_splits(rows)[0]
    fold = Fold(dataset, split.train, split.test, 0)
    embeddings = {
        name: EmbeddingConfig(family, family.hyperparameters_type(), (2,))
        for name, family in FAMILIES.items()
    }
    for name in embeddings.keys() & families:
        fold.embed(embeddings[name], dataset.strata[split.train])
    blocks = tuple(
        CandidateBlock(embeddings["none"], LearnerGrid(learner, (learner.hyperparameters_type(),)))
        for name, learner in LEARNERS[target_type].items()
        if name in learners
    )
    if blocks:
        problem = SearchProblem(dataset, (split,), blocks, EvaluationProtocol())
        evaluate_units([problem], [WorkUnit(0, 0, 0, tuple(range(len(blocks))))])


class _CompileListener(event.Listener):
    """A listener that starts one process per solver at this process's first cache miss."""

    def __init__(self, target_type: str, solvers: set[str]) -> None:
        self._target_type, self._pending = target_type, solvers
        self.processes: list[subprocess.Popen[bytes]] = []

    def on_start(self, _: event.Event) -> None:
        while self._pending:
            arguments = self._target_type, self._pending.pop()
            # If it fails, this process compiles the solver itself, and reports the error then.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trials.warm_up", *arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stderr=subprocess.DEVNULL,
            )
            self.processes.append(process)

    def on_end(self, _: event.Event) -> None:
        pass


@contextmanager
def _compile_in_background(target_type: str, solvers: set[str]) -> Iterator[None]:
    listener = _CompileListener(target_type, solvers)
    try:
        with event.install_listener("numba:compile", listener):
            yield
        for process in listener.processes:
            process.wait()
    finally:
        for process in listener.processes:
            process.kill()
            process.wait()


def main(arguments: Sequence[str]) -> None:
    """Compile everything, or only the learners in `arguments`: TARGET_TYPE LEARNER..."""
    if arguments:
        _run_kernels((), arguments[1:], arguments[0])
    else:
        for target_type, learners in LEARNERS.items():
            warm_up(FAMILIES, learners, target_type)


if __name__ == "__main__":
    main(sys.argv[1:])
