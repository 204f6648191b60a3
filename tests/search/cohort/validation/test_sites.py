import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2_contingency

from search.cohort import CORTICAL_REGIONS, load_cohort, resolve_tasks
from search.cohort.validation.association import build_class_contrasts, compute_association

REGIONS = [f"lh_{name}_thickness" for name in CORTICAL_REGIONS]


def generate_site_codes(table, agreement=0.85):
    """Return binary codes that equal the class in a fraction `agreement` of the rows."""
    agrees = np.random.default_rng(1).random(len(table)) < agreement
    return ((table["group"] == "AD") == agrees).to_numpy().astype(int)


def add_site_effects(table, site, size=1.0):
    features = table.columns[2:]
    shifts = np.random.default_rng(2).normal(0, size, (site.max() + 1, len(features)))
    return table.assign(**(table[features] + shifts[site]))


def get_task(cohort):
    return resolve_tasks(cohort, None, None)[0]


@pytest.mark.parametrize("columns", [12, REGIONS])
@pytest.mark.parametrize(
    ("name", "values"),
    [("Manufacturer", ["GE", "Siemens"]), ("acq_protocol", [1, 2]), ("Ort", ["Ulm", "Bonn"]),
     ("k", [7, 3]), ("B0", [1.5, 3.0]), ("upgraded", ["no", "yes"]),
     ("wave", [1, 2]), ("scan_year", [2011, 2019]), ("device_id", [45012, 66021])],
)  # fmt: skip
def test_site_is_inferred_under_any_name(name, values, columns, make_noise_table, load_tables):
    table = make_noise_table(columns=columns)
    site = generate_site_codes(table)
    cohort = load_tables(
        add_site_effects(table, site, 0.5).assign(**{name: np.array(values)[site]})
    )
    task = get_task(cohort)
    assert task.site_name == name
    assert pd.crosstab(task.site_codes, site).gt(0).sum().tolist() == [1, 1]
    assert list(next(iter(cohort.feature_sets.values()))) == list(table.columns[2:])


def test_numbered_sites_are_inferred_but_a_graded_score_is_not(make_noise_table, load_tables):
    table = make_noise_table(300, REGIONS)
    code = 3 * generate_site_codes(table) + np.arange(300) % 3
    assert get_task(load_tables(add_site_effects(table, code).assign(k=code))).site_name == "k"
    graded = table.assign(**table[REGIONS].sub(0.3 * code, axis=0), k=code)
    assert get_task(load_tables(graded)).site_name is None


def test_many_named_sites_and_incomplete_scanner_ids_are_inferred(make_noise_table, load_tables):
    table = make_noise_table(400, REGIONS)
    code = 20 * generate_site_codes(table) + np.arange(400) // 2 % 20
    assert (
        get_task(
            load_tables(add_site_effects(table, code).assign(k=[f"C{n}" for n in code]))
        ).site_name
        == "k"
    )
    machine = np.where(np.arange(400) % 3, generate_site_codes(table), np.nan)
    assert get_task(load_tables(table.assign(machine_no=machine))).site_name == "machine_no"


def test_feature_with_arbitrary_levels_is_a_site_if_it_shifts_the_others_and_is_not_listed(
    make_noise_table, load_tables
):
    table = make_noise_table()
    site = generate_site_codes(table)
    unit = np.array(["A", "B"])[site]
    assert "unit" in load_tables(table.assign(unit=unit)).feature_sets["all"]
    table = add_site_effects(table, site).assign(unit=unit)
    for options in ({"exclude": "unit"}, {"possible_sites": []}):
        assert get_task(load_tables(table, **options)).site_name is None
    assert "unit" not in load_tables(table).table
    explicit = load_tables(table, include="unit")
    assert ("unit" in explicit.table, get_task(explicit).site_name) == (True, None)


@pytest.mark.parametrize(
    ("name", "values", "shift"),
    [("sex", [0, 1], 1), ("APOE4", [0, 2], 1), ("rs429358", ["TT", "CT"], 1), ("g", ["F", "M"], 1),
     ("variant", ["E3E3", "E3E4"], 1), ("tremor", ["no", "yes"], 0), ("falls", [0, 1], 0),
     ("MAPT", ["H1/H1", "H1/H2"], 0), ("profile", ["A-T-", "A+T+"], 1), ("sexo", [1, 2], 1),
     ("years_of_study", [8, 16], 0), ("hospital_admissions", [0, 1], 0)],
)  # fmt: skip
def test_true_predictor_is_not_a_site(name, values, shift, make_noise_table, load_tables):
    table = make_noise_table()
    code = generate_site_codes(table)
    cohort = load_tables(
        add_site_effects(table, code, shift).assign(**{name: np.array(values)[code]})
    )
    assert (name in cohort.feature_sets["all"], get_task(cohort).site_name) == (True, None)


def test_many_symptom_columns_stay_features(make_noise_table, load_tables):
    table = make_noise_table()
    code = generate_site_codes(table)
    flips = np.random.default_rng(3).random((6, 120)) < 0.05
    symptoms = {f"sign_{letter}": code ^ flip for letter, flip in zip("abcdef", flips, strict=True)}
    assert (
        len(load_tables(add_site_effects(table, code).assign(**symptoms)).feature_sets["all"]) == 18
    )


def test_item_of_a_numbered_series_is_not_a_site(make_noise_table, load_tables):
    table = make_noise_table()
    code = generate_site_codes(table)
    genotypes = np.random.default_rng(3).integers(0, 3, (4, 120))
    genotypes[0] = code + genotypes[0] % 2
    table = add_site_effects(table, genotypes[0])
    items = {f"rs{index}": column for index, column in enumerate(genotypes, 7410)}
    assert not load_tables(table.assign(**items)).possible_sites
    items["k"] = items.pop("rs7410")
    assert list(load_tables(table.assign(**items)).possible_sites) == ["k"]


def test_site_independent_of_the_label_is_not_reported(make_noise_table, load_tables):
    table, site = make_noise_table(), np.arange(120) // 2 % 3
    task = get_task(load_tables(add_site_effects(table, site).assign(site=site), site="site"))
    assert (task.site_name, task.site_codes, task.notices) == (None, None, ())


def test_random_categories_are_not_sites(make_noise_table, load_tables):
    n_false_positives = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        others = {f"x{index}": rng.integers(index + 2, size=60) for index in range(6)}
        n_false_positives += (
            get_task(load_tables(make_noise_table(60, seed=seed).assign(**others))).site_name
            is not None
        )
    assert n_false_positives == 0


def test_source_file_is_a_site_unless_it_equals_the_class(
    make_noise_table, load_tables, save_table
):
    table = make_noise_table()
    site = generate_site_codes(table)
    task = get_task(
        load_tables(save_table(table[site == 0], "a.csv"), save_table(table[site == 1], "b.csv"))
    )
    assert (task.site_name, list(task.site_codes)) == ("the file that a row came from", list(site))
    task = get_task(
        load_tables(*(save_table(part, f"{name}.csv") for name, part in table.groupby("group")))
    )
    assert task.site_name is None
    assert "files of its own" in task.notices[0]


def test_complementary_site_variables_are_crossed(make_noise_table, load_tables):
    table = make_noise_table(400)
    other = (table["group"] == "AD") == (np.random.default_rng(5).random(400) < 0.8)
    table = table.assign(
        site=generate_site_codes(table), scanner=other, batch=generate_site_codes(table)
    )
    task = get_task(load_tables(table))
    assert (task.site_name, len(set(task.site_codes))) == ("site and scanner", 4)


def test_site_is_inferred_for_regression(make_noise_table, load_tables):
    table = make_noise_table()
    site = generate_site_codes(table)
    age = 60 + 10 * site + np.random.default_rng(4).normal(0, 5, 120)
    table = add_site_effects(table, site).drop(columns="group").assign(age=age, k=site)
    task = get_task(load_tables(table, label="age"))
    assert (task.site_name, list(task.site_codes)) == ("k", list(site))


def test_categorical_p_value_matches_pearson(make_noise_table):
    table = make_noise_table()
    site = (generate_site_codes(table, 0.6) + np.arange(120) // 2 % 3).astype(str).astype(object)
    is_patient = (table["group"] == "AD").to_numpy()
    p_value = compute_association(
        site, build_class_contrasts(table["id"].to_numpy(), [~is_patient, is_patient])
    ).p_value
    assert p_value == pytest.approx(chi2_contingency(pd.crosstab(site, is_patient)).pvalue, rel=0.1)


@pytest.mark.parametrize("template", ["{site}_{row:04d}", "{site}{row}", "x-{row}-{site}"])
def test_token_of_the_ids_is_a_site(template, make_noise_table, load_tables):
    table = make_noise_table()
    site = generate_site_codes(table)
    table["id"] = [template.format(site=["NYU", "UCLA"][s], row=i) for i, s in enumerate(site)]
    assert not load_tables(table).possible_sites
    cohort = load_tables(add_site_effects(table, site, 0.5))
    assert list(get_task(cohort).site_codes) == [int("UCLA" in text) for text in cohort.ids]
    assert len(cohort.data.possible_sites) == 1
    assert list(get_task(load_cohort(cohort.data)).site_codes) == list(get_task(cohort).site_codes)


@pytest.mark.parametrize(("dtype", "drop_first"), [(int, True), (bool, False)])
def test_exclusive_indicators_are_one_site(dtype, drop_first, make_noise_table, load_tables):
    table = make_noise_table(240)
    site = 3 * generate_site_codes(table) + np.arange(240) % 3
    indicators = pd.get_dummies(site, prefix="k", dtype=dtype, drop_first=drop_first)
    assert set(indicators) < set(load_tables(table.join(indicators)).feature_sets["all"])
    inferred = load_tables(add_site_effects(table, site, 0.5).join(indicators))
    assert inferred.data.possible_sites == (tuple(indicators),)
    for cohort in (inferred, load_cohort(inferred.data)):
        assert cohort.feature_sets["all"] == tuple(table.columns[2:])
        assert list(pd.factorize(get_task(cohort).site_codes)[0]) == list(pd.factorize(site)[0])


@pytest.mark.parametrize("name", ["NACCADC", "redcap_data_access_group", "54-2.0", "p54_i2"])
def test_documented_site_fields_need_no_evidence(name, make_noise_table, load_tables):
    table = make_noise_table().assign(**{name: 11025 + np.arange(120) % 3})
    assert list(load_tables(table).possible_sites) == [name]
    assert not load_tables(table, exclude=name).possible_sites


def test_freesurfer_version_is_a_site(make_noise_table, load_tables, save_table, tmp_path):
    table = make_noise_table(40)
    site = generate_site_codes(table)
    for subject, volume, code in zip(table["id"], table["m0"], site, strict=True):
        text = f"# cvs_version {7 + code}.1.0\n# ColHeaders Volume_mm3 StructName\n"
        save_table(f"{text}{400 * volume} Left-Hippocampus", f"fs/{subject}/stats/aseg.stats")
    task = get_task(load_tables(tmp_path / "fs", table[["id", "group"]]))
    assert (task.site_name, list(task.site_codes)) == ("cvs_version", list(site))
