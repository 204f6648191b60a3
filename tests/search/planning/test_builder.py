"""Building and validating a study plan."""

import numpy as np
import pytest

from search import Study, StudyError
from search.planning import TARGET_RULES
from search.planning.builder import build_plan
from tests.studies import SMALL_SPACE, generate_table, make_data_options
from trials.targets import TARGET_TYPES

FIXED_LEARNER_FAMILIES = ("normal_scores", "kernel", "trees")


def make_plan(table=None, data=None, **sections):
    table = generate_table() if table is None else table
    return build_plan(Study(data=make_data_options(table, **(data or {})), **sections))


def test_every_target_type_has_planning_rules():
    assert TARGET_RULES.keys() == TARGET_TYPES.keys()


@pytest.mark.parametrize("size", [20, 100, 400])
def test_default_space_covers_every_family_and_fits_the_cohort(size):
    plan = make_plan(generate_table((("CN", size), ("AD", size)), n_features=60))
    (search,) = plan.searches
    assert search.n_searched >= 500
    families = {candidate.family for candidate in search.problem.candidates}
    assert families == {"none", "pca", "lle", "isomap", "pgdm_isomap", *FIXED_LEARNER_FAMILIES}
    assert any(block.screening_rule for block in search.problem.blocks)
    assert not plan.notices
    assert search.outer == ("loo" if size <= 250 else 10)
    assert len(search.get_split_indices("repeats")) == 10


def test_study_that_exceeds_memory_is_rejected(monkeypatch):
    monkeypatch.setattr("search.planning.cost.get_usable_memory", lambda: 1.5 * 2**30)
    table = generate_table((("CN", 10_000), ("AD", 10_000)), n_features=2)
    space = {"embeddings": ["none"], "classifiers": ["gaussian_svm"]}
    with pytest.raises(StudyError, match="GB of memory"):
        make_plan(table, space=space, evaluation={"outer": 2, "repeats": 0})


@pytest.mark.parametrize("space", [{"classifiers": ["lda", "svm"]}, {"embeddings": ["lle"]}])
def test_explicit_space_is_not_screened_or_extended(space):
    blocks = make_plan(space=space).searches[0].problem.blocks
    assert not any(block.screening_rule for block in blocks)
    assert not {block.embedding.family.name for block in blocks} & set(FIXED_LEARNER_FAMILIES)


def test_baseline_is_added_but_not_searched():
    space = {"embeddings": {"pca": {"dimensions": 2}}, "classifiers": {"svm": {"C": 1}}}
    embeddings = make_plan(space=space).searches[0].problem.embeddings
    assert [(config.family.name, config.searched) for config in embeddings] == [
        ("none", False),
        ("pca", True),
    ]
    without = make_plan(space=space, evaluation={"baseline": False})
    assert len(without.searches[0].problem.embeddings) == 1


def test_infeasible_candidates_are_dropped_and_reported():
    plan = make_plan(
        space={"embeddings": {"lle": {"neighbors": [5, 90]}, "pca": {"dimensions": [2, 9]}}}
    )
    assert "lle with neighbors 90" in plan.notices[0]
    assert "pca with over 8 dimensions" in plan.notices[0]
    with pytest.raises(StudyError, match="No candidate is possible"):
        make_plan(space={"embeddings": {"lle": {"neighbors": 90}}})


def test_ranges_are_sampled_once_by_seed_and_share_decompositions():
    space = {
        "embeddings": {
            "lle": {
                "neighbors": {"qrandint": [6, 20, 2], "samples": 3},
                "dimensions": {"randint": [1, 5], "samples": 50},
            }
        },
        "classifiers": {"svm": {"C": {"loguniform": [1e-4, 1], "samples": 400}}},
    }
    plan = make_plan(space=space)
    lle, penalties = plan.study.space.embeddings["lle"], plan.study.space.classifiers["svm"]["C"]
    assert lle["dimensions"] == [1, 2, 3, 4]
    assert set(lle["neighbors"]) <= set(range(6, 21, 2))
    assert len(plan.searches[0].problem.embeddings) == 1 + len(lle["neighbors"])
    np.testing.assert_allclose(np.quantile(np.log10(penalties), [0, 0.5, 1]), [-4, -2, 0], atol=0.3)
    assert make_plan(space=space).study.space == plan.study.space
    assert make_plan(space=space, seed=1).study.space != plan.study.space
    assert build_plan(plan.study).identity == plan.identity


def test_identity_depends_only_on_data_and_settings():
    table = generate_table()
    identity = make_plan(table, space=SMALL_SPACE).identity
    same = make_plan(table[::-1], space=SMALL_SPACE, name="other", tracking={"experiment": "x"})
    assert same.identity == identity
    assert make_plan(table, space=SMALL_SPACE, seed=1).identity != identity
    assert make_plan(table, space=SMALL_SPACE, evaluation={"refit": "all"}).identity != identity
    assert make_plan(table, space=SMALL_SPACE | {"classifiers": ["lda"]}).identity != identity
    table.loc[0, "m0"] += 1e-9
    assert make_plan(table, space=SMALL_SPACE).identity != identity


def test_held_out_site_is_absent_from_training():
    table = generate_table(visits=2)
    table["centre"] = [f"site {int(subject[1:]) % 3}" for subject in table["subject"]]
    plan = make_plan(table, {"site": "centre"}, evaluation={"outer": "site"})
    search, sites = plan.searches[0], plan.cohort.table["centre"].to_numpy()
    splits = [search.problem.splits[index] for index in search.get_split_indices("nested")]
    assert len(splits) == 3
    assert all(not set(sites[split.train]) & set(sites[split.test]) for split in splits)


LARGE_RANGE = {"uniform": [0.01, 1], "samples": 1000}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"space": {"embeddings": ["isomapp"]}}, "Did you mean 'isomap'"),
        ({"space": {"embeddings": {"lle": {"neighbours": 5}}}}, "Did you mean 'neighbors'"),
        ({"space": {"embeddings": {"lle": {"dimensions": [0]}}}}, "lle.dimensions: input should"),
        ({"space": {"classifiers": {"svm": {"C": []}}}}, "svm.C: give 1 to"),
        (
            {"space": {"classifiers": {"svm": {"C": {"loguniform": [0, 1], "samples": 2}}}}},
            "above 0",
        ),
        ({"space": {"classifiers": {"svm": {"C": {"uniform": [1, 2]}}}}}, "a range needs"),
        (
            {
                "space": {
                    "classifiers": {"elastic_net": {"C": LARGE_RANGE, "l1_ratio": LARGE_RANGE}}
                }
            },
            "limit is 100,000",
        ),
        ({"evaluation": {"test_size": 15}}, "class AD starts with 16 subjects"),
        ({"evaluation": {"outer": "site"}}, "needs data.site"),
        ({"evaluation": {"permutations": 10_000}}, "units of work, and the limit"),
        ({"evaluation": {"learning_curve": {"shares": [0.05]}}}, "subjects of class CN to train"),
        ({"evaluation": {"reference": {"method": "lle+lad"}}}, r"Did you mean 'lle\+lda'"),
        ({"evaluation": {"paper": {"features": ["nope"]}}}, "paper.features: there is no 'nope'"),
    ],
)
def test_invalid_plan_is_rejected(sections, message):
    with pytest.raises(StudyError, match=message):
        make_plan(**sections)
