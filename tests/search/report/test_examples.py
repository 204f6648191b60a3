import runpy
from pathlib import Path

import pandas as pd
import pytest

from search.config.study import read_study
from search.planning.builder import build_plan

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("name", ["synthetic_lle.csv.gz", "synthetic_pgdm.csv.gz"])
def test_committed_cohorts_match_generator(name):
    expected = runpy.run_path(str(EXAMPLES / "generate.py"))["COHORTS"][name]()
    pd.testing.assert_frame_equal(pd.read_csv(EXAMPLES / name), expected, check_dtype=False)


def test_lle_example_plans_published_comparisons():
    plan = build_plan(read_study(EXAMPLES / "lle_paper.yaml"))
    sizes = pd.Series(plan.cohort.labels).value_counts().to_dict()
    assert sizes == {"CN": 137, "sMCI": 93, "cMCI": 97, "AD": 86}
    optimistic = [search for search in plan.searches if search.paper]
    assert [len(search.layout.features) for search in optimistic] == [162, 94, 68] * 6
    assert plan.cohort.synthetic
    assert "MMSE" in plan.cohort.annual_change


def test_pgdm_example_splits_by_subject_and_paper_protocol_by_row():
    nested, paper = build_plan(read_study(EXAMPLES / "pgdm_paper.yaml")).searches
    assert (nested.subjects_by_class, len(nested.rows)) == ((229, 405, 188), 2466)
    assert len(paper.rows) == 2158
    for search, n_rows in ((nested, 450), (paper, 150)):
        test_sizes = [
            len(search.problem.splits[i].test) for i in search.get_split_indices("repeats")
        ]
        assert test_sizes == [n_rows] * 10
