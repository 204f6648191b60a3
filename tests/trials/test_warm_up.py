"""Background compilation of the slow solvers."""

import numba
import pytest

from trials import warm_up


@pytest.fixture
def processes(monkeypatch):
    """Record the real subprocesses that `warm_up` starts, once the cache is filled."""
    warm_up.warm_up(["isomap"], ["lda", "svm"])
    launched, popen = [], warm_up.subprocess.Popen

    def record_popen(*arguments, **options):
        launched.append(popen(*arguments, **options))
        return launched[-1]

    monkeypatch.setattr(warm_up.subprocess, "Popen", record_popen)
    return launched


def test_no_process_starts_if_all_kernels_are_cached(processes):
    warm_up.warm_up(["isomap", "unknown"], ["lda", "svm", "unknown"])
    assert not processes


def test_cache_miss_starts_one_process_per_solver(processes, tmp_path, monkeypatch):
    (tmp_path / "trials.py").write_text(
        "raise SystemExit('this module must not shadow the package')"
    )
    monkeypatch.chdir(tmp_path)
    with warm_up._compile_in_background("classification", {"svm"}):
        numba.njit(lambda: 1)()
        numba.njit(lambda: 2)()
    assert [process.returncode for process in processes] == [0]


def test_interruption_kills_the_background_processes(processes):
    with (
        pytest.raises(KeyboardInterrupt),
        warm_up._compile_in_background("classification", {"svm"}),
    ):
        numba.njit(lambda: 1)()
        raise KeyboardInterrupt
    assert [process.returncode < 0 for process in processes] == [True]


def test_unknown_target_type_raises():
    with pytest.raises(KeyError, match="ordinal"):
        warm_up.warm_up([], [], "ordinal")
