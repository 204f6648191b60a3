import pytest

from search import Study, StudyError, check
from search.api import checking
from tests.studies import generate_table, make_data_options


def make_study(n_rows):
    """Return a study whose workers each need 0.6 GB at 5,000 rows (5,000 candidates, 3 copies)."""
    table = generate_table((("CN", n_rows // 2), ("AD", n_rows // 2)), n_features=3)
    space = {"embeddings": ["none"], "classifiers": {"svm": {"C": range(1, 5001)}}}
    return Study(data=make_data_options(table), space=space, evaluation={"outer": 2, "repeats": 0})


@pytest.fixture
def slurm_job(monkeypatch):
    """Limit the process to four cores and 2.5 GB."""
    monkeypatch.setattr(checking, "get_usable_cores", lambda: 4)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2560")


@pytest.mark.parametrize(
    ("n_rows", "requested", "expected_workers", "warning"),
    [
        (40, None, "4 workers", ""),
        (40, 3, "3 workers", ""),
        (40, 16, "4 workers", "Using 4 workers, not 16: only 4 cores may be used here.\n"),
        (5000, None, "1 worker", ""),
        (
            5000,
            2,
            "1 worker",
            "Using 1 worker, not 2: no more fit in the 2.5 GB of memory allowed here.\n",
        ),
    ],
)
def test_worker_count_is_limited_by_cores_and_memory(
    slurm_job, capsys, n_rows, requested, expected_workers, warning
):
    check(make_study(n_rows), workers=requested)
    captured = capsys.readouterr()
    assert captured.out.endswith(f" on {expected_workers}\n")
    assert captured.err == warning


def test_study_is_rejected_if_one_worker_exceeds_the_memory_limit(slurm_job):
    with pytest.raises(StudyError, match="GB of memory"):
        check(make_study(10_000))


def test_memory_is_reserved_for_ray(slurm_job, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1600")
    check(make_study(40))
    assert capsys.readouterr().out.endswith(" on 2 workers\n")
