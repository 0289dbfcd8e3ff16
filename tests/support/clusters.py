"""A graph on the nodes of a `Network`, started by hand or through real ssh servers."""

import contextlib
import json
import subprocess
from pathlib import Path

import yaml

from tests.support.graphs import LETTERS, Graph, group, openai_client
from tests.support.networks import ADDRESSES, NODES
from tests.support.processes import ROOT, Running, run_module, wait_until
from tests.support.programs import program
from tests.support.replies import ask
from tests.support.routing import new_tokens

PULL_SECONDS = 1


class Cluster(Graph):
    """Has a `Graph`'s ways to ask, for a caller that is on the head. It starts nothing itself."""

    def __init__(self, network, folder, model, args=None, node_keys=None, **top):
        self.network, self.folder, self.model = network, Path(folder), str(model)
        self.url = "http://127.0.0.1:8000"
        self.client = openai_client(self.url)
        self.state_dir = self.folder / "head"
        self.path = self.folder / "graph.yaml"
        args = {"kv-transfer-timeout-seconds": PULL_SECONDS, "kv-lease-seconds": 3} | (args or {})
        # Namespaces share their memory, through which UCX would otherwise move the cache.
        node_keys = {"env": {"UCX_TLS": "tcp,self"}} | (node_keys or {})
        content = {
            "model": self.model,
            "nodes": {name: {"address": ADDRESSES[name]} | node_keys for name in NODES},
            "workers": {role: group(role, args, node=role) for role in ("prefill", "decode")},
        }
        self.path.write_text(yaml.safe_dump(content | top, sort_keys=False))

    def up(self, where, *flags, env=None):
        with self.network.on(where):
            state = ("--state-dir", self.folder / where)
            return Running("baton", "up", self.path, *state, *flags, env=env)

    def command(self, where, *words, env=None):
        with self.network.on(where):
            return run_module("baton", *words, "--state-dir", self.folder / where, env=env)

    def rows(self, where):
        result = self.command(where, "ps", "--json")
        assert result.returncode == 0, result.stderr
        return {row["name"]: row for row in json.loads(result.stdout)}

    def check_handoff(self, one_machine):
        """The answer is that of one machine, and its KV cache came over the link."""
        case = _new_case()
        before = self._counts()
        with self.network.on("head"):
            answer = ask(self, **case)
        pulls, recomputed, pulled, sent, received = self._growth(before)
        assert answer == ask(one_machine, **case)
        assert (pulls, recomputed) == (1, 0)
        # 2 layers, keys and values, 2 heads of 16 floats: 100 times the size of the token ids.
        assert pulled >= len(case["prompt"]) * 2 * 2 * 2 * 16 * 4
        assert min(sent, received) >= pulled

    def check_recompute(self, one_machine):
        """The same with the link cut. The client gives up long before TCP would."""
        case = _new_case()
        before = self._counts()
        with self.network.cut("prefill", "decode"), self.network.on("head"):
            self.client, patient = self.client.with_options(timeout=PULL_SECONDS + 15), self.client
            try:
                answer = ask(self, **case)
            finally:
                self.client = patient
            assert self._growth(before)[:3] == [0, 1, 0]
        assert answer == ask(one_machine, **case)

    def _counts(self):
        with self.network.on("head"):
            metrics = self.metrics("decode-0")
        return [
            metrics.value("baton_kv_transfers_total", outcome="ok"),
            metrics.value("baton_kv_transfers_total", outcome="recomputed"),
            metrics.value("baton_kv_transfer_bytes_total"),
            self.network.link_bytes("prefill")[1],
            self.network.link_bytes("decode")[0],
        ]

    def _growth(self, before):
        return [now - then for now, then in zip(self._counts(), before, strict=True)]


def _new_case():
    return {"prompt": new_tokens(1200), "max_tokens": 16, **LETTERS}


@contextlib.contextmanager
def ssh_servers(network, folder):
    """One on each node, which admits only a key made here. Gives the client's options."""
    sshd, keygen = program("sshd", "openssh-server"), program("ssh-keygen", "openssh-client")
    for name in ("host", "user"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known").write_text(f"10.77.0.* {(folder / 'host.pub').read_text()}")
    Path("/run/sshd").mkdir(exist_ok=True)  # sshd insists, and its service would have made it
    with contextlib.ExitStack() as stack:
        for name in NODES:
            (folder / name).mkdir()
            options = {
                "ListenAddress": ADDRESSES[name],
                "HostKey": folder / "host",
                "AuthorizedKeysFile": folder / "user.pub",
                "AuthenticationMethods": "publickey",
                "PermitUserRC": "no",
                "StrictModes": "no",
                "PidFile": "none",
                "LogLevel": "ERROR",
                "SetEnv": f"TMPDIR={folder / name} PYTHONPATH={ROOT / 'components'}:{ROOT}",
            }
            flags = [f"-o{key}={value}" for key, value in options.items()]
            with network.on(name):
                server = subprocess.Popen([sshd, "-D", "-e", "-f", "/dev/null", *flags])
            stack.enter_context(server)
            stack.callback(server.terminate)
            wait_until(lambda name=name: network.listeners(name), f"sshd on {name}")
        client = ["-F", "/dev/null", "-i", str(folder / "user"), "-oIdentitiesOnly=yes"]
        yield [*client, f"-oUserKnownHostsFile={folder / 'known'}"]
