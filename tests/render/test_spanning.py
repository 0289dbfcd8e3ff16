"""A worker that spans two pods drains when they are deleted.

Each pod has its own processes, temporary folder and network, and starts as Dynamo's operator would
have it: `mpirun` in the first, and `sshd` in the second.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil

from tests.support.graphs import ENDLESS, openai_client
from tests.support.networks import ADDRESSES, Network
from tests.support.processes import Running, environment, wait_until
from tests.support.programs import program
from tests.support.rendering import SPANNING, render, write_graph

# Stands in for TensorRT-LLM's launcher. Rank 0 runs the command as a child, without MPI's
# variables, and handles no signal. The other ranks last until that command has ended.
LAUNCHER = """\
#!/bin/bash
cd "$(dirname "$0")"
if ((OMPI_COMM_WORLD_RANK == 0)); then
  (unset "${!OMPI_@}" "${!PMIX_@}"; "$@"; echo $? >draft; mv draft status) &
  wait
else
  touch rank-started
  until [[ -e status ]]; do sleep 0.05; done
  touch rank-finished
fi
"""


class Pod:
    """A shell that hands its place to the last command, as some do, and so to the signal."""

    def __init__(self, network, machine, script, folder):
        self._network, self._machine = network, machine
        (folder / machine).mkdir()
        path = os.pathsep.join(map(str, (folder, Path(sys.executable).parent, os.environ["PATH"])))
        self._env = environment({"TMPDIR": folder / machine, "PATH": path, "OMP_NUM_THREADS": 1})
        private = ("--uts", "--pid", "--mount-proc", "--kill-child")
        command = ["unshare", *private, "sh", "-c", f"hostname {machine} && {script}"]
        with network.on(machine):
            self._outer = subprocess.Popen(command, env=self._env, stdin=subprocess.DEVNULL)
        [self._first] = wait_until(psutil.Process(self._outer.pid).children, "the pod to start")

    def delete(self, container):
        """What a kubelet does, short of the kill at the end of the grace period."""
        if hook := container.get("lifecycle", {}).get("preStop"):
            inside = ("nsenter", f"--target={self._first.pid}", "--pid", "--mount", "--net")
            subprocess.run([*inside, *hook["exec"]["command"]], env=self._env, timeout=130)
        self._signal(signal.SIGTERM)
        self._outer.wait(30)

    def close(self):
        self._signal(signal.SIGKILL)
        self._outer.wait()

    def _signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._first.send_signal(number)


def follower_script(folder):
    for name in ("host", "user"):
        keygen = program("ssh-keygen", "openssh-client")
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    options = {
        "ListenAddress": ADDRESSES["decode"],
        "HostKey": folder / "host",
        "AuthorizedKeysFile": folder / "user.pub",
        "AuthenticationMethods": "publickey",
        "StrictModes": "no",
        "PidFile": "none",
        "SetEnv": f"TMPDIR={folder / 'decode'}",
    }
    flags = [f"-o{key}={value}" for key, value in options.items()]
    return f"exec {shlex.join([program('sshd', 'openssh-server'), '-D', '-f/dev/null', *flags])}"


def leader_script(folder, command):
    program("mpirun", "openmpi-bin")  # run by its full path, it would put its folder first on PATH
    ssh = f"-F /dev/null -i {folder}/user -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"
    mpirun = [
        *("mpirun", "--allow-run-as-root", "--bind-to", "none", "-n", "2"),
        *("-H", f"{ADDRESSES['prefill']},{ADDRESSES['decode']}", "--mca", "plm_rsh_args", ssh),
        *("-x", "PATH", "bash", "-c", shlex.join(["launcher", *command])),
    ]
    return f"exec {shlex.join(mpirun)}"


def test_an_open_request_finishes_and_the_other_pods_rank_outlives_it(tmp_path, tiny_model):
    main = render(write_graph(tmp_path, **SPANNING), "dynamo").pods["w"]["containers"][0]
    with contextlib.ExitStack() as stack:
        # pytest's folder is too long for MPI's sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pods-")))
        (folder / "launcher").write_text(LAUNCHER)
        (folder / "launcher").chmod(0o755)
        network = stack.enter_context(contextlib.closing(Network()))

        def start(machine, script):
            return stack.enter_context(contextlib.closing(Pod(network, machine, script, folder)))

        follower = start("decode", follower_script(folder))
        wait_until(lambda: network.listeners("decode"), "sshd")
        # The hook does not depend on the engine, so this is the one that runs without a GPU.
        command = [*main["command"], f"--model={tiny_model}", "--device=cpu", "--drain-seconds=120"]
        leader = start("prefill", leader_script(folder, command))
        stack.enter_context(network.on("prefill"))
        stack.enter_context(
            Running("baton.frontend", "--port=8000", env={"TMPDIR": folder / "prefill"})
        )
        client = openai_client("http://127.0.0.1:8000")

        def open_stream():
            assert not (folder / "status").exists(), "the worker has ended"
            with contextlib.suppress(openai.APIError):
                return client.completions.create(model=str(tiny_model), prompt="hello", **ENDLESS)

        stream = wait_until(open_stream, "the model to be served", 120)
        next(stream)
        assert (folder / "rank-started").exists()
        with ThreadPoolExecutor() as kubelets:
            deletions = [kubelets.submit(pod.delete, main) for pod in (follower, leader)]
            assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        for deletion in deletions:
            deletion.result()
        assert (folder / "status").read_text() == "0\n"
        assert (folder / "rank-finished").exists()
