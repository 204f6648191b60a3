import pytest

from embeddings.landmarks import MAX_EXACT_ROWS
from search.config.study import Study
from search.planning import cost
from search.planning.builder import build_plan
from tests.studies import generate_table, make_data_options

FEW_SPLITS = {"outer": 2, "repeats": 0}


def build_large_plan(n_rows, **study):
    table = generate_table((("CN", 1000), ("AD", n_rows - 1000)), n_features=40)
    return build_plan(Study(data=make_data_options(table), evaluation=FEW_SPLITS, **study))


def test_large_cohort_gets_approximation_notice():
    (notice,) = build_large_plan(MAX_EXACT_ROWS + 1).notices
    assert "2,000 rows: LLE, Isomap, PGDM with Isomap, Gaussian kernels." in notice
    assert "a draw of the pairs" in notice


@pytest.mark.parametrize(
    ("n_rows", "study"),
    [(MAX_EXACT_ROWS, {}), (MAX_EXACT_ROWS + 1, {"space": {"embeddings": ["pca", "trees"]}})],
)
def test_exact_plan_has_no_notice(n_rows, study):
    assert not build_large_plan(n_rows, **study).notices


def test_default_space_fits_20000_subjects_in_2_gib(monkeypatch):
    monkeypatch.setattr(cost, "get_usable_memory", lambda: cost.FIXED_BYTES + 2 * 2**30)
    assert cost.estimate_max_workers(build_large_plan(20_000)) >= 1
