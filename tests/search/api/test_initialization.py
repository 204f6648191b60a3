"""`neurofold init` writes a file that gives the same study as its arguments."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from search import StudyError, check
from search.cli import _build_parser, _load_study, main
from search.cohort.synthetic import synthetic_cohort
from search.config.study import map_table_paths, read_study

pytestmark = pytest.mark.usefixtures("working_directory")

TRICKY_TEXT = [
    "a: b # c", "007", "1_000", "1e3", "0x1F", "null ", "~", "*ref", "&ref", "!tag x", "- item",
    "[a, b]", "{a}", "it's \"so\"", "back\\slash", "=", "<<", "2020-01-01", "größe 海馬 🧠",
    "line\nseed: 9", "next\x85seed: 9", "next\u2028seed: 9", "delete\x7f", "x " * 90 + "y",
]  # fmt: skip


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generate_cohort(n_subjects=60, n_visits=1, classes=("CN", "AD")):
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(n_subjects), n_visits)
    values = rng.normal(50, 5, (n_subjects, 8))[subjects] + rng.normal(0, 1, (len(subjects), 8))
    table = pd.DataFrame(values.round(3)).add_prefix("m")
    table.insert(0, "dx", np.array(classes)[subjects % len(classes)])
    table.insert(0, "id", [f"S{subject:03d}" for subject in subjects])
    return table


def assert_same_study(arguments, path="study.yaml"):
    assert main(["init", *arguments, "--out", path]) == 0
    expected = check(_load_study(_build_parser().parse_args(["check", *arguments])), quiet=True)
    actual = check(path, quiet=True)
    pd.testing.assert_frame_equal(actual.cohort.table, expected.cohort.table)
    for field in ("ids", "subjects", "groups", "labels", "feature_sets", "possible_sites"):
        np.testing.assert_equal(getattr(actual.cohort, field), getattr(expected.cohort, field))
    assert actual.cohort.explicit_features == expected.cohort.explicit_features
    actual_options, expected_options = (
        map_table_paths(plan.study, Path.resolve).model_dump(exclude={"name"})
        for plan in (actual, expected)
    )
    assert actual_options == expected_options
    return read_study(Path(path))


def test_inferred_subject_codes_and_positive_class_are_stated():
    table = generate_cohort(40, 3)
    table["animal_code"] = table.pop("id").map(lambda name: f"k{int(name[1:]) * 37 % 101}x")
    table.loc[::9, "m2"] = -4
    table["MMSE"] = np.arange(120) % 7 + 23
    table.to_csv("cohort.csv", index=False)
    study = assert_same_study(["cohort.csv", "--label", "DX"])
    assert (study.data.subject.column, study.data.missing) == ("animal_code", ("m2=-4",))
    assert (study.data.label, study.positive, list(study.data.features)) == ("dx", "AD", ["all"])
    text = Path("study.yaml").read_text()
    assert "all has 8 columns: m{0..7}" in text
    assert any("Not used" in line and "MMSE" in line for line in text.splitlines())


def test_a_site_inside_the_ids_is_stated():
    table = generate_cohort(120)
    is_north = (table["dx"] == "AD") ^ (np.arange(120) % 5 == 0)
    table["id"] = np.where(is_north, "NOR-", "SOU-") + table["id"]
    table.iloc[is_north, 2:] += 6
    table.to_csv("cohort.csv", index=False)
    (site,) = assert_same_study(["cohort.csv", "--label", "dx"]).data.possible_sites
    assert site.column == "id" and site.pattern


@pytest.mark.parametrize(
    "flags",
    [
        "--label m0",
        "--label dx --positive CN --id id --exclude m1 --missing=-9 --outer 5 --seed 3",
        "--label dx --site site --harmonize --confounds m7 --features m1 m2 m3 --repeats 0",
    ],
)
def test_flags_and_joined_tables_give_the_same_study_from_another_directory(flags):
    table = generate_cohort().assign(site=np.repeat(["a", "b", "c"], 20))
    table[["id", "dx", "site"]].to_csv("~labels.csv", index=False)
    table.drop(columns=["dx", "site"]).to_csv("scans [1].tsv", sep="\t", index=False)
    assert_same_study(["./scans [1].tsv", "~labels.csv", *flags.split()], "studies/first.yml")
    assert '"../scans [1].tsv"' in Path("studies/first.yml").read_text()


def test_a_study_file_with_follow_up_and_feature_sets_is_completed():
    table = synthetic_cohort(sizes={"MCI": 12, "CN": 12, "AD": 12}, visits=4)
    table.loc[(table["diagnosis"] == "MCI") & (table["months"] > 12), "diagnosis"] = "AD"
    table.to_csv("cohort.csv", index=False)
    Path("partial.yaml").write_text(
        "data:\n"
        "  tables: [{path: cohort.csv, decimal: .}]\n"
        "  label: diagnosis\n"
        "  follow_up: true\n"
        "  where: {AGE: {above: 0}}\n"
        "  features:\n"
        "    Both sets: {combine: [volumes, 007]}\n"
        "    '007': {columns: [AGE], confounds: [], space: {embeddings: [none]}}\n"
        "tasks: [[CN, AD]]\n"
        "space: {embeddings: {pca: {dimensions: [2, 5]}}, classifiers: [lda]}\n"
    )
    assert assert_same_study(["partial.yaml"]).data.visits == "baseline"


def test_confounds_can_be_edited():
    generate_cohort().to_csv("cohort.csv", index=False)
    main(["init", "cohort.csv", "--label", "dx", "--confounds", "m0"])
    path = Path("study.yaml")
    path.write_text(path.read_text().replace('confounds: ["m0"]', "confounds: [m1]"))
    assert check(path, quiet=True).cohort.feature_sets["confounds"] == ("m1",)


def test_text_stays_text_in_values_and_comments():
    table = generate_cohort(classes=("012", "yes: #1"))
    for text in TRICKY_TEXT:
        table[text] = 1  # listed in a comment, as constant
    table.to_csv("a #b\nseed: 9.csv", index=False)
    codes = [f"--missing={text}" for text in TRICKY_TEXT]
    study = assert_same_study(["a #b\nseed: 9.csv", "--label", "dx", "--positive", "012", *codes])
    assert (study.data.missing, study.positive, study.seed) == (tuple(TRICKY_TEXT), "012", 0)


def test_all_doubts_are_listed_at_once_and_must_be_confirmed(capsys):
    table = generate_cohort(30, 2, classes=("amyloid low", "amyloid high"))
    table["id"] += np.tile(["_1", "_2"], 30)
    table["m3"] = table["m3"].astype(object).mask(table.index == 4, "not done")
    table["result"] = (table["dx"] == "amyloid high") * 99 + table["m0"]
    table.to_csv("cohort.csv", index=False)
    assert main(["init", "cohort.csv", "--label", "dx"]) == 0
    assert "4 assumptions" in capsys.readouterr().out
    with pytest.raises(StudyError, match="`unconfirmed`"):
        check("study.yaml")

    path = Path("study.yaml")
    before, _, rest = path.read_text().partition("\nunconfirmed:\n")
    section, _, after = rest.partition("\n\n")
    options = [line[4:] for line in section.splitlines() if line.startswith("  - ")]
    assert options == ["subject", "missing", "positive", "exclude"]
    assert 'or, instead:  positive: "amyloid low"' in section
    path.write_text(f"{before}\n{after}")
    cohort = check(path, quiet=True).cohort
    assert len(set(cohort.subjects)) == 30
    assert cohort.table.shape == (60, 8) and cohort.table["m3"].isna().sum() == 1


def test_an_error_that_needs_a_table_option_is_written_to_the_file(capsys):
    with pd.ExcelWriter("cohort.xlsx") as writer:
        for sheet in ("first", "second"):
            generate_cohort().to_excel(writer, sheet_name=sheet, index=False)
    assert main(["init", "cohort.xlsx", "--label", "dx"]) == 0
    assert "does not run yet" in capsys.readouterr().out
    assert "several sheets" in Path("study.yaml").read_text()
    with pytest.raises(StudyError, match="several sheets"):
        check("study.yaml")


@pytest.mark.parametrize(
    "arguments",
    ["absent.csv --label dx", "cohort.csv --label typo", "cohort.csv --label dx --out study.txt"],
)
def test_a_mistyped_argument_writes_nothing(arguments):
    generate_cohort().to_csv("cohort.csv", index=False)
    assert main(["init", *arguments.split()]) == 2
    assert list(Path().iterdir()) == [Path("cohort.csv")]


def test_no_file_is_overwritten():
    generate_cohort().to_csv("cohort.csv", index=False)
    Path("study.yaml").write_text("mine")
    Path("link.yaml").symlink_to("absent.yaml")
    for name in ("study.yaml", "link.yaml"):
        assert main(["init", "cohort.csv", "--label", "dx", "--out", name]) == 2
    assert Path("study.yaml").read_text() == "mine"
    assert not Path("absent.yaml").exists()
