import doctest

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from search.cohort import resolve_tasks, synthetic
from search.cohort.synthetic import PGDM_PAPER_SIZES, PLANTED_COLUMNS, synthetic_cohort


def test_shape_and_auc_match_the_lle_paper(load_tables):
    cohort = load_tables(synthetic_cohort(), label="diagnosis", features=["both", "volumes"])
    assert cohort.synthetic
    assert [len(columns) for columns in cohort.feature_sets.values()] == [162, 94]
    sizes = {name: rows.sum() for name, rows in cohort.classes.items()}
    assert sizes == {"CN": 137, "sMCI": 93, "cMCI": 97, "AD": 86}
    values = cohort.table[list(cohort.feature_sets["both"])].to_numpy()
    model = make_pipeline(StandardScaler(), LogisticRegression(alpha=100))
    aucs = [
        cross_val_score(model, values[task.rows], task.target.values, scoring="roc_auc").mean()
        for task in resolve_tasks(cohort, [["sMCI", "cMCI"], ["CN", "AD"]], None)
    ]
    assert aucs == pytest.approx([0.73, 0.93], abs=0.04)


def test_only_the_planted_regions_differ():
    table = synthetic_cohort(sizes={"CN": 1000, "AD": 1000})
    features = table.iloc[:, -162:]
    effect_sizes = (
        features.groupby(table["diagnosis"]).mean().diff().iloc[-1].abs() / features.std()
    )
    assert set(effect_sizes.index[effect_sizes > 0.25]) == set(PLANTED_COLUMNS)
    assert np.corrcoef(table["Left-Caudate"], table["Right-Caudate"])[0, 1] > 0.6


def test_longitudinal_cohort_matches_the_pgdm_paper(load_tables):
    table = synthetic_cohort(sizes=PGDM_PAPER_SIZES, visits=3, incomplete=0.125)
    assert len(table.dropna()) == 2158
    cohort = load_tables(table, label="diagnosis", visits="baseline")
    change = cohort.annual_change["MMSE"][cohort.subjects].groupby(cohort.labels).mean()
    assert len(cohort.ids) == 822
    assert change["AD"] < change["MCI"] < change["CN"]


def test_docstring_examples():
    assert doctest.testmod(synthetic) == (0, 2)
