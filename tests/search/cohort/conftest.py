from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from search.cohort import load_cohort
from search.config.data import DataConfig

SHARED = Path(__file__).resolve().parents[4] / "shared" / "data"


@pytest.fixture
def subject_table():
    """Return a synthetic table of 40 subjects."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": [f"{number:04d}" for number in range(1, 41)],
            "group": ["Control", "Patient"] * 20,
            "town": rng.choice(["Zürich", "Malmö"], 40),
            "size": rng.normal(3500, 400, 40).round(1),
            "depth": rng.normal(2.5, 0.3, 40).round(3),
            "tilt": rng.normal(0, 1, 40).round(2),
            "pace": rng.normal(50, 9, 40).round(2),
            "load": rng.normal(9, 2, 40).round(4),
        }
    )


@pytest.fixture
def load_tables():
    def load(*tables, label="group", **options):
        return load_cohort(DataConfig(tables=tables, label=label, **options))

    return load


@pytest.fixture
def save_table(tmp_path):
    def save(content, name="table.csv", encoding="utf-8", **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(**{"index": False} | options)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return save


@pytest.fixture
def assert_same_cohort():
    def assert_same(actual, expected):
        for name in ("ids", "subjects", "labels"):
            assert list(getattr(actual, name)) == list(getattr(expected, name))
        assert actual.feature_sets == expected.feature_sets
        pd.testing.assert_frame_equal(actual.table, expected.table, check_exact=True)

    return assert_same


@pytest.fixture
def get_row_reasons():
    return lambda cohort: dict(cohort.excluded_rows[["id", "reason"]].to_numpy())


@pytest.fixture
def real_data_directory():
    if not SHARED.is_dir():
        pytest.skip("the real cohorts are not beside the repository")
    return SHARED


@pytest.fixture
def make_noise_table():
    """Return a factory of tables whose features are independent of the label."""

    def noise(n_rows=120, columns=12, seed=0):
        rng = np.random.default_rng(seed)
        names = [f"m{index}" for index in range(columns)] if isinstance(columns, int) else columns
        table = pd.DataFrame(rng.normal(10, 1, (n_rows, len(names))).round(4), columns=names)
        table.insert(0, "group", np.resize(["CN", "AD"], n_rows))
        table.insert(0, "id", [f"P{row:04d}" for row in range(n_rows)])
        return table

    return noise


@pytest.fixture
def add_group_effects():
    """Return a function that makes the rows of each group share their float columns."""

    def add_effects(table, codes, correlation=0.6):
        codes, features = pd.factorize(np.asarray(codes))[0], table.select_dtypes(float)
        effects = np.random.default_rng(7).normal(size=(codes.max() + 1, features.shape[1]))
        scale = features.std().to_numpy() * np.sqrt(correlation / (1 - correlation))
        return table.assign(**(features + scale * effects[codes]))

    return add_effects


@pytest.fixture
def get_column_reasons():
    return lambda cohort: dict(cohort.columns[["column", "reason"]].to_numpy())
