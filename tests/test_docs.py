import re
import runpy
import sys
import types
from importlib import import_module
from pathlib import Path

import pytest

from search import Study, load_model
from search.config.study import read_study
from search.storage import schema
from tests.studies import generate_table, make_data_options, run_in_process
from trials.families import FAMILIES
from trials.targets import TARGET_TYPES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_option_is_documented():
    generator = runpy.run_path(str(ROOT / "docs/generate_options.py"))
    assert generator["PAGE"].read_text() == generator["render_page"](), (
        "run docs/generate_options.py"
    )


@pytest.mark.parametrize("page", ["study-file.md", "prediction.md", "walkthrough.md"])
def test_the_study_files_in_the_docs_are_valid(page, tmp_path):
    (tmp_path / "study.yaml").write_text(read_code_blocks(page, "yaml")[0])
    assert read_study(tmp_path / "study.yaml").data.tables


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    pattern = r"`((?:benchmarks|cluster|embeddings|examples|search|tests|trials)/[\w./-]*)`"
    paths = re.findall(pattern, page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_documented_registries_have_every_target_type():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Adding a target type")[2]
    registries = re.findall(r"^\| `([\w.]+)` \| `(\w+)` \|", section, re.MULTILINE)
    assert registries
    for module_name, registry_name in registries:
        registry = getattr(import_module(module_name), registry_name)
        assert registry.keys() == TARGET_TYPES.keys(), registry_name


def test_a_new_embedding_needs_one_module_and_two_registry_entries(tmp_path, monkeypatch):
    from search.report import write_report

    module = types.ModuleType("random_projection")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(read_code_blocks("architecture.md", "python")[0], vars(module))
    monkeypatch.setitem(FAMILIES, "random_projection", module.RandomProjectionFamily())
    stored_type = schema.StoredType("RandomAxes", {"axes": "axes"})
    monkeypatch.setitem(schema.FITTED_TYPES, "RandomAxes", stored_type)

    table = generate_table(effect=3)
    space = {"embeddings": ["random_projection"], "classifiers": ["lda"]}
    results = run_in_process(
        Study(data=make_data_options(table, include=["m0", "m1"]), space=space), tmp_path
    )
    write_report(results)
    assert results.results.set_index("method").loc["random_projection", "auc"].min() > 0.8
    assert load_model(tmp_path).score(table, table["dx"]) > 0.8
    assert "random projection" in (tmp_path / "report.html").read_text()
