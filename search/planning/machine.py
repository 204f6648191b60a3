"""Detect the cores and memory that this process may use: the minimum over all limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROC_SELF = Path("/proc/self")
_MAX_OBJECT_STORE_BYTES = 2**33


def get_usable_cores() -> int:
    """Return the core count allowed by CPU affinity, cgroup quotas and the Slurm allocation."""
    limits = [os.cpu_count() or 1, _read_slurm_limit("CPUS_ON_NODE")]
    if hasattr(os, "sched_getaffinity"):  # reflects the cgroup's cpuset
        limits.append(len(os.sched_getaffinity(0)))
    for group in _list_cgroups("cpu"):
        match _read_limits(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(filter(None, limits))


def get_object_store_memory() -> int:
    """Return the bytes for Ray's object store, which Ray would size by the whole machine."""
    return min(get_usable_memory() // 4, _MAX_OBJECT_STORE_BYTES)


def get_usable_memory() -> int:
    """Return the bytes allowed by physical memory, cgroup limits and the Slurm allocation."""
    limits = [psutil.virtual_memory().total]
    # Unset on the login node, where `salloc` sets the memory variables.
    if n_cores := _read_slurm_limit("CPUS_ON_NODE"):
        mebibytes = _read_slurm_limit("MEM_PER_NODE") or _read_slurm_limit("MEM_PER_CPU") * n_cores
        limits.append(2**20 * mebibytes)
    for group in _list_cgroups("memory"):
        limits += _read_limits(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        # cgroup v1 also reports the limits of ancestors that a container cannot see.
        statistics = dict(line.split() for line in _read_text(group / "memory.stat").splitlines())
        limits.append(int(statistics.get("hierarchical_memory_limit", 0)))
    return min(filter(None, limits))


def _read_slurm_limit(name: str) -> int:
    """Return the job's allocation, which many clusters do not enforce, or 0 if there is none."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _list_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups (v1 or v2) and of their ancestors."""
    memberships = {}
    for line in _read_text(_PROC_SELF / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_text(_PROC_SELF / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, filesystem = fields[3], fields[4], fields[-3]
        if filesystem == "cgroup" and controller not in fields[-1].split(","):
            continue
        # A container's mount may show only the subtree of its cgroup.
        if filesystem in memberships and memberships[filesystem].is_relative_to(root):
            relative = memberships[filesystem].relative_to(root)
            yield from (Path(mount, group) for group in (relative, *relative.parents))


def _read_limits(group: Path, *names: str) -> list[int]:
    """Return the integers in the files `names`, skipping "max" and "-1", which mean no limit."""
    tokens = (token for name in names for token in _read_text(group / name).split())
    return [int(token) for token in tokens if token.isdecimal()]


def _read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # not Linux, or the other cgroup version
        return ""
