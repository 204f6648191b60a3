"""Resource limits, read from mock Linux cgroup files on a mock machine of 64 cores and 256 GB."""

import os
from types import SimpleNamespace

import psutil
import pytest

from search.planning import machine
from search.planning.machine import get_usable_cores, get_usable_memory

GB = 2**30
CGROUP_V1_UNLIMITED = 9223372036854771712


@pytest.fixture(autouse=True)
def large_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_PROC_SELF", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GB))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def write_cgroups(tmp_path):
    def write_files(memberships, mounts, files):
        lines = [
            f"36 27 0:32 {root} {tmp_path}/{directory} rw shared:9 - {fs} cgroup rw,{controllers}"
            for root, directory, fs, controllers in [("/", "disk", "ext4", "discard"), *mounts]
        ]
        files = {"cgroup": "\n".join(memberships), "mountinfo": "\n".join(lines), **files}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


def get_limits():
    return get_usable_cores(), get_usable_memory() / GB


def test_whole_machine_is_usable_without_limits():
    assert get_limits() == (64, 256)


def test_cpu_affinity_limits_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 7, 9})
    assert get_limits() == (3, 256)


@pytest.mark.parametrize("memory_file", ["memory.max", "memory.high"])
def test_nested_cgroups_apply_the_tightest_limit_and_ignore_siblings(write_cgroups, memory_file):
    files = {
        "v2/jobs/cpu.max": "250000 100000",
        "v2/jobs/memory.max": 64 * GB,
        "v2/jobs/7/cpu.max": "800000 100000",
        f"v2/jobs/7/{memory_file}": 2 * GB,
        "v2/jobs/7/step/cpu.max": "max 100000",
        "v2/jobs/7/step/memory.max": "max",
        "v2/jobs/8/cpu.max": "100000 100000",
        "v2/jobs/8/memory.max": GB,
    }
    write_cgroups(["0::/jobs/7/step"], [("/", "v2", "cgroup2", "nsdelegate")], files)
    assert get_limits() == (3, 2)


def test_cgroup_v1_has_a_hierarchy_for_each_controller(write_cgroups):
    mounts = [
        ("/", "cpuset", "cgroup", "cpuset"),
        ("/", "cpu", "cgroup", "cpu,cpuacct"),
        ("/", "memory", "cgroup", "memory"),
        ("/", "unified", "cgroup2", "nsdelegate"),
    ]
    files = {
        "cpu/a/cpu.cfs_quota_us": 50_000,
        "cpu/a/cpu.cfs_period_us": 100_000,
        "cpu/a/b/cpu.cfs_quota_us": -1,
        "cpu/a/b/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": CGROUP_V1_UNLIMITED,
        "memory/c:d/memory.limit_in_bytes": 3 * GB,
    }
    write_cgroups(["4:memory:/c:d", "2:cpu,cpuacct:/a/b", "1:cpuset:/other", "0::/"], mounts, files)
    assert get_limits() == (1, 3)


def test_container_mount_shows_only_its_subtree(write_cgroups):
    files = {
        "memory/memory.limit_in_bytes": CGROUP_V1_UNLIMITED,
        "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {5 * GB}",
        "unrelated/memory.limit_in_bytes": GB,
    }
    mounts = [("/pod/abc", "memory", "cgroup", "memory"), ("/x", "unrelated", "cgroup", "memory")]
    write_cgroups(["4:memory:/pod/abc"], mounts, files)
    assert get_limits() == (64, 5)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CPUS_ON_NODE": "4", "MEM_PER_NODE": "2048"}, (4, 2)),
        ({"CPUS_ON_NODE": "4", "MEM_PER_CPU": "2048"}, (4, 8)),
        ({"CPUS_ON_NODE": "4", "MEM_PER_NODE": "0"}, (4, 256)),  # --mem=0 requests all memory
        ({"CPUS_ON_NODE": "128", "MEM_PER_CPU": "4096"}, (64, 256)),
        ({"MEM_PER_NODE": "2048"}, (64, 256)),  # the shell of `salloc`, on the login node
    ],
)
def test_unenforced_slurm_allocation_is_respected(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert get_limits() == expected
