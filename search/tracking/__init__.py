"""Log study directories to MLflow. Importing this package does not import MLflow.

In the caller, `tracker` sends the runs that `content`, `artifacts`, `targets` and `views` build.
In a child process, `service`, `store` and `writers` import MLflow and write them.
"""

from search.tracking.records import LoggedRun, TrackedValidation, TrackingError
from search.tracking.tracker import Tracker, serve_ui

__all__ = ["LoggedRun", "TrackedValidation", "Tracker", "TrackingError", "serve_ui"]
