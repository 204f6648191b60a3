"""The kernel cache, on a copy of the packages."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import embeddings
import trials

CALLER = """
from trials.learners.callee import value
from trials.learners.linalg import entry
@entry
def call():
    return value()
"""
CALLEE = """
from trials.learners.linalg import kernel
@kernel
def value():
    return {}
"""
SCRIPT = """
from trials.{}.caller import call
print(call(), len(call.stats.cache_hits))
"""

SCORES_SCRIPT = """
import numpy as np
from trials.learners import CLASSIFIERS
from trials.learners.base import TrainingData
from trials.targets import ClassificationTarget
rows = np.random.default_rng(0).normal(size=(61, 90))
data = TrainingData(rows, ClassificationTarget(np.arange(61) % 3, 3))
for name in ("lda", "extra_trees"):
    learner = CLASSIFIERS[name]
    result = learner.cross_validate(data, np.arange(61), [learner.hyperparameters_type()])
    print(result.scores.tobytes().hex())
"""


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs a script on a copy of the packages with an empty cache."""
    for package in (embeddings, trials):
        source = Path(package.__file__).parent
        shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("*.nb?"))
    return lambda code: subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split()


@pytest.mark.parametrize("caller_package", ["learners", "learners.svm"])
def test_cached_kernel_is_recompiled_when_its_callee_changes(run_script, tmp_path, caller_package):
    tmp_path.joinpath("trials", *caller_package.split("."), "caller.py").write_text(CALLER)

    def get_value_and_cache_hits(value):
        (tmp_path / "trials" / "learners" / "callee.py").write_text(CALLEE.format(value))
        return run_script(SCRIPT.format(caller_package))

    assert get_value_and_cache_hits(1) == [b"1", b"0"]
    assert get_value_and_cache_hits(1) == [b"1", b"1"]
    assert get_value_and_cache_hits(20) == [b"20", b"0"]


def test_compiled_and_cached_kernels_give_identical_scores(run_script):
    compiled = run_script(SCORES_SCRIPT)
    assert run_script(SCORES_SCRIPT) == compiled
