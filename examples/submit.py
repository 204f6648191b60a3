"""Run a study on the cluster that this script was submitted to.

    ray submit cluster.yaml examples/submit.py study/study.yaml --out results

The arguments are those of `neurofold run`, with paths relative to the head node's home directory.
Nothing is logged to MLflow there: download the study directory, then run `neurofold ui results`.
"""

import os
import sys

# Execute the installed command, because a search.py beside this script would shadow the import.
os.execvp("neurofold", ["neurofold", "run", *sys.argv[1:], "--address", "auto", "--no-mlflow"])
