"""Directories are made unwritable by putting a file at their path, which also stops root."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import embeddings
import search

KERNEL = """
from embeddings.compilation import compile_kernel
@compile_kernel()
def get_value():
    return 7
"""
SCRIPT = """
import search
from embeddings.kernel import get_value
print(get_value(), len(get_value.stats.cache_hits))
"""


@pytest.fixture
def run_python(tmp_path):
    """A function that runs a script with an unwritable installation and home directory."""
    for package in (embeddings, search):
        source = Path(package.__file__).parent
        shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("__pyc*"))
    (tmp_path / "embeddings" / "kernel.py").write_text(KERNEL)
    (tmp_path / "embeddings" / "__pycache__").touch()
    (tmp_path / "home").touch()

    def run_script(script, **variables):
        environment = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)} | variables
        return subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=tmp_path,
            env=environment,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return run_script


@pytest.fixture
def fallback_cache(tmp_path):
    return tmp_path / f"neurofold-cache-{os.getuid()}"


def test_second_process_loads_the_cached_kernel(run_python, fallback_cache):
    assert run_python(SCRIPT) == "7 0\n"
    assert run_python(SCRIPT + "import matplotlib") == "7 1\n"  # and no warning
    assert fallback_cache.stat().st_mode & 0o777 == 0o700


def test_world_writable_directory_is_not_used(run_python, fallback_cache):
    fallback_cache.mkdir()
    fallback_cache.chmod(0o777)
    assert run_python(SCRIPT) == "7 0\n"
    assert not list(fallback_cache.iterdir())


def test_writable_cache_is_used(run_python, fallback_cache, tmp_path):
    assert run_python(SCRIPT, XDG_CACHE_HOME=str(tmp_path / "custom")) == "7 0\n"
    assert list(tmp_path.glob("custom/numba/*/*.nbi"))
    assert not fallback_cache.exists()
