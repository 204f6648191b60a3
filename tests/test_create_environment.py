"""scripts/create-environment, on environments of the required Python and of others."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")
pytestmark = pytest.mark.skipif(not UV.exists(), reason="needs the environment of `make setup`")


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / ".python-version", tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/marker").touch()
    # The real uv, except that its `pip` command, which needs a network, does nothing.
    write_program(tmp_path / ".venv/bin/uv", f'[ "$1" = pip ] || exec "{UV}" "$@"')
    return tmp_path


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_script(checkout, *arguments):
    interpreter = Path(sys.executable).resolve()
    environment = {
        "PATH": f"{checkout}/.venv/bin:/usr/bin:/bin:{interpreter.parent}",
        "HOME": str(checkout),
        "UV_PYTHON_DOWNLOADS": "never",
    }
    command = [checkout / "scripts/create-environment", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_an_environment_of_the_required_python_is_kept(checkout):
    write_program(checkout / ".venv/bin/python", "echo Python 3.14.1")
    assert run_script(checkout).returncode == 0
    assert (checkout / ".venv/marker").exists()


@pytest.mark.parametrize("old_python", ["echo Python 3.15.1", "echo Python 3.140.0", "exit 127"])
def test_any_other_environment_is_rebuilt(checkout, old_python):
    write_program(checkout / ".venv/bin/python", old_python)
    assert run_script(checkout).returncode == 0
    assert not (checkout / ".venv/marker").exists()
    version = subprocess.check_output([checkout / ".venv/bin/python", "--version"], text=True)
    assert version.startswith("Python 3.14.")


def test_an_unavailable_patch_level_gives_one_sentence_and_deletes_nothing(checkout):
    write_program(checkout / ".venv/bin/python", "echo Python 3.14.1")
    result = run_script(checkout, "3.14.99")
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert "pyenv install 3.14.99" in message
    assert (checkout / ".venv/marker").exists()
