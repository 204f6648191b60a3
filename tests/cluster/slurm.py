"""Debian's Slurm on the test hosts, and the jobs that it runs."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from tests.cluster.hosts import ADDRESSES
from tests.processes import wait_until

SCRIPT = Path(__file__).parents[2] / "cluster" / "slurm.sbatch"
NODES = ("head", "worker")
CONFIGURATION = """\
ClusterName=test
SlurmctldHost=laptop({laptop})
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmctldPidFile={directory}/slurmctld.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/%n.log
SlurmdSpoolDir=/run/slurmd
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
MessageTimeout=60
NodeName=head NodeAddr={head} CPUs=8 RealMemory=16000
NodeName=worker NodeAddr={worker} CPUs=8 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES
"""


def read_output(*command, **options):
    return subprocess.check_output(command, text=True, **options).strip()


def start_slurm(configuration, hosts):
    """The daemons end with the test's process namespace."""
    directory = configuration.parent
    configuration.write_text(CONFIGURATION.format(directory=directory, **ADDRESSES))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    read_output("mungekey", f"--keyfile={directory}/munge.key")
    files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "log", "pid", "seed")]
    read_output(
        "munged", "--force", "--origin=127.0.0.1", f"--socket={directory}/munge.socket", *files
    )
    read_output("slurmctld")
    for host in hosts:
        wait_until(host.resolve_path("/run/hosts").exists, f"{host.name} to have its directories")
        wait_until(
            lambda host=host: host.find_processes("sshd"), f"{host.name} to have its network"
        )
        (sshd,) = host.find_processes("sshd")
        read_output("nsenter", "--all", f"--target={sshd.pid}", "slurmd")
    wait_until(
        lambda: read_output("sinfo", "-h", "-o", "%D %t") == "2 idle", "the nodes", poll_interval=1
    )


class Job:
    def __init__(self, directory, options, *arguments):
        # As after `uv tool install`: PATH has a link to neurofold, but not its Python or Ray.
        (links := directory.parent / "bin").mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (links / "neurofold").symlink_to(shutil.which("neurofold"))
        environment = os.environ | {"PATH": f"{links}:/usr/bin:/bin"}
        command = ["sbatch", "--parsable", *options.split(), SCRIPT, *arguments]
        self.id = read_output(*command, cwd=directory, env=environment)
        self._log = directory / f"neurofold-{self.id}.log"

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    @property
    def state(self):
        return read_output(
            "squeue", "--noheader", "--states=all", f"--job={self.id}", "--format=%T"
        )

    @property
    def has_ended(self):
        return self.state not in ("PENDING", "RUNNING", "COMPLETING")

    def assert_final_state(self, state):
        wait_until(lambda: self.has_ended, f"job {self.id} to end", timeout=900, poll_interval=1)
        print(self.log)
        assert self.state == state

    def list_processes(self):
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.NoSuchProcess):
                if process.environ().get("SLURM_JOB_ID") == self.id:
                    processes.append(process)
        return processes
