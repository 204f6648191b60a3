"""Test support for observing processes, any of which may exit at any time."""

import time
from contextlib import suppress

import psutil


def wait_until(condition, description, timeout=120, poll_interval=0.1):
    """Return the first truthy value of `condition()`, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(poll_interval)
    return value


def filter_by_command(processes, command):
    """Return the processes whose command line contains `command`."""
    matches = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if command in " ".join(process.cmdline()):
                matches.append(process)
    return matches


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
