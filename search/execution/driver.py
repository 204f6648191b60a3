"""The Tune driver's process. It serves rounds until the supervisor terminates it."""

import gc
import logging
import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread, Timer
from typing import Any

from search.execution.jobs import ConnectionFailure, StartRequest
from search.planning.machine import get_object_store_memory

# Ray imports these only to detect what is installed. MLflow alone takes over a second.
_BLOCKED_MODULES = ("aim", "comet_ml", "mlflow", "wandb")
_CONNECT_TIMEOUT_SECONDS = 5
_JOIN_TIMEOUT_SECONDS = 30


def run_driver(caller: Connection, temp_directory: Path) -> None:
    # Ray adds the driver's working directory to the workers' sys.path.
    (temp_directory / "empty").mkdir()
    os.chdir(temp_directory / "empty")
    # With threads, the caller does not block on Ray's start, nor Tune on the caller's disk writes.
    requests: SimpleQueue[Any] = SimpleQueue()
    replies: SimpleQueue[object] = SimpleQueue()
    Thread(target=_forward_messages, args=(caller.recv, requests.put), daemon=True).start()
    Thread(target=_forward_messages, args=(replies.get, caller.send), daemon=True).start()

    sys.modules.update(dict.fromkeys(_BLOCKED_MODULES))  # type: ignore[arg-type]
    gc.disable()  # garbage collection during imports is slow and frees nothing
    from search.execution.experiment import BatchSearcher, run_experiment

    gc.freeze()
    gc.enable()
    start: StartRequest = requests.get()  # all later requests are rounds
    if start.address is None:
        _start_local_ray(start.workers or 1, temp_directory)
    elif not _join_cluster(start.address, lambda cause: replies.put(ConnectionFailure(cause))):
        Event().wait()  # the caller reads the cause, then terminates this process

    searcher = BatchSearcher(start, requests, replies, temp_directory)
    run_experiment(searcher, start.workers, temp_directory)


def _start_local_ray(n_workers: int, temp_directory: Path) -> None:
    import ray

    # Without this file in its HOME, Ray queries three cloud metadata services.
    (temp_directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(temp_directory), RAY_TMPDIR=str(temp_directory))
    ray.init(
        address="local",
        num_cpus=n_workers,
        num_gpus=0,
        object_store_memory=get_object_store_memory(),
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
    )


def _join_cluster(address: str, on_error: Callable[[str], None]) -> bool:
    """Return whether Ray connected. Report a timeout early, since Ray retries for minutes."""
    import ray

    timeout_cause = f"no response within {_JOIN_TIMEOUT_SECONDS} seconds."
    timer = Timer(_JOIN_TIMEOUT_SECONDS, on_error, [timeout_cause])
    timer.start()
    try:
        if address != "auto":
            host, _, port = address.rpartition(":")
            endpoint = (host.strip("[]"), int(port))
            socket.create_connection(endpoint, _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        on_error(str(error))
        return False
    finally:
        timer.cancel()
    return True


def _forward_messages(receive: Callable[[], Any], send: Callable[[Any], None]) -> None:
    with _exit_process_after():
        while True:
            send(receive())


@contextmanager
def _exit_process_after() -> Iterator[None]:
    """Exit the process when the block ends, so that the caller never blocks on a dead thread."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    with _exit_process_after():
        run_driver(Connection(int(sys.argv[1])), Path(os.environ["TMPDIR"]))
