"""Supervised child processes for Ray and MLflow, which are cleaned up however the caller exits."""

import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

SOURCE_ROOT = Path(__file__).parents[2]
SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
}
_MAX_LOG_BYTES = 2**16


def build_child_environment() -> dict[str, str]:
    """Return the caller's environment, limited to one thread and with neurofold importable."""
    # A relative entry would resolve to the working directory, which may contain a search.py.
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    python_path = [entry for entry in entries if Path(entry).is_absolute()]
    if python_path or str(SOURCE_ROOT) not in site.getsitepackages():
        python_path.insert(0, str(SOURCE_ROOT))
    return {**os.environ, **SINGLE_THREAD_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(python_path)}


class ChildProcess:
    """Run `python -m module FD *arguments` under a supervisor.

    FD is the file descriptor of the child's end of `connection`. The child's TMPDIR is a private
    directory in `temp_root`. That directory and all descendant processes are removed when the
    child exits, when `close` is called, or when the caller is killed.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        environment: Mapping[str, str],
        temp_root: str | None = None,
    ) -> None:
        self.connection, child_connection = Pipe()
        self._log_tail = ""
        self._log_file = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", "-m", "search.processes.supervisor", str(os.getpid())]
        command += [temp_root or tempfile.gettempdir(), module, str(child_connection.fileno())]
        with child_connection:
            self._supervisor = subprocess.Popen(
                [*command, *arguments],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=self._log_file,
                stderr=self._log_file,
                pass_fds=[child_connection.fileno()],
                start_new_session=True,  # only the caller receives Ctrl-C
            )

    def send(self, message: object) -> None:
        with suppress(OSError):  # the child has exited, which the next `recv` reports
            self.connection.send(message)

    def read_log_tail(self, n_lines: int) -> str:
        """Terminate the child if it is running, and return the last `n_lines` of its output."""
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(1)  # lets the supervisor log the child's exit status
        self.close()
        return "\n".join(self._log_tail.splitlines()[-n_lines:])

    def close(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            self._supervisor.communicate(b"\n")
            with self._log_file as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _MAX_LOG_BYTES))
                self._log_tail = log.read().decode(errors="replace")
