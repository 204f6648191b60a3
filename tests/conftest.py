import os
import signal

import pytest
import scipy.linalg  # noqa: F401  (threadpool_limits only affects a BLAS that is already loaded)
from hypothesis import settings
from threadpoolctl import threadpool_limits

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# Multithreaded BLAS is slower on small matrices, especially with parallel test processes.
threadpool_limits(1)
os.environ["OMP_NUM_THREADS"] = "1"  # scikit-learn's OpenMP is not loaded yet
# A shell's background jobs ignore SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def quiet_environment(tmp_path):
    """Return environment variables that disable telemetry, for tests that start Ray or MLflow."""
    home = tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


def pytest_collection_modifyitems(items):
    """Schedule the longest tests first, so that no xdist worker runs them alone at the end.

    Tests that start servers run last, when the cluster test no longer competes for the cores.
    """
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/embeddings", "tests/trials")))
    items.sort(key=lambda item: item.path.name != "test_noise.py")
