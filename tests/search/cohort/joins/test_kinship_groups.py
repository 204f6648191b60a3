import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine

KINSHIP_GROUPS = np.arange(120) // 2
RANDOM_CODES = np.random.default_rng(0).choice(90_000, 60, replace=False)[KINSHIP_GROUPS]


def factorize_codes(codes):
    return list(pd.factorize(np.asarray(codes))[0])


@pytest.mark.parametrize(
    ("column", "codes"),
    [
        ("famid", KINSHIP_GROUPS + 1),
        ("Pedigree", [f"the {n}s" for n in KINSHIP_GROUPS]),
        ("rel_family_id", RANDOM_CODES),
        ("Sippe", [f"F{n:03d}" for n in KINSHIP_GROUPS]),
        ("zz", RANDOM_CODES),
        ("zz", KINSHIP_GROUPS + 1),
        ("pair_id", KINSHIP_GROUPS + 1001),
    ],
)
def test_relatives_form_groups_and_remain_distinct_subjects(
    column, codes, make_noise_table, add_group_effects, load_tables
):
    table = make_noise_table().rename(columns={"id": "subject"})
    if column in ("Sippe", "zz"):  # only the values identify these
        table = add_group_effects(table, codes, 0.4)
    cohort = load_tables(table.assign(**{column: codes}).sample(frac=1, random_state=0))
    assert (factorize_codes(cohort.groups), len(set(cohort.subjects))) == (
        factorize_codes(KINSHIP_GROUPS),
        120,
    )
    assert column not in cohort.table


@pytest.mark.parametrize(
    "labels", [np.repeat(["CN", "AD"], 60), np.tile(["CN", "CN", "AD", "AD"], 30)]
)
def test_numbered_pairs_that_share_their_label_are_groups(labels, make_noise_table, load_tables):
    assert factorize_codes(
        load_tables(make_noise_table().assign(group=labels, zz=KINSHIP_GROUPS)).groups
    ) == factorize_codes(KINSHIP_GROUPS)


def test_either_parent_id_links_subjects_unless_it_is_zero(make_noise_table, load_tables):
    mother, father = np.zeros((2, 120), int)
    mother[[0, 1]], father[[1, 2]] = 51, 77
    cohort = load_tables(make_noise_table().assign(Mother_ID=mother, Father_ID=father))
    assert list(cohort.groups) == ["P0000"] * 3 + list(cohort.ids[3:])


def test_family_option_overrides_inference(make_noise_table, load_tables):
    table = make_noise_table().assign(street=np.arange(120) // 10, family_id=KINSHIP_GROUPS)
    assert factorize_codes(load_tables(table, family="street").groups) == factorize_codes(
        table["street"]
    )


@pytest.mark.parametrize("n_rows", [30, 60, 200])
def test_integer_features_and_categories_are_not_kinship_groups(
    n_rows, make_noise_table, load_tables
):
    for seed in range(5):
        table, rng = make_noise_table(n_rows, seed=seed), np.random.default_rng(seed)
        is_patient = table["group"] == "AD"
        table = table.assign(
            iq=rng.normal(100, 15, n_rows).round(),
            recall=(rng.normal(40, 6, n_rows) - 14 * is_patient).round(),
            speed=5 * rng.lognormal(5, 1, n_rows).round(),
            pressure=[f"{high}/80" for high in rng.integers(120, 140, n_rows)],
            clock=[f"{hour}:30" for hour in rng.integers(6, 22, n_rows)],
            rent=rng.choice([300, 450, 500, 650, 800, 900, 1000, 1200, 1500, 2000, 2500], n_rows),
            household=rng.integers(1, 6, n_rows),
            job=rng.choice([f"job {letter}" for letter in "abcdefghijkl"], n_rows),
        )
        cohort = load_tables(table)
        assert list(cohort.groups) == list(cohort.ids)
        assert {"iq", "recall", "speed", "rent"} < set(cohort.table)


def test_mostly_rounded_feature_is_not_a_kinship_group(load_tables):
    wine = load_wine(as_frame=True).frame
    cohort = load_tables(wine, label="target")
    assert ("proline" in cohort.table, len(set(cohort.groups))) == (True, len(wine))
