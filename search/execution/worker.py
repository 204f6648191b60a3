"""The Tune trainable, which computes one batch of jobs on a worker."""

import gc
import hashlib
import os
import pickle
import socket
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from ray import tune
from threadpoolctl import threadpool_limits

from search.execution.jobs import PAYLOADS_PER_CHUNK, TrialFailure, TrialSuccess, compute_trial
from search.processes import SINGLE_THREAD_ENVIRONMENT, SOURCE_ROOT

_MAX_STANDBY_SECONDS = 5  # relative to a longer wait, starting a new worker is cheap


@dataclass(frozen=True, repr=False)
class TrialBatch:
    """The "batch" entry of a trial's config. The other entries only describe its jobs."""

    round_id: int
    job_indices: range
    payload_chunks: Sequence[bytes]  # only the chunks that contain `job_indices`
    context: ray.ObjectRef
    preload_modules: Sequence[str]
    driver_versions: str | None  # None if the worker runs on the driver's machine


class JobBatch(tune.Trainable):
    """Computes a `TrialBatch` in one step. The actor is reused, and caches the round's context."""

    def setup(self, config: dict[str, Any]) -> None:
        # A cluster's nodes lack these variables. They affect libraries that are not yet loaded.
        os.environ.update(SINGLE_THREAD_ENVIRONMENT)
        gc.disable()  # garbage collection during imports is slow and frees nothing
        for module in config["batch"].preload_modules if "batch" in config else ():
            import_module(module)
        gc.freeze()
        gc.enable()
        self._context: ray.ObjectRef | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        if marker := self.config.get("standby"):  # keeps this actor alive for the next round
            deadline = time.monotonic() + _MAX_STANDBY_SECONDS
            while Path(marker).exists() and time.monotonic() < deadline:
                time.sleep(0.02)
            return {}
        batch: TrialBatch = self.config["batch"]
        try:
            success = self._compute_batch(batch)
        except Exception:
            # Returned, not raised: Tune should retry only lost workers, not deterministic errors.
            cause = f"A trial failed on {socket.gethostname()}.\n{traceback.format_exc()}"
            return {"outcome": TrialFailure(batch.round_id, cause)}
        return {**success.metrics, "outcome": success}

    def _compute_batch(self, batch: TrialBatch) -> TrialSuccess:
        if batch.context != self._context:
            if batch.driver_versions and batch.driver_versions != (versions := describe_versions()):
                raise RuntimeError(
                    f"This node has {versions}, but the head has {batch.driver_versions}. "
                    "Install the same versions on every node, as `ray up cluster.yaml` does."
                )
            self._compute, self._metric, self._shared = pickle.loads(ray.get(batch.context))
            self._context = batch.context
            threadpool_limits(1)
        payloads = [payload for chunk in batch.payload_chunks for payload in pickle.loads(chunk)]
        start = batch.job_indices.start % PAYLOADS_PER_CHUNK
        payloads = payloads[start : start + len(batch.job_indices)]
        results, seconds, metrics = compute_trial(
            self._compute, self._shared, payloads, self._metric
        )
        return TrialSuccess(
            batch.round_id,
            batch.job_indices,
            cloudpickle.dumps(results),
            socket.gethostname(),
            seconds,
            config={name: value for name, value in self.config.items() if name != "batch"},
            metrics=metrics,
        )


def describe_versions() -> str:
    """Return the source digest and library versions, which all nodes share for reproducibility."""
    digest = hashlib.sha256()  # the source changes more often than the package version
    for package in ("embeddings", "search", "trials"):
        for path in sorted((SOURCE_ROOT / package).rglob("*.py")):
            digest.update(path.read_bytes())
    libraries = (f"{name} {version(name)}" for name in ("numba", "numpy", "scikit-learn", "scipy"))
    return ", ".join([f"neurofold {digest.hexdigest()[:10]}", *libraries])
