#!/usr/bin/env bash
# Usage: sbatch [SLURM OPTION...] cluster/slurm.sbatch STUDY.yaml OUT
# Runs a study on one node or several, or resumes it. Submit it with neurofold on PATH.
# Options on the command line override those below; docs/slurm.md explains the rest.
#SBATCH --job-name=neurofold
#SBATCH --output=neurofold-%j.log
#SBATCH --open-mode=append
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --no-kill
set -euo pipefail

fail() { echo "Error: $*" >&2 && exit 2; }

if [ $# != 2 ] || [ -z "${SLURM_JOB_NUM_NODES-}" ]; then
    fail "submit this as: sbatch [SLURM OPTION...] slurm.sbatch STUDY.yaml OUT"
fi
command -v neurofold >/dev/null || fail "neurofold is not on PATH. Install it, then submit again."
# `python` and `ray` must be those of neurofold's environment, whatever the node's defaults are.
PATH=$(dirname "$(readlink -f "$(command -v neurofold)")"):$PATH
study=$1
run=(neurofold run --no-mlflow --out="$2")
export PYTHONUNBUFFERED=1

# On one node, neurofold's private Ray already has its own token, ports and directories.
if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then exec "${run[@]}" -- "$study"; fi

# At the time limit, SIGTERM comes more than once.
at_exit() {
    trap 'trap "" TERM; exit 143' TERM
    trap "trap '' TERM; $1" EXIT
}

create_private_directory() {
    local parent=${TMPDIR:-/tmp}
    if [ ${#parent} -gt 18 ] || [ ! -w "$parent" ]; then parent=/tmp; fi # sockets need short paths
    mktemp -d "$parent/neurofold-XXXXXX"
}

# Usage: serve STUDY [RAY OPTION...]
# Keeps Ray up on this node until standard input ends. Prints the cluster's address, or "failed".
# `ray symmetric-run` would refuse a node on which another job has a Ray head, and it ends with
# `ray stop`, which kills the Ray of the user's other jobs too.
serve() {
    set -euo pipefail
    scratch=$(create_private_directory) ray= status=failed
    at_exit stop_serving

    # Ray would size itself by the whole node, and every worker would compile the kernels.
    size=$(python -P - "$1" <<'PYTHON'
import sys
from search.api.checking import choose_local_worker_count, resolve_study
from search.config.messages import StudyError
from search.planning.builder import build_plan
from search.planning.machine import get_object_store_memory
from trials import warm_up

try:
    n_workers = choose_local_worker_count(build_plan(resolve_study(sys.argv[1])), None)
except StudyError as error:
    sys.exit(f"Error: {error}")
warm_up.main([])
print(f"--num-cpus={n_workers} --object-store-memory={get_object_store_memory()}")
PYTHON
    )

    # Without this file in its home, Ray asks three cloud metadata services where it runs.
    echo '{}' >"$scratch/ray_bootstrap_config.yaml"
    PYTHONUSERBASE=${PYTHONUSERBASE:-~/.local} XDG_CACHE_HOME=${XDG_CACHE_HOME:-~/.cache} \
        HOME=$scratch AUTOSCALER_METRIC_PORT=0 DASHBOARD_METRIC_PORT=0 \
        ray start --block "${@:2}" $size --num-gpus=0 --temp-dir="$scratch/r" \
        --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 \
        </dev/null >"$scratch/log" 2>&1 &
    ray=$!
    until [ -s "$scratch/r/ray_current_cluster" ]; do
        kill -0 "$ray" 2>/dev/null || { cat "$scratch/log" >&2 && exit 1; }
        sleep 0.2
    done
    echo "Ray is up on $SLURMD_NODENAME with $size" >&2
    echo "$(<"$scratch/r/ray_current_cluster")"
    status=
    read -r || true
}

stop_serving() {
    set +e
    [ -z "$status" ] || echo "$status"
    rm -rf "$scratch" 2>/dev/null # first, as Slurm may not wait for Ray
    [ -z "$ray" ] || { kill "$ray" 2>/dev/null; wait "$ray"; }
    rm -rf "$scratch"
}

wait_for_nodes() {
    until grep -qx failed "$statuses" || [ "$(wc -l <"$statuses")" -ge "$1" ]; do
        kill -0 $! 2>/dev/null || echo failed >>"$statuses"
        sleep 0.2
    done
    if grep -qx failed "$statuses"; then fail "a node could not start, as above."; fi
}

# The token is this job's alone, and is in no file and on no command line.
unset "${!RAY_@}"
RAY_AUTH_TOKEN=$(python -P -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_enable_metrics_collection=0
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=file:///dev/null

neighbour=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -vxF "$SLURMD_NODENAME" | tail -n 1)
neighbour=$(sinfo --noheader --all --Node --nodes="$neighbour" --format=%o | tail -n 1)
head_options=$(python -P - "$neighbour" <<'PYTHON'
import socket, sys
from importlib.util import find_spec

# The address from which the head reaches another node. Its own name may stand for loopback.
with socket.socket(type=socket.SOCK_DGRAM) as probe:
    probe.connect((sys.argv[1], 9))  # this chooses a route, and sends nothing
    print(f"--node-ip-address={probe.getsockname()[0]}")
if find_spec("grpc"):  # Ray then starts one more server, which cannot choose its own port
    with socket.socket() as probe:
        probe.bind(("", 0))
        print(f"--ray-client-server-port={probe.getsockname()[1]}")
PYTHON
)

job_directory=$(create_private_directory)
at_exit 'rm -rf "$job_directory"; exec 3>&-; wait'
statuses=$job_directory/statuses # one line for each node: the address, or "failed"
touch "$statuses"
mkfifo "$job_directory/keepalive"
exec 3<>"$job_directory/keepalive" # the nodes serve for as long as this is open

serve "$study" --head $head_options --port=0 --include-dashboard=false \
    <"$job_directory/keepalive" >>"$statuses" 3>&- &
wait_for_nodes 1
address=$(<"$statuses")

n_others=$((SLURM_JOB_NUM_NODES - 1))
srun --nodes=$n_others --ntasks=$n_others --ntasks-per-node=1 --exclude="$SLURMD_NODENAME" \
    --whole --cpu-bind=none --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 \
    bash -c "$(declare -f at_exit create_private_directory serve stop_serving)"'; serve "$@"' - \
    "$study" --address="$address" <"$job_directory/keepalive" >>"$statuses" 3>&- &
wait_for_nodes "$SLURM_JOB_NUM_NODES"

"${run[@]}" --address="$address" -- "$study" 3>&-
