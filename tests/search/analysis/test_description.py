"""The cohort's descriptive tables, checked against SciPy and scikit-learn."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.preprocessing import scale

from search import Study
from search.analysis import description
from search.analysis.description import describe_cohort
from search.planning.builder import build_plan
from tests.studies import generate_table, make_data_options

SIZES = (("CN", 24), ("MCI", 21), ("AD", 18))
FEATURES = [f"m{index}" for index in range(8)]


def generate_covariate_table(visits=1):
    table = generate_table(SIZES, visits=visits)
    rng = np.random.default_rng(1)
    n_subjects = len(table) // visits
    stage = table["dx"].map({"CN": 0, "MCI": 1, "AD": 2})
    table["months"] = np.tile(12 * np.arange(visits), n_subjects)
    table["sex"] = rng.choice(["F", "M"], n_subjects).repeat(visits)
    table["APOE4"] = rng.binomial(2, 0.3, n_subjects).repeat(visits)
    table["MMSE"] = 29 - stage * (1 + table["months"] / 12) + rng.normal(size=len(table))
    return table


def describe_table(table, embeddings=("none",), tasks=(("CN", "MCI", "AD"),), **data):
    data = make_data_options(table, **{"features": FEATURES} | data)
    space = {"embeddings": embeddings if isinstance(embeddings, dict) else list(embeddings)}
    study = Study(data=data, tasks=tasks, space=space, evaluation={"outer": 3, "repeats": 0})
    return describe_cohort(build_plan(study))


def find_test(tables, variable, pair=None, kind=None):
    tests = tables["group_tests"]
    tests = tests[(tests["variable"] == variable) & (tests["kind"] == kind if kind else True)]
    if pair is None:
        (row,) = tests[tests["group"].isna()].itertuples()
    else:
        (row,) = tests[(tests["group"] == pair[0]) & (tests["other_group"] == pair[1])].itertuples()
    return row


def test_groups_count_each_subject_once_at_first_visit():
    table = generate_covariate_table(visits=3)
    tables = describe_table(table.sample(frac=1, random_state=0), describe=["MMSE", "sex"])
    groups, first = tables["groups"], table[table["months"] == 0]
    assert list(groups[groups["kind"] == "size"][["group", "n"]].itertuples(index=False)) == [
        *SIZES
    ]
    actual = groups[groups["kind"] == "number"].set_index("group")
    expected = first.groupby("dx")["MMSE"].agg(["mean", "std"]).loc[actual.index]
    np.testing.assert_allclose(actual[["mean", "sd"]], expected)
    women = groups[groups["level"] == "F"].set_index("group")["count"]
    assert women.to_dict() == first[first["sex"] == "F"]["dx"].value_counts().to_dict()
    assert set(tables["cohort_map"]["id"]) == set(first["id"])


def test_annual_change_is_the_mean_of_subject_slopes():
    table = generate_covariate_table(visits=3)
    groups = describe_table(table, describe=["MMSE"])["groups"]
    actual = groups[groups["kind"] == "annual change"].set_index("group")["mean"]
    slopes = table.groupby(["dx", "subject"]).apply(
        lambda visits: np.polyfit(visits["months"] / 12, visits["MMSE"], 1)[0]
    )
    np.testing.assert_allclose(actual, slopes.groupby("dx").mean()[actual.index])


def test_group_tests_match_scipy():
    table = generate_covariate_table()
    table.loc[::7, "MMSE"] = np.nan
    tables = describe_table(table, describe=["MMSE", "sex"])
    scores = {name: rows["MMSE"].dropna() for name, rows in table.groupby("dx")}
    counts = pd.crosstab(table["dx"], table["sex"])
    for variable, pair, expected in [
        ("MMSE", None, stats.f_oneway(*scores.values())),
        ("MMSE", ("CN", "AD"), stats.ttest_ind(scores["CN"], scores["AD"], equal_var=False)),
        ("sex", None, stats.chi2_contingency(counts)),
        ("sex", ("MCI", "AD"), stats.fisher_exact(counts.loc[["MCI", "AD"]])),
    ]:
        assert find_test(tables, variable, pair).p == pytest.approx(expected.pvalue)


def test_sparse_category_p_value_matches_a_permutation_test():
    table = generate_covariate_table()
    actual = find_test(describe_table(table, describe=["APOE4"]), "APOE4")
    groups, codes = pd.factorize(table["dx"])[0], table["APOE4"].to_numpy()
    expected = np.outer(np.bincount(groups), np.bincount(codes)).ravel() / len(codes)

    def compute_chi_squared(codes):
        return ((np.bincount(3 * groups + codes, minlength=9) - expected) ** 2 / expected).sum()

    rng = np.random.default_rng(0)
    shuffled = np.array([compute_chi_squared(rng.permutation(codes)) for _ in range(5000)])
    assert "simulation" in actual.test
    assert actual.p == pytest.approx(
        np.mean(shuffled >= compute_chi_squared(codes) - 1e-9), abs=0.03
    )


def test_missing_or_constant_variable_has_no_p_value():
    table = generate_covariate_table().assign(dose=2.5)
    table.loc[table["dx"] == "AD", "MMSE"] = np.nan
    tables = describe_table(table, describe=["MMSE", "dose"])
    assert np.isnan(find_test(tables, "dose").p)
    assert np.isnan(find_test(tables, "MMSE", ("CN", "AD")).p)
    assert find_test(tables, "MMSE", ("CN", "MCI")).p < 0.05


def test_overlapping_classes_are_not_compared():
    table = generate_covariate_table()
    tasks = [["CN", "MCI", "AD"], ["CN", "ill"]]
    tables = describe_table(table, tasks=tasks, classes={"ill": ["MCI", "AD"]}, describe=["MMSE"])
    tests = tables["group_tests"]
    assert list(tests[tests["other_group"] == "ill"]["group"]) == ["CN"]
    expected = stats.f_oneway(*(rows["MMSE"] for _, rows in table.groupby("dx")))
    assert find_test(tables, "MMSE").p == pytest.approx(expected.pvalue)
    assert tables["cohort_map"]["id"].is_unique


@pytest.mark.parametrize(
    ("embeddings", "reference"),
    [
        ({"lle": {"neighbors": [8, 12, 20]}}, LocallyLinearEmbedding(n_neighbors=12)),
        (["none"], PCA(2)),
    ],
)
def test_cohort_map_matches_scikit_learn(embeddings, reference):
    table = generate_covariate_table()
    actual = describe_table(table, embeddings)["cohort_map"].set_index("id").loc[table["id"]]
    expected = scale(reference.fit_transform(scale(table[FEATURES])))
    np.testing.assert_allclose(actual[["x", "y"]].abs(), np.abs(expected), atol=1e-4)


def test_each_group_has_one_example_with_correct_z_scores():
    table = generate_covariate_table()
    tables = describe_table(table)
    cohort_map, profiles = tables["cohort_map"], tables["profiles"]
    examples = cohort_map[cohort_map["example"]].set_index("group")
    assert sorted(examples.index) == ["AD", "CN", "MCI"]
    # The first axis carries the simulated effect, with CN and AD index its ends.
    assert examples.loc["CN", "x"] * examples.loc["AD", "x"] < -1
    z = table.set_index("id")[FEATURES].apply(stats.zscore, ddof=1).stack()
    actual = profiles.set_index(["id", "feature"])["z"]
    np.testing.assert_allclose(actual, z[actual.index])
    assert set(profiles["id"]) == set(examples["id"])


def test_flagged_row_is_never_an_example():
    study = Study(data=make_data_options(generate_table(SIZES)), space={"embeddings": ["none"]})
    plan = build_plan(study)
    first = describe_cohort(plan)["profiles"][["id"]]
    plan = replace(plan, cohort=replace(plan.cohort, flagged_rows=first))
    second = set(describe_cohort(plan)["profiles"]["id"])
    assert len(second) == 3
    assert second.isdisjoint(first["id"])


def test_large_cohort_map_is_a_seeded_sample(monkeypatch):
    monkeypatch.setattr(description, "MAX_MAP_SUBJECTS", 30)
    first, second = (describe_table(generate_covariate_table())["cohort_map"] for _ in range(2))
    assert len(first) == 30
    pd.testing.assert_frame_equal(first, second)


def test_single_feature_has_no_map():
    tables = describe_table(generate_covariate_table(), features=["m0"])
    assert tables["cohort_map"].empty
    assert tables["profiles"].empty
