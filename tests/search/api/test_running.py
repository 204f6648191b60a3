import subprocess
import sys
from pathlib import Path

SCRIPT = """
import os, mlflow, ray
import sklearn  # sets KMP_INIT_AT_FORK on import, which is not a change made by `run`
from search import Study, run
from tests.studies import make_data_options, generate_table

ray.init(address="local", num_cpus=1, include_dashboard=False)
mlflow.set_tracking_uri("sqlite:///user.db")
with mlflow.start_run() as user_run:
    environment, table = dict(os.environ), generate_table()
    space = {"embeddings": ["none", "pca"], "classifiers": ["lda"]}
    results = run(Study(data=make_data_options(table), space=space), "out", quiet=True)
    assert results.results["auc"][0] > 0.7
    assert table.equals(generate_table())
    assert dict(os.environ) == environment
    assert mlflow.active_run().info.run_id == user_run.info.run_id
    assert not mlflow.get_run(user_run.info.run_id).data.metrics
assert len(mlflow.search_runs(experiment_names=["neurofold"])) > 10
assert ray.get(ray.remote(lambda: "alive").remote()) == "alive"
"""


def test_run_does_not_affect_the_users_ray_session_or_mlflow_run(tmp_path, quiet_environment):
    environment = quiet_environment | {"PYTHONPATH": str(Path(__file__).parents[3])}
    completed = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stderr
    assert not completed.stdout
