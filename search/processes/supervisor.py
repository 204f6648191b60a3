"""The process between a caller and its child, which outlives both in order to clean up.

A thread in the child cannot do this: it exits with the child, and a library may hold the GIL.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def supervise_child(caller_pid: str, temp_root: str, module: str, fd: str, *arguments: str) -> None:
    """Run `module` until it exits, stdin becomes readable, or the caller exits; then clean up."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(signal_number, lambda *_: sys.exit(1))
    if sys.platform == "linux":  # reparent orphans to this process, so that none is missed
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="neurofold-", dir=temp_root) as temp_directory:
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", module, fd, *arguments],
                env=os.environ | {"TMPDIR": temp_directory},
                stdin=subprocess.DEVNULL,
                pass_fds=[int(fd)],
                process_group=0,  # Ray signals a driver's whole group when the driver exits
            )
            os.close(int(fd))
            while child.poll() is None:
                # A fork of the caller may keep the pipe open, so the parent id is also checked.
                if select.select([sys.stdin], [], [], 0.1)[0] or os.getppid() != int(caller_pid):
                    return
            print(f"The process exited with status {child.returncode}.", flush=True)
        finally:
            _kill_descendants()


def _kill_descendants() -> None:
    # A graceful shutdown takes seconds, and saves no state that is needed.
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.05)


if __name__ == "__main__":
    supervise_child(*sys.argv[1:])
