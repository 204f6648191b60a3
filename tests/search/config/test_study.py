import doctest

import pytest

from search import Study, StudyError, config
from search.config.study import dump_study, read_study

MINIMAL = "data: {tables: [cohort.csv], label: dx}\n"


def read_yaml(tmp_path, text, encoding="utf-8", overrides=None):
    (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    return read_study(tmp_path / "s.yaml", overrides)


def test_paths_are_relative_to_the_file_and_overrides_apply(tmp_path):
    study = read_yaml(
        tmp_path, MINIMAL, overrides={"data.label": "DX", "evaluation.outer": 5, "seed": 3}
    )
    assert study.data.tables[0].path == tmp_path / "cohort.csv"
    assert (study.name, study.data.label, study.evaluation.outer, study.seed) == ("s", "DX", 5, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(tmp_path, encoding):
    text = MINIMAL + "positive: dément\n"
    assert read_yaml(tmp_path, text.replace("\n", "\r\n"), encoding) == read_yaml(tmp_path, text)


def test_class_names_stay_strings(tmp_path):
    study = read_yaml(tmp_path, MINIMAL + "tasks: [[no, yes], [2, 1], [false, true], [01, 02]]\n")
    assert study.tasks == [["no", "yes"], ["2", "1"], ["false", "true"], ["01", "02"]]
    assert read_yaml(tmp_path, dump_study(study)) == study


def test_id_with_an_underscore_is_not_parsed_as_a_number(tmp_path):
    text = "data: {tables: a.csv, label: dx, where: {id: {other_than: [1001_2]}}}\nseed: 1_000"
    study = read_yaml(tmp_path, text)
    assert (study.data.where["id"].other_than, study.seed) == (("1001_2",), 1000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("evalution: {}", "unknown option 'evalution'. Did you mean 'evaluation'?"),
        ("evaluation: {repeat: 3}", "evaluation: unknown option 'repeat'. Did you mean 'repeats'?"),
        ("evaluation: {outer: lo}", "evaluation.outer: 'lo' is neither .* Did you mean 'loo'?"),
        ("evaluation: {repeats: -1}", "evaluation.repeats: input should be greater .*, not '-1'"),
        ("evaluation: {permutations: 5}", "cannot reach p = 0.05"),
        ("evaluation: {test_size: 2.5}", "neither a fraction nor an integer"),
        ("seed: 1\nseed: 2", "line 3 is not valid YAML: found duplicate key"),
        ("tasks: [*Hippocampus]", "quote patterns"),
        ("name: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("name: 2020-31-01", "not valid YAML: month must be"),
        ("name: &a [*a]", "expands to over"),
    ],
)
def test_invalid_option_is_reported(tmp_path, text, message):
    with pytest.raises(StudyError, match=message):
        read_yaml(tmp_path, MINIMAL + text)


def test_alias_expansion_is_bounded(tmp_path):
    lines = ["a0: &a0 [x, x]"] + [f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60)]
    with pytest.raises(StudyError, match="expands to over"):
        read_yaml(tmp_path, "\n".join(lines))


def test_constructor_raises_study_error():
    with pytest.raises(StudyError, match=r"data\.label is required"):
        Study(data={"tables": ["cohort.csv"]})


@pytest.mark.parametrize("module", [config.messages, config.study])
def test_docstring_examples(module):
    results = doctest.testmod(module)
    assert results.attempted > 0
    assert results.failed == 0
