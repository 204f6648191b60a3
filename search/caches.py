"""A fallback cache directory for numba and matplotlib, for when the home is not writable."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


def ensure_writable_cache() -> None:
    """Point XDG_CACHE_HOME at a private temporary directory if the default is not writable.

    Call this before importing numba or matplotlib. The directory persists, so that workers and
    later commands on this machine do not recompile the kernels.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home directory
        default.expanduser().mkdir(parents=True, exist_ok=True)
        if os.access(default.expanduser(), os.W_OK):
            return
    with suppress(OSError):  # without a cache, every process compiles the kernels
        fallback = Path(tempfile.gettempdir(), f"neurofold-cache-{os.getuid()}")
        fallback.mkdir(mode=0o700, exist_ok=True)
        # The cache contains executable code, and another user could have created this path.
        status = fallback.lstat()
        if (status.st_uid, status.st_mode & ~stat.S_ISGID) == (os.getuid(), stat.S_IFDIR | 0o700):
            os.environ["XDG_CACHE_HOME"] = str(fallback)
            os.environ.setdefault("MPLCONFIGDIR", str(fallback / "matplotlib"))
