"""Every Python example in the manual and in the public docstrings runs."""

import doctest
import inspect
import subprocess
import sys

import pytest
from numpydoc.validate import validate

import embeddings
import search
from tests.test_docs import PAGES, read_code_blocks

PUBLIC_NAMES = [
    (package, name) for package in (search, embeddings) for name in sorted(package.__all__)
]
# Missing docstring or summary, unknown or misordered section, undocumented or unknown parameter,
# and missing examples.
NUMPYDOC_CHECKS = {"GL06", "GL07", "GL08", "SS01", "PR01", "PR02", "PR03", "PR07", "EX01"}


def test_every_python_example_in_the_manual_runs(tmp_path, quiet_environment):
    """The examples share one directory, with the results of the demo and of python.md in it."""
    pages = sorted(PAGES, key=lambda page: page.name != "python.md")
    examples = [code for page in pages for code in read_code_blocks(page, "python")]
    assert len(examples) >= 9
    for arguments in [["-m", "search", "demo"], *(["-c", code] for code in examples)]:
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=quiet_environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{arguments[-1]}\n{result.stderr}"


@pytest.mark.parametrize(("package", "name"), PUBLIC_NAMES, ids=lambda value: str(value)[:16])
def test_public_docstrings_follow_numpydoc_and_their_examples_run(
    package, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    errors = validate(f"{package.__name__}.{name}")["errors"]
    # Users never construct `Results`, whose fields are documented as attributes.
    checks = NUMPYDOC_CHECKS - {"PR01"} if name == "Results" else NUMPYDOC_CHECKS
    assert [error for error in errors if error[0] in checks] == []
    docstring = inspect.getdoc(getattr(package, name))
    examples = doctest.DocTestParser().get_doctest(docstring, {}, name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0
