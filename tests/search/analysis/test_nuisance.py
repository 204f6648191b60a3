"""Verdicts must hold at equal nuisance variables, and be about new sites if those are held out."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from search import Study
from search.planning.builder import build_plan
from search.wording.verdicts import describe_verdicts
from tests.studies import generate_table, make_data_options, run_in_process

N_ROWS = 160
SPACE = {"embeddings": {"none": {}, "trees": {}}, "classifiers": ["lda"]}
EVALUATION = {"outer": 4, "repeats": 0, "importance": False}


def generate_aged_table(effect=0.0, n_features=8):
    """Return a table in which patients are older, and a random generator for further columns."""
    rng = np.random.default_rng(1)
    table = generate_table((("CN", 80), ("AD", 80)), n_features, effect)
    table["age"] = 70 + 5 * rng.normal(1.6 * (table["dx"] == "AD"))
    return table, rng


def make_study(table, space=SPACE, evaluation=None, **data):
    evaluation = EVALUATION | (evaluation or {})
    return Study(data=make_data_options(table, **data), space=space, evaluation=evaluation)


def run_study(directory, study):
    """Return the output, the ensemble's row of results.csv and the verdicts' text."""
    output = run_in_process(study, directory)
    search = output.manifest.searches[0]
    rows = output.results.query("method == 'ensemble' and features == @search.features")
    return output, rows.iloc[0], " ".join(describe_verdicts(output, search))


def test_confound_that_survives_the_correction_is_no_signal(tmp_path):
    table, _ = generate_aged_table()
    table.loc[:, "m0":"m3"] = np.digitize(
        table.loc[:, "m0":"m3"].add((table["age"] - 74) / 4, axis=0), [-1, 0, 1]
    )
    study = make_study(table, confounds=["age"])
    output, row, text = run_study(tmp_path, study)
    assert row["auc_low"] > 0.6
    assert row["auc_adjusted_low"] < 0.5 < row["auc_adjusted_high"]
    assert not row["better_than_chance"]
    assert f"At equal age, the ensemble's AUC is {row['auc_adjusted']:.2f} (" in text
    assert output.results.query("features == 'confounds'")["better_than_chance"].all()

    predictions = output.predictions.query("method == 'ensemble' and features == @row.features")
    predictions = predictions.set_index("id").loc[table["id"]]
    aucs, n_pairs = [], []
    for _, stratum in predictions.groupby(build_plan(study).searches[0].problem.strata):
        if (is_patient := stratum["label"] == "AD").nunique() == 2:
            aucs.append(roc_auc_score(is_patient, stratum["score"]))
            n_pairs.append(is_patient.sum() * (~is_patient).sum())
    assert row["auc_adjusted"] == pytest.approx(np.average(aucs, weights=n_pairs))


def test_signal_beside_a_confound_is_found(tmp_path):
    table, _ = generate_aged_table(effect=1.5)
    _, row, _ = run_study(tmp_path, make_study(table, confounds=["age"]))
    assert row["better_than_chance"]
    assert row["auc_adjusted_low"] > 0.5


def test_gain_must_hold_at_equal_confounds(tmp_path):
    table, rng = generate_aged_table()
    for name in ("r0", "r1", "r2"):
        table[name] = np.digitize(table["age"] + rng.normal(size=N_ROWS), [70, 74, 78])
    features = {"ratings": ["r0", "r1", "r2"], "noise": ["m0", "m1", "m2"]}
    output, _, text = run_study(tmp_path, make_study(table, confounds=["age"], features=features))
    gain = output.comparisons.query("main and baseline_features == 'noise'").iloc[0]
    assert gain["auc_gain_low"] > 0 > gain["auc_gain_adjusted_low"]
    assert gain["verdict"] == "undecided"
    assert "at equal age." in text


def test_few_comparable_subjects_give_a_wide_interval(tmp_path):
    table, rng = generate_aged_table(effect=20)
    table["age"] = 60 + 10 * (table["dx"] == "AD") + 10 * rng.random(N_ROWS)
    table.loc[0, "age"] = 75
    study = make_study(table, {"embeddings": ["none"]}, confounds=["age"], include=["m0", "m1"])
    _, row, _ = run_study(tmp_path, study)
    assert row["auc_adjusted_low"] < 0.5


def test_informative_missingness_is_named_and_is_no_signal(tmp_path):
    table, rng = generate_aged_table(n_features=60)
    rates = np.where(table["dx"] == "AD", 0.1, 0.02)[:, None]
    table.loc[:, "m0":"m59"] = table.loc[:, "m0":"m59"].mask(rng.random((N_ROWS, 60)) < rates)
    output, row, text = run_study(tmp_path, make_study(table.drop(columns="age")))
    assert row["permutation_p"] > 0.05
    assert "At equal missingness, the ensemble's AUC is" in text
    assert any("equal missingness" in notice for notice in output.manifest.notices)


def test_regression_is_adjusted_too(tmp_path):
    table, rng = generate_aged_table()
    table["dx"] = table["age"] + rng.normal(0, 4, N_ROWS)
    table["m0"] = np.digitize(table["age"], [70, 74, 78])
    _, row, _ = run_study(tmp_path, make_study(table, {"embeddings": ["none"]}, confounds=["age"]))
    assert row["r2_low"] > 0.3
    assert not row["better_than_chance"]


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_effects_that_transfer_beat_chance_at_new_sites(tmp_path, is_shared):
    table, _ = generate_aged_table()
    sites = np.arange(N_ROWS) % 5
    directions = np.eye(8)[sites * (not is_shared)] + 0.05
    table.loc[:, "m0":"m7"] += 2.5 * directions * np.where(table[["dx"]] == "AD", 0.5, -0.5)
    table = table.drop(columns="age").assign(centre=np.array(list("ABCDE"))[sites])
    study = make_study(table, evaluation={"outer": "site"}, site="centre")
    _, row, text = run_study(tmp_path, study)
    assert row["permutation_p"] <= 0.05
    assert row["auc_within_sites"] > 0.5
    assert row["better_than_chance"] == is_shared
    assert ("not shown to be above 0.5 at new sites" in text) != is_shared


def make_combined_study(features):
    table, _ = generate_aged_table()
    return make_study(
        table,
        {"embeddings": ["none"], "classifiers": {"lda": {"shrinkage": [0.5]}}},
        {"outer": 2, "inner": 2, "permutations": 19},
        features={"both": {"combine": list(features)}} | features,
    )


def test_combined_set_shares_permutations_with_parts_of_equal_strata():
    parts = {name: {"columns": [name], "confounds": ["age"]} for name in ("m0", "m1")}
    searches = build_plan(make_combined_study(parts)).searches
    assert {search.n_permutations for search in searches} == {19}
    assert len({search.problem.permute_target(1).values.tobytes() for search in searches}) == 1


def test_confound_of_one_part_stays_a_predictor_of_the_other_under_permutations(tmp_path):
    parts = {"scan": {"columns": ["m0", "m1"], "confounds": ["age"]}, "clinic": ["age"]}
    output, _, text = run_study(tmp_path, make_combined_study(parts))
    verdicts = output.results.query("method == 'ensemble'").set_index("features")
    expected = {"both": True, "scan": False, "clinic": True}
    assert verdicts["better_than_chance"].to_dict() == expected
    assert set(output.permutations["features"]) == {"scan", "clinic"}
    assert "is better than chance" in text
    assert any("default association test" in notice for notice in output.manifest.notices)
    assert "Where “both” and its parts were adjusted" in " ".join(output.procedures["text"])
