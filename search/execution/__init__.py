"""Execute jobs, as Ray Tune trials or in process. Importing this package does not import Ray.

`ray_executor` runs in the caller, `driver` and `experiment` in the Tune driver's process, and
`worker` in Ray's workers. `jobs` defines what they exchange.
"""

from search.execution.jobs import (
    ComputeFunction,
    Executor,
    InProcessExecutor,
    Job,
    TrialMetric,
    TrialResult,
)
from search.execution.ray_executor import RayExecutor, TrialError

__all__ = [
    "ComputeFunction",
    "Executor",
    "InProcessExecutor",
    "Job",
    "RayExecutor",
    "TrialError",
    "TrialMetric",
    "TrialResult",
]
