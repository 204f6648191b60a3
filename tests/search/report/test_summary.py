from dataclasses import replace

import pytest

from search import Study, load_model
from search.config.messages import StudyError
from search.config.study import ReportConfig
from search.report.view import apply_class_names
from search.storage.directory import Revision
from search.wording.verdicts import describe_verdicts
from tests.search.report.pages import ReportPage, read_svg_text, render_section


def test_summary_shows_primary_ensemble_and_shared_verdicts(full_study):
    text = ReportPage(full_study).first_screen
    rows = full_study.results.query("method == 'ensemble' and evaluation == 'nested'")
    main, _, confounds = rows.query("task == 'CN vs AD'").itertuples()
    assert f"“main” (14 columns): AUC of {main.auc:.2f} (95% interval {main.auc_low:.2f} to" in text
    assert f"confounds alone (age) give an AUC of {confounds.auc:.2f}" in text
    for search in (record for record in full_study.manifest.searches if record.features == "main"):
        assert all(sentence in text for sentence in describe_verdicts(full_study, search))
    assert "It tests for any association" in text


@pytest.mark.parametrize(
    ("outer", "low", "ending"),
    [
        (5, 0.45, "above 0.5."),
        (5, 0.55, "above 0.5 within sites."),
        ("site", 0.45, "above 0.5 at new sites."),
    ],
)
def test_verdict_names_the_scope_in_which_it_failed(site_study, outer, low, ending):
    rows = site_study.results.assign(auc_low=low, better_than_chance=False, permutation_p=0.01)
    evaluation = site_study.study.evaluation.model_copy(update={"permutations": 0})
    study = site_study.study.model_copy(update={"evaluation": evaluation})
    search = site_study.manifest.searches[0].model_copy(update={"outer": outer})
    text = describe_verdicts(replace(site_study, results=rows, study=study), search)[0]
    assert text.endswith(ending)


def test_negligible_weights_are_not_listed(full_study):
    weights = full_study.weights.assign(
        final_weight=0.002 + 0.996 * (full_study.weights["part"] == "pca")
    )
    section = render_section(replace(full_study, weights=weights), "model")
    assert "a blend of PCA (100%). Its" in section.paragraphs[0]
    card = load_model(full_study.folder, "CN vs AD").model.card
    card = card.model_copy(update={"weights": {"lle": 0.002, "pca": 0.2, "none": 0.798}})
    assert card.description == "a blend of none 80%, pca 20%"


def test_reference_does_not_change_primary_feature_set(full_study):
    reference = full_study.study.evaluation.reference.model_copy(update={"features": "caudate"})
    evaluation = full_study.study.evaluation.model_copy(update={"reference": reference})
    changed = replace(
        full_study, study=full_study.study.model_copy(update={"evaluation": evaluation})
    )
    assert "“main”" in render_section(changed, "summary").paragraphs[0].partition(":")[0]


def test_revision_notice_comes_first(full_study):
    revisions = (Revision(folder="earlier/1", changed=("space",)),)
    changed = replace(
        full_study, manifest=full_study.manifest.model_copy(update={"revisions": revisions})
    )
    first = render_section(changed, "summary").paragraphs[0]
    assert "changed after a result had been seen (space)" in first


def test_paper_repeats_are_compared_with_repeats(full_study):
    rows = full_study.results.query(
        "task == 'CN vs AD' and features == 'main' and method == 'ensemble'"
    )
    auc = rows.set_index("evaluation")["auc"]
    expected = f"train/test repeats, is {auc['paper']:.2f} against {auc['repeats']:.2f} in CN vs AD"
    assert expected in ReportPage(full_study).first_screen


def test_class_names_apply_to_report_but_not_stored_tables(site_study):
    page = ReportPage(site_study)
    assert "control vs patient, from" in page.first_screen
    assert "1 vs 2" not in page.text
    assert page.get_table("Subjects by site")[1:3] == [
        ["Site", "control", "patient"],
        ["a", "15", "15"],
    ]
    (confusion,) = site_study.folder.glob("figures/1-1-vs-2-*confusion*.svg")
    assert "patient" in read_svg_text(confusion)
    assert set(site_study.predictions["label"]) == {"1", "2"}


@pytest.mark.parametrize(
    ("names", "notice", "classes"),
    [
        ({"1": "well", "3": "ill"}, "lists 3, which is no class", ("well", "2")),
        ({"1": "2"}, "two classes one name", ("1", "2")),
    ],
)
def test_unusable_class_name_gives_notice(site_study, names, notice, classes):
    study = site_study.study.model_copy(update={"report": ReportConfig(class_names=names)})
    renamed, _ = apply_class_names(replace(site_study, study=study), [])
    assert notice in renamed.manifest.notices[0]
    assert renamed.manifest.searches[0].classes == classes


def test_prevalence_must_be_below_one():
    with pytest.raises(StudyError, match=r"report\.prevalence.*less than 1"):
        Study(data={"tables": "a.csv", "label": "dx"}, report={"prevalence": 10})
