"""Test hosts on a bridge with no external route, and cluster.yaml adapted to them."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil
import yaml
from numba.core.caching import UserProvidedCacheLocator
from ray.autoscaler._private.util import prepare_config

from tests.processes import filter_by_command, wait_until

HERE = Path(__file__).parent
HOME = "/run/home"
ADDRESSES = {"laptop": "10.77.0.1", "head": "10.77.0.2", "worker": "10.77.0.3"}
_TRIAL_PROCESS_TITLE = (
    "ray::JobBatch.train"  # Ray names a worker's process after the method that it is in
)


def run_shell(command):
    subprocess.run(command, shell=True, check=True)


class Host:
    def __init__(self, name, scratch):
        self.name = name
        namespaces = ["--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._process = psutil.Popen(
            ["unshare", *namespaces, HERE / "boot", name, ADDRESSES[name], scratch],
            cwd="/",
            stderr=subprocess.DEVNULL,
        )
        (self._init,) = wait_until(self._process.children, f"{name} to boot")
        run_shell(f"ip link add {name} type veth peer name eth0 netns {self._init.pid}")
        run_shell(f"ip link set {name} master lan up")

    @property
    def init_pid(self):
        return self._init.pid

    def resolve_path(self, path):
        """Return a path of this host in the test's mount namespace."""
        return Path(f"/proc/{self._init.pid}/root{path}")

    def find_processes(self, command):
        return filter_by_command(self._init.children(recursive=True), command)

    def suspend_trial(self):
        """Suspend and return the process of a running trial, or return None."""
        for process in self.find_processes(_TRIAL_PROCESS_TITLE):
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                if process in self.find_processes(_TRIAL_PROCESS_TITLE):
                    return process
                process.resume()
        return None

    def kill(self):
        self._init.kill()
        self._process.wait()


def suspend_trial_on_each_host(*hosts):
    """Suspend every host's trial until all have one, so that no host can finish a study alone.

    Ray replaces a process that has been silent for a minute, so each poll suspends again.
    """

    def suspend_all():
        processes = [host.suspend_trial() for host in hosts]
        return all(processes) and processes

    return wait_until(suspend_all, "a trial on each host", timeout=180)


def prepare_network(scratch):
    """Create the bridge, with this namespace as the laptop, and the hosts' boot files."""
    assert set(psutil.net_if_addrs()) == {"lo"}, "start this with tests/cluster/run"
    run_shell(f"ip link add lan type bridge && ip address add {ADDRESSES['laptop']}/24 dev lan")
    run_shell("ip link set lan up")
    for key in ["user_key", "host_key"]:
        run_shell(f"ssh-keygen -q -t ed25519 -N '' -f {scratch / key}")
    # sshd drops the environment, and with it the variables that disable Ray's telemetry.
    prefixes = ("RAY_", "MLFLOW_", "AWS_EC2_", "DO_NOT_TRACK", "UV_")
    prefixes += ("OPENBLAS_",)  # its choice of routines decides a score's last digits
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    variables |= {"UV_OFFLINE": "1", "UV_FIND_LINKS": f"{scratch}/wheels"}
    variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{scratch}/wheels"}
    # To save time, the worker need not copy or compile what the head already has.
    variables |= {"UV_LINK_MODE": "symlink", "PYTHONPYCACHEPREFIX": f"{scratch}/bytecode"}
    variables["NUMBA_CACHE_DIR"] = str(_copy_kernel_cache(scratch))
    # As on the AWS image, python3 is the system's. The project's Python, which a real node would
    # download, is available under its versioned name alone.
    (interpreters := scratch / "interpreters").mkdir()
    interpreter = Path(sys.executable).resolve()
    (interpreters / f"python{sysconfig.get_python_version()}").symlink_to(interpreter)
    variables["PATH"] = f"{interpreters}:/usr/bin:/bin"
    (home := scratch / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".bashrc").write_text(
        "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    )
    (scratch / "sshd_config").write_text(
        f"HostKey {scratch}/host_key\nAuthorizedKeysFile {scratch}/user_key.pub\n"
        "UsePAM no\nStrictModes no\nPasswordAuthentication no\n"
    )


def _copy_kernel_cache(scratch):
    """Copy the checkout's compiled kernels to a host's numba cache directory; return it."""
    installed = sysconfig.get_path("purelib", "venv", {"base": f"{HOME}/neurofold/.venv"})
    root = HERE.parents[1]
    for compiled in [*root.glob("embeddings/**/*.nb?"), *root.glob("trials/**/*.nb?")]:
        package = compiled.parents[1].relative_to(root)
        subpath = UserProvidedCacheLocator.get_suitable_cache_subpath(f"{installed}/{package}/x.py")
        (directory := scratch / "kernels" / subpath).mkdir(parents=True, exist_ok=True)
        shutil.copy(compiled, directory)
    return scratch / "kernels"


def build_test_config(scratch):
    """Return cluster.yaml with the test hosts instead of AWS, and without apt commands."""
    config = yaml.safe_load((HERE.parents[1] / "cluster.yaml").read_text())
    del config["available_node_types"], config["head_node_type"]
    config |= {
        "provider": {
            "type": "local",
            "head_ip": ADDRESSES["head"],
            "worker_ips": [ADDRESSES["worker"]],
        },
        "auth": {"ssh_user": "root", "ssh_private_key": str(scratch / "user_key")},
        "min_workers": 0,
        "max_workers": 1,
        "initialization_commands": [],
    }
    for name in ["head", "worker"]:  # with no default route, Ray cannot tell a host's address
        config[f"{name}_start_ray_commands"][-1] += (
            f" --num-cpus=1 --node-ip-address={ADDRESSES[name]}"
        )
    # Only a resolved configuration may give these hosts a size, which scaling on demand needs.
    config = prepare_config(config)
    config["available_node_types"][config["head_node_type"]]["resources"] = {"CPU": 1}
    return config
