import io
import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, roc_curve

from search import Study
from search.storage.directory import Revision
from search.storage.files import get_score_columns, read_table
from search.storage.results import load_results
from search.tracking import TrackingError
from search.tracking.content import build_study_runs
from search.wording.verdicts import describe_verdicts
from tests.studies import generate_table, make_data_options, run_in_process


def get_runs_of_kind(results, kind):
    return [run for run in build_study_runs(results).children if run.tags["kind"] == kind]


def read_artifact_table(run, name):
    (artifact,) = [artifact for artifact in run.artifacts if artifact.name == name]
    return read_table(io.BytesIO(artifact.content))


def select_rows(table, **values):
    return table[np.all([table[name] == value for name, value in values.items()], axis=0)]


def test_every_search_has_method_repeat_and_candidate_runs(multi_task_study):
    children = build_study_runs(multi_task_study).children
    kinds = Counter(run.tags["kind"] for run in children)
    evaluations = Counter(multi_task_study.results["evaluation"])
    assert kinds == {
        "method": evaluations["nested"],
        "paper": evaluations["paper"],
        "repeat": 2 * 2,
        "candidate": 2 * 20,
    }
    assert len({run.key for run in children}) == len(children)
    assert [run.params["method"] for run in children[:2]] == ["ensemble", "ensemble"]


def test_roc_curves_and_confusion_matrices_match_sklearn(multi_task_study):
    classes_by_task = {search.task: search.classes for search in multi_task_study.manifest.searches}
    for run in get_runs_of_kind(multi_task_study, "method")[::5] + get_runs_of_kind(
        multi_task_study, "repeat"
    ):
        task = run.params["task"]
        classes = classes_by_task[task]
        if run.tags["kind"] == "method":
            filters = {"method": run.params["method"], "evaluation": "nested"}
            auc = run.metrics["auc"]
        else:
            filters = {
                "method": "ensemble",
                "evaluation": "repeats",
                "split": int(run.params["repeat"]),
            }
            auc = run.metrics["repeat_auc"]
        rows = select_rows(multi_task_study.predictions, task=task, **filters)
        columns, areas = get_score_columns(classes), []
        for name, column in zip(classes[-len(columns) :], columns, strict=True):
            points = select_rows(read_artifact_table(run, "roc.csv"), **{"class": name})
            fpr, tpr, _ = roc_curve(rows["label"] == name, rows[column], drop_intermediate=False)
            np.testing.assert_allclose(points.iloc[:, 1:], np.c_[fpr, tpr])
            areas.append(np.trapezoid(tpr, fpr))
        assert auc == pytest.approx(np.mean(areas))
        confusion = read_artifact_table(run, "confusion.csv").set_index("label")
        assert tuple(confusion.index) == classes
        expected = confusion_matrix(rows["label"], rows["predicted"], labels=list(classes))
        np.testing.assert_array_equal(confusion, expected)


def test_only_nested_estimates_are_named_auc(multi_task_study):
    for run in build_study_runs(multi_task_study).children:
        assert ("auc" in run.metrics) == (run.tags["kind"] == "method")
    for run in get_runs_of_kind(multi_task_study, "paper"):
        names = [run.name, *run.metrics, *(artifact.name for artifact in run.artifacts)]
        assert all("optimis" in name for name in names)


def test_candidate_runs_include_the_top_ranks_and_every_family(multi_task_study):
    task = multi_task_study.manifest.searches[0].task
    runs = [
        run for run in get_runs_of_kind(multi_task_study, "candidate") if run.params["task"] == task
    ]
    table = select_rows(multi_task_study.candidates, task=task)
    scores = [run.metrics["inner_selection_auc"] for run in runs]
    assert scores[:6] == table["inner_auc"].nlargest(6).tolist()
    assert {run.params["embedding"] for run in runs} == set(table["embedding"])
    for run in runs:
        settings = {name: run.params[name] for name in ("neighbors", "dimensions", "C")}
        is_applicable = {
            "neighbors": run.params["embedding"] not in ("none", "pca"),
            "dimensions": run.params["embedding"] != "none",
            "C": run.params["classifier"] != "lda",
        }
        assert {name: value != "n/a" for name, value in settings.items()} == is_applicable
        assert settings["neighbors"] in ("6", "10", "n/a")
        assert run.params.keys() == runs[0].params.keys()


def test_final_best_candidate_is_logged_regardless_of_rank(multi_task_study):
    task, winners = multi_task_study.manifest.searches[0].task, multi_task_study.winners.copy()
    table = select_rows(multi_task_study.candidates, task=task).dropna(subset="inner_auc")
    winners.loc[winners["evaluation"] == "final", "candidate"] = table["candidate"][
        table["inner_auc"].idxmin()
    ]
    runs = get_runs_of_kind(replace(multi_task_study, winners=winners), "candidate")
    (best_run,) = [
        run for run in runs if run.tags["winner"] == "True" and run.params["task"] == task
    ]
    assert best_run.metrics["inner_selection_auc"] == table["inner_auc"].min()


def test_headline_run_matches_the_tables_and_verdicts(multi_task_study):
    study = build_study_runs(multi_task_study)
    for search, run in zip(multi_task_study.manifest.searches, study.children, strict=False):
        filters = {"task": search.task}
        row = select_rows(
            multi_task_study.results, **filters, method="ensemble", evaluation="nested"
        ).iloc[0]
        expected = row[["auc", "auc_low", "auc_high", "permutation_p"]].to_dict()
        for gain in select_rows(multi_task_study.comparisons, **filters, main=True).itertuples():
            expected[f"auc_gain.{gain.method}"] = gain.auc_gain
            expected[f"auc_gain_low.{gain.method}"] = gain.auc_gain_low
            expected[f"auc_gain_high.{gain.method}"] = gain.auc_gain_high
            assert run.tags[f"gain_verdict.{gain.method}"] == gain.verdict
        for part in select_rows(multi_task_study.weights, **filters).itertuples():
            expected[f"weight.{part.part}"] = part.weight
        assert len(expected) == 4 + 3 * 4 + 5
        assert expected.items() <= run.metrics.items()
        assert f"{run.tags['verdict']} {run.tags['gains']}" == " ".join(
            describe_verdicts(multi_task_study, search)
        )
    third = select_rows(multi_task_study.classes, method="ensemble", **{"class": "third"}).iloc[0]
    assert study.children[1].metrics["class_auc_low.third"] == third["auc_low"]
    assert study.children[0].metrics.items() <= study.parent.metrics.items()
    assert study.children[0].tags["verdict"] == study.parent.tags["verdict"]


def test_gain_over_a_custom_estimator_has_its_own_key(tmp_path):
    classifiers = {"lda": {}, "usual": {"estimator": "sklearn.naive_bayes.GaussianNB"}}
    study = Study(
        data=make_data_options(generate_table()),
        space={"embeddings": {"pca": {"dimensions": 2}}, "classifiers": classifiers},
        evaluation={"outer": 3, "inner": 3, "repeats": 0, "importance": False},
    )
    results = run_in_process(study, tmp_path)
    gains = select_rows(results.comparisons, main=True).set_index(["method", "baseline"])[
        "auc_gain"
    ]
    metrics = build_study_runs(results).parent.metrics
    assert metrics["auc_gain.pca_ensemble"] == gains["pca_ensemble", "none_ensemble"]
    assert metrics["auc_gain.pca_ensemble-over-usual"] == gains["pca_ensemble", "none+usual"]
    assert metrics["auc_gain.ensemble-over-usual"] == gains["ensemble", "none+usual"]


def test_regression_on_combined_feature_sets_is_logged_completely(regression_study):
    study = build_study_runs(regression_study)
    row = select_rows(
        regression_study.results, features="both", method="ensemble", evaluation="nested"
    ).iloc[0]
    names = [name + suffix for name in ("r2", "mae", "r") for suffix in ("", "_low", "_high")]
    metrics = study.parent.metrics
    assert row[names].to_dict().items() <= metrics.items()
    assert study.parent.params["parts"] == "a b, a-b"
    # The two feature sets have the same slug.
    weights = select_rows(regression_study.weights, features="both")["weight"].tolist()
    assert [metrics[f"weight.{slug}"] for slug in ("a-b.1", "a-b.2", "a-b-a-b")] == weights
    gains = select_rows(regression_study.comparisons, features="both", main=True)[
        "r2_gain"
    ].tolist()
    assert [metrics["r2_gain.over-a-b.1"], metrics["r2_gain.over-a-b.2"]] == gains
    assert len(get_runs_of_kind(regression_study, "repeat")) == 3 * 10
    assert [model.name for model in study.parent.models] == [
        f"{name} | combined" for name in ("both", "a b", "a-b")
    ]
    assert not any("auc" in name for run in study.children for name in run.metrics)


def test_extended_or_recomputed_study_gets_a_new_run(simple_study):
    def build_parent(**changes):
        manifest = simple_study.manifest.model_copy(update=changes)
        return build_study_runs(replace(simple_study, manifest=manifest)).parent

    recomputed = build_parent(
        numerics="newer", revisions=(Revision(folder="earlier/1", changed=()),)
    )
    assert build_parent(name="renamed").key == build_parent().key
    assert len({build_parent().key, build_parent(identity="grown").key, recomputed.key}) == 3
    assert recomputed.name == f"v2 {simple_study.manifest.name}"


def test_only_known_aggregate_files_are_marked_aggregate(tmp_path):
    study = Study(
        data=make_data_options(generate_table()),
        space={"embeddings": ["none"], "classifiers": ["lda"]},
        evaluation={"outer": 3, "inner": 3, "repeats": 0, "importance": False},
    )
    results = run_in_process(study, tmp_path)
    parent = build_study_runs(results).parent
    assert parent.models[0].is_aggregate
    for artifact in parent.artifacts:
        if artifact.is_aggregate and isinstance(artifact.content, Path):
            assert not re.search(r"scan\d|P0\d\d", artifact.content.read_text())
    (tmp_path / results.manifest.searches[0].model / "more.bin").write_bytes(b"anything")
    (model,) = build_study_runs(results).parent.models
    assert not model.is_aggregate
    assert "more.bin" in [path.name for path in model.content.files]


def test_user_defined_names_produce_valid_keys(multi_task_study):
    study = build_study_runs(multi_task_study)
    assert sum(name.startswith("auc.") for name in study.parent.metrics) == 2
    for run in (study.parent, *study.children):
        for key in (*run.metrics, *run.params, *run.tags):
            assert re.fullmatch(r"[\w.-]{1,250}", key, re.ASCII)
    assert study.children[0].params["features"] == multi_task_study.manifest.searches[0].features


@pytest.mark.parametrize("synthetic", [False, True])
def test_synthetic_data_is_marked_on_every_run(simple_study, synthetic):
    manifest = simple_study.manifest.model_copy(update={"synthetic": synthetic})
    study = build_study_runs(replace(simple_study, manifest=manifest))
    for run in (study.parent, *study.children):
        assert run.name.endswith("[synthetic]") == synthetic
        assert run.tags["synthetic"] == str(synthetic)


def test_figure_is_aggregate_only_if_its_kind_and_index_allow_it(simple_study, tmp_path):
    directory = shutil.copytree(simple_study.folder, tmp_path / "study")
    index = read_table(directory / "figures/index.csv").head(4).astype({"shows_subjects": object})
    index["shows_subjects"] = [False, True, None, False]
    index["kind"] = ["roc", "roc", "roc", "a new kind"]
    index.to_csv(directory / "figures/index.csv", index=False)
    is_aggregate = {
        artifact.name: artifact.is_aggregate
        for artifact in build_study_runs(load_results(directory)).parent.artifacts
    }
    assert [is_aggregate[name] for name in index["file"]] == [True, False, False, False]


def test_paths_outside_the_study_directory_are_rejected(simple_study, tmp_path):
    directory = shutil.copytree(simple_study.folder, tmp_path / "study")
    (tmp_path / "private.png").write_text("private")
    index = read_table(directory / "figures/index.csv").assign(file="../private.png")
    index.to_csv(directory / "figures/index.csv", index=False)
    with pytest.raises(TrackingError, match="is not a file in"):
        build_study_runs(load_results(directory))
