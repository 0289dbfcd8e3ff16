"""A real Slurm on this machine. Each host is a network namespace, and all end with the test."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.networks import ADDRESSES, Network
from tests.support.processes import environment, wait_until
from tests.support.programs import program

# Each is one of the network's machines. No name resolves, so a script must ask for the address.
_MACHINES = {"oak1": "head", "oak2": "prefill"}
HOSTS = {host: ADDRESSES[machine] for host, machine in _MACHINES.items()}

_PROGRAMS = {
    "munged": "munge",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "unshare": "util-linux",
    "nsenter": "util-linux",
}
_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_START = """\
hostname localhost
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" \\
  --pid-file=munge.pid --seed-file=munge.seed &
until [ -S munge.socket ]; do sleep 0.02; done
slurmctld -D &
while [ $# -gt 0 ]; do
  nsenter --net="/proc/self/fd/$2" slurmd -D -N "$1" &
  shift 2
done
wait
"""


class Slurm:
    def __init__(self, folder, daemons):
        self.folder = folder
        self._daemons = daemons

    def run(self, *argv, env=None, cwd=None):
        env = environment({"SLURM_CONF": self.folder / "slurm.conf"} | (env or {}))
        done = subprocess.run(
            list(map(str, argv)), env=env, cwd=cwd, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{argv} failed: {done.stderr}"
        return done.stdout.strip()

    def submit(self, script, *options, env=None):
        """It runs in a folder that is not the script's."""
        output = script.with_suffix(".out")
        argv = ("sbatch", "--parsable", f"--output={output}", *options, script)
        env = {"TMPDIR": self.folder} | (env or {})
        return Job(self, self.run(*argv, env=env, cwd=self.folder), output)

    def processes(self):
        return psutil.Process(self._daemons.pid).children(recursive=True)


class Job:
    """Leaving a `with` block cancels it."""

    def __init__(self, slurm, number, output):
        self.number = number
        self._slurm = slurm
        self._output = output

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if self._is_going():
            self._slurm.run("scancel", self.number)
            self.wait()
        if error_type is not None:
            print(self.output)

    @property
    def output(self):
        return self._output.read_text(errors="replace") if self._output.exists() else ""

    def wait_for_output(self, text, count=1):
        has_come = lambda: self.output.count(text) >= count  # noqa: E731
        wait_until(lambda: has_come() or not self._is_going(), repr(text), 180)
        assert has_come(), f"the job ended without printing {text!r}"

    def wait(self):
        """Its last state and its exit status."""
        wait_until(lambda: not self._is_going(), "the job's end", 90)
        return tuple(self._fields("State", "exit_code"))

    def _is_going(self):
        return self._fields("State")[0] in ("PENDING", "RUNNING", "COMPLETING")

    def _fields(self, *names):
        asked = ("--noheader", "--states=all", f"--jobs={self.number}")
        return self._slurm.run("squeue", *asked, f"--Format={','.join(names)}").split()


@contextlib.contextmanager
def running_slurm():
    """Within the block, this thread is on the controller's machine."""
    for name, package in _PROGRAMS.items():
        program(name, package)
    with (
        contextlib.closing(Network()) as network,
        network.on("hub"),
        tempfile.TemporaryDirectory(prefix="slurm-") as name,  # pytest's is too long for a socket
    ):
        folder = Path(name)
        _configure(folder)
        daemons = _start(network, folder)
        try:
            slurm = Slurm(folder, daemons)
            what = lambda: f"Slurm to start:\n{(folder / 'log').read_text()}"  # noqa: E731
            wait_until((folder / "slurmctld.pid").exists, what)
            wait_until(lambda: slurm.run("sinfo", "--noheader", "--format=%T") == "idle", what)
            yield slurm
        finally:
            for first in psutil.Process(daemons.pid).children():
                first.kill()  # a process namespace ends with its first process
            daemons.wait()


def _start(network, folder):
    with contextlib.ExitStack() as stack:
        spaces = {}
        for host, machine in _MACHINES.items():
            with network.on(machine):
                spaces[host] = stack.enter_context(Path("/proc/thread-self/ns/net").open()).fileno()
        log = stack.enter_context((folder / "log").open("w"))
        private = ["--uts", "--pid", "--mount-proc", "--kill-child"]
        pairs = [str(word) for pair in spaces.items() for word in pair]
        return subprocess.Popen(
            ["unshare", *private, "sh", "-ec", _START, "sh", *pairs],
            env=environment({"SLURM_CONF": folder / "slurm.conf"}),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=spaces.values(),
        )


def _configure(folder):
    nodes = [
        f"NodeName={host} NodeHostname=localhost NodeAddr={address} Port={6820 + number} CPUs=2"
        for number, (host, address) in enumerate(HOSTS.items())
    ]
    config = _CONFIG.format(folder=folder, address=ADDRESSES["hub"], nodes="\n".join(nodes))
    (folder / "slurm.conf").write_text(config)
    # Nothing here uses control groups, but the plugin for version 2 would call for systemd.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "state").mkdir()
