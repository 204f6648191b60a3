import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier
from sklearn.metrics import get_scorer, roc_auc_score

from search import Study, StudyError, load_model, predict
from search.api.classifier import _load_pyfunc
from search.cli import main
from search.storage.directory import Manifest
from search.storage.files import read_table
from search.storage.results import read_validations
from tests.studies import SMALL_SPACE, generate_table, make_data_options, run_in_process

FAST_EVALUATION = {"repeats": 0, "importance": False, "baseline": False, "inner": 4}


def make_clinical_table(seed, prefix="P", **options):
    rng = np.random.default_rng(seed)
    table = generate_table(seed=seed, **options)
    table[["id", "subject"]] = prefix + table[["id", "subject"]]
    table["genotype"] = rng.choice(["e3", "e4"], len(table))
    table["centre"] = rng.choice(["north", "south"], len(table))
    table["years"] = rng.normal(70, 5, len(table))
    table.loc[3, "m2"] = -9999
    return table


def make_study(table, space=SMALL_SPACE, **evaluation):
    data = make_data_options(
        table, site="centre", harmonize=True, confounds=["years"], missing=[-9999]
    )
    return Study(data=data, space=space, evaluation=FAST_EVALUATION | evaluation)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    study = make_study(make_clinical_table(0), outer=4, threshold="otsu")
    return run_in_process(study, tmp_path_factory.mktemp("study")).folder


@pytest.mark.parametrize(
    ("family", "classifier"),
    [
        ("none", "gaussian_svm"),
        ("pca", "svm"),
        ("lle", "elastic_net"),
        ("isomap", "lda"),
        ("pgdm_isomap", "lda"),
    ],
)
def test_model_trained_without_a_subject_reproduces_their_nested_score(
    tmp_path, family, classifier
):
    method = "search" if family in ("pca", "isomap") else "ensemble"
    table = make_clinical_table(0)
    space = {"embeddings": {family: SMALL_SPACE["embeddings"][family]}, "classifiers": [classifier]}
    nested = run_in_process(make_study(table, space), tmp_path / "all").predictions
    run_in_process(make_study(table.drop(3), space, outer=2, model=method), tmp_path / "rest")
    expected = nested[(nested["id"] == table["id"][3]) & (nested["method"] == method)].iloc[0]
    actual = predict(tmp_path / "rest", table.loc[[3]], mlflow=False).predictions.iloc[0]
    assert actual["score"] == pytest.approx(expected["score"], abs=1e-5)
    assert actual["predicted"] == expected["predicted"]


def test_model_without_skill_warns(directory, tmp_path):
    empty = {"embeddings": ["none"], "classifiers": {"elastic_net": {"C": 1e-4, "l1_ratio": 1}}}
    run_in_process(make_study(make_clinical_table(0), empty, outer=2), tmp_path)
    new_subjects = make_clinical_table(1, "N").drop(columns="dx")
    without_skill, with_skill = (
        predict(item, new_subjects, mlflow=False) for item in (tmp_path, directory)
    )
    assert without_skill.predictions["probability_AD"].tolist() == pytest.approx(
        [16 / 36] * len(new_subjects)
    )
    assert "no skill" in " ".join(without_skill.notices)
    assert "no skill" not in " ".join(with_skill.notices)
    for load in (
        lambda: load_model(tmp_path),
        lambda: _load_pyfunc(next((tmp_path / "models").glob("1-*"))).get_raw_model(),
    ):
        with pytest.warns(UserWarning, match="is a guess"):
            assert load().score_table(new_subjects)["warning"].str.contains("guesses").all()


def test_empty_final_model_warns_although_other_folds_had_skill(tmp_path):
    table = generate_table(effect=0.3, seed=2)
    space = {
        "embeddings": {"pgdm_isomap": SMALL_SPACE["embeddings"]["pgdm_isomap"]},
        "classifiers": {"elastic_net": {"C": 0.15, "l1_ratio": 1}, "lda": {"shrinkage": 0.5}},
    }
    evaluation = {"outer": 3, "repeats": 0, "importance": False, "model": "search"}
    results = run_in_process(
        Study(data=make_data_options(table), space=space, evaluation=evaluation), tmp_path
    )
    assert results.results.set_index("method")["auc"]["search"] > 0.5
    without_skill = predict(tmp_path, table.drop(columns="dx"), mlflow=False)
    assert set(without_skill.predictions["score"]) == {0}
    assert "is a guess" in " ".join(without_skill.notices)


def test_command_and_estimator_agree_exactly(directory, tmp_path, monkeypatch):
    new_subjects = make_clinical_table(1, "N")
    new_subjects[new_subjects.columns[::-1]].rename(columns={"m1": "M1"}).to_csv(
        tmp_path / "new.csv", index=False
    )
    command = [
        "predict",
        directory,
        tmp_path / "new.csv",
        "--out",
        tmp_path / "out.csv",
        "--no-mlflow",
    ]
    assert main(list(map(str, command))) == 0
    written = read_table(tmp_path / "out.csv")

    for loader in ("load", "loads"):
        monkeypatch.setattr(pickle, loader, None)
    model = load_model(directory)
    monkeypatch.undo()
    assert is_classifier(model)
    assert list(written["id"]) == list(new_subjects["id"])
    assert list(model.predict(new_subjects)) == list(written["predicted"])
    probabilities = written[[f"probability_{name}" for name in model.classes_]]
    np.testing.assert_array_equal(model.predict_proba(new_subjects), probabilities)
    assert list(model.classes_[(probabilities.to_numpy() / [16, 20]).argmax(axis=1)]) == list(
        written["predicted"]
    )
    expected = roc_auc_score(new_subjects["dx"] == "AD", written["score"])
    assert get_scorer("roc_auc")(model, new_subjects, new_subjects["dx"]) == pytest.approx(expected)
    with pytest.raises(StudyError, match="final"):
        model.fit(new_subjects, new_subjects["dx"])


def test_validation_excludes_training_subjects(directory):
    training, unseen = make_clinical_table(0), make_clinical_table(1, "N")
    returning = make_clinical_table(2).iloc[:3].assign(id=["a", "b", "c"])
    renamed = training.iloc[-2:].assign(id=["x", "y"], subject=["x", "y"])
    mixed = predict(
        directory, pd.concat([unseen, returning, renamed], ignore_index=True), mlflow=False
    )
    assert set(mixed.predictions.query("in_training")["id"]) == set("abcxy")
    rows = mixed.predictions.query("not in_training")
    (validation,) = mixed.validation.itertuples()
    assert validation.subjects == len(unseen)
    assert validation.auc == pytest.approx(roc_auc_score(rows["label"] == "AD", rows["score"]))
    assert validation.auc_low < validation.auc < validation.auc_high
    assert predict(directory, training, mlflow=False).validation.empty


def test_near_duplicates_under_new_ids_are_not_validated(directory, tmp_path):
    rescans = make_clinical_table(0, "R")[10:30]
    rescans.loc[:, "m0":"m7"] += np.random.default_rng(0).normal(0, 0.02, (20, 8))
    new_subjects = pd.concat([make_clinical_table(1, "N"), rescans], ignore_index=True)
    result = predict(directory, new_subjects, mlflow=False)
    assert set(result.predictions.query("in_training")["id"]) == set(rescans["id"])
    assert result.validation["subjects"][0] == 36
    without_tables = shutil.copytree(
        directory, tmp_path / "study", ignore=shutil.ignore_patterns("tables")
    )
    assert "could not be detected" in " ".join(
        predict(without_tables, new_subjects, mlflow=False).notices
    )


def test_predictions_keep_the_row_order(directory):
    new_subjects = make_clinical_table(1, "N", visits=2).sample(frac=1, random_state=0)
    scored = predict(directory, new_subjects, mlflow=False).predictions
    assert list(scored["id"]) == list(new_subjects["id"])
    np.testing.assert_allclose(
        scored["score"], load_model(directory).score_table(new_subjects)["score"]
    )


def test_rows_far_from_the_cohort_are_flagged(directory):
    new_subjects = make_clinical_table(1, "N").drop(columns="dx")
    new_subjects.loc[0, "m5"] *= 1000
    new_subjects.loc[1, "m0":"m7"] = np.nan
    new_subjects["years"] = new_subjects["years"].clip(65, 75)
    new_subjects.loc[2, "years"] = 25
    warnings = predict(directory, new_subjects, mlflow=False).predictions["warning"]
    assert "outlier in m5" in warnings[0]
    assert "missing" in warnings[1]
    assert warnings[2].startswith("years outside the training range")
    assert (warnings[3:] == "").all()


def test_chunked_scoring_reports_the_original_row_number(tmp_path, monkeypatch):
    table, space = generate_table(), {"embeddings": ["none"], "classifiers": ["lda"]}
    run_in_process(
        Study(
            data=make_data_options(table), space=space, evaluation=FAST_EVALUATION | {"outer": 2}
        ),
        tmp_path,
    )
    model = load_model(tmp_path)
    unchunked = model.decision_function(table)
    monkeypatch.setattr("search.prediction.CHUNK_CELLS", 40)
    monkeypatch.setattr("search.cohort.readers.raw_table.MAX_ROWS", 10)  # applies only to files
    np.testing.assert_allclose(model.decision_function(table), unchunked, atol=1e-12)
    table.loc[22, "m1"] = np.inf
    with pytest.raises(StudyError, match="in data row 23,"):
        model.predict(table)


def test_missing_column_is_named(directory):
    new_subjects = make_clinical_table(1, "N").drop(columns="m4")
    with pytest.raises(StudyError, match="m4"):
        predict(directory, new_subjects, mlflow=False)
    with pytest.raises(StudyError, match="m4"):
        load_model(directory).predict(new_subjects)


def test_predictions_never_overwrite_another_file(directory, tmp_path, capsys):
    new_subjects, output_path = tmp_path / "new.csv", tmp_path / "out.csv"
    make_clinical_table(1, "N").to_csv(new_subjects, index=False)

    def run_predict(*tables):
        return main(
            ["predict", str(directory), *map(str, tables), "--out", str(output_path), "--no-mlflow"]
        )

    assert run_predict(new_subjects) == run_predict(new_subjects) == 0
    before = output_path.read_bytes()
    assert run_predict(new_subjects, output_path) == run_predict(tmp_path / "*.csv") == 2
    assert capsys.readouterr().err.count("is one of the tables") == 2
    assert output_path.read_bytes() == before
    pd.read_csv(output_path).assign(remark="mine").to_csv(output_path, index=False)
    assert run_predict(new_subjects) == 2
    assert "is not an earlier prediction" in capsys.readouterr().err
    assert "remark" in pd.read_csv(output_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-5],
        lambda text: "".join(text.splitlines(keepends=True)[:20]),
        lambda text: text.splitlines()[0],
        lambda text: text.replace(",subject,", ",other,"),
        lambda text: text.replace("Pscan0001", "Pscan0002"),
    ],
)
def test_damaged_training_subjects_table_is_rejected(directory, tmp_path, damage):
    path = shutil.copytree(directory, tmp_path / "study") / "enrolment.csv"
    path.write_text(damage(path.read_text()))
    with pytest.raises(StudyError, match=r"enrolment\.csv is (missing or )?damaged"):
        predict(path.parent, make_clinical_table(0), mlflow=False)


@pytest.mark.parametrize("harmonize", [True, False])
def test_validation_is_stored_overall_and_by_site(tmp_path, harmonize):
    data = make_data_options(
        make_clinical_table(0).assign(m2=0), site="centre", harmonize=harmonize
    )
    space = {"embeddings": ["none"], "classifiers": ["lda"]}
    run_in_process(
        Study(data=data, space=space, evaluation=FAST_EVALUATION | {"outer": 2}), tmp_path
    )
    new_subjects = make_clinical_table(1, "N")
    new_subjects.loc[:2, "centre"] = "007"
    for _ in range(2):
        result = predict(tmp_path, new_subjects, new_sites="as_is", mlflow=False)
    manifest = Manifest.read(tmp_path)
    (validation,) = read_validations(tmp_path, manifest)
    assert validation.metrics["auc"][0] == pytest.approx(result.validation["auc"][0])
    by_site = validation.metrics.query("variable == 'site'").set_index("level")
    assert by_site["rows"].to_dict() == new_subjects["centre"].value_counts().to_dict()
    north = result.predictions.set_index("id").loc[new_subjects.query("centre == 'north'")["id"]]
    curve = validation.roc.query("level == 'north'")
    expected = pytest.approx(roc_auc_score(north["label"] == "AD", north["score"]))
    assert by_site.loc["north", "auc"] == expected
    assert np.trapezoid(curve["true_positive_rate"], curve["false_positive_rate"]) == expected
    assert by_site.loc["007", ["auc", "specificity"]].isna().tolist() == [True, False]

    models = [tmp_path / item.model / "arrays.npz" for item in manifest.searches]
    shutil.copyfile(models[1], models[0])
    assert read_validations(tmp_path, manifest) == []


def test_unwritable_directory_still_predicts(directory, tmp_path):
    copy = shutil.copytree(
        directory, tmp_path / "study", ignore=shutil.ignore_patterns("validations")
    )
    (copy / "validations").touch()  # unlike a read-only mode, this also blocks root
    result = predict(copy, make_clinical_table(1, "N"), mlflow=False)
    assert len(result.validation) == 1
    assert "is not stored" in result.notices[-1]


def test_training_subjects_are_recognised_without_leading_zeros(tmp_path):
    table = generate_table().assign(subject=[f"{index:04}" for index in range(36)])
    space = {"embeddings": {"none": {}}, "classifiers": ["lda"]}
    run_in_process(
        Study(data=make_data_options(table), space=space, evaluation=FAST_EVALUATION), tmp_path
    )
    rescans = generate_table(seed=1).assign(id="new" + table["id"], subject=range(26, 62))
    scored = predict(tmp_path, rescans, mlflow=False).predictions
    assert set(scored["id"][scored["in_training"]]) == set(rescans["id"][:10])


def test_label_synonyms_are_matched_and_unknown_labels_are_counted(directory):
    new_subjects = make_clinical_table(1, "N").replace({"dx": {"AD": "Dementia"}})
    new_subjects.loc[:2, "dx"] = "FTD"
    notices = " ".join(predict(directory, new_subjects, mlflow=False).notices)
    assert "3 rows are not validated, as their label is no class of the model: FTD" in notices
    assert "Validated on 17 CN, 16 AD" in notices


def test_scan_with_two_labels_is_rejected(directory):
    new_subjects = make_clinical_table(1, "N")
    with pytest.raises(StudyError, match="conflicting rows"):
        predict(
            directory, pd.concat([new_subjects, new_subjects[:1].assign(dx="AD")]), mlflow=False
        )


def test_unknown_category_and_empty_column_are_reported(directory):
    new_subjects = (
        make_clinical_table(1, "N").replace({"genotype": {"e4": "E4+"}}).assign(m2=np.nan)
    )
    result = predict(directory, new_subjects, mlflow=False)
    warned = result.predictions["warning"].str.contains("genotype is none of the training values")
    assert list(warned) == list(new_subjects["genotype"] == "E4+")
    assert any("empty, such as m2" in notice for notice in result.notices)


def test_model_accepts_columns_without_the_study_prefix(tmp_path):
    table = generate_table()
    table.to_csv(tmp_path / "pet.csv", index=False)
    data = make_data_options(table) | {"tables": [{"path": tmp_path / "pet.csv", "prefix": "pet_"}]}
    space = {"embeddings": ["none"], "classifiers": ["lda"]}
    run_in_process(Study(data=data, space=space, evaluation={"outer": 3}), tmp_path / "out")
    expected = predict(tmp_path / "out", tmp_path / "pet.csv", mlflow=False).predictions["score"]
    np.testing.assert_allclose(load_model(tmp_path / "out").score_table(table)["score"], expected)
