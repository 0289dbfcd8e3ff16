"""The rendered containers, run as processes. Each pod is a network namespace."""

import contextlib
import subprocess
import sys

import openai
import pytest

from baton.runtime.fetch import fetch
from tests.support.graphs import LETTERS, Metrics, openai_client, split
from tests.support.networks import ADDRESSES, Network
from tests.support.processes import Running, environment, wait_until
from tests.support.programs import program
from tests.support.rendering import AWKWARD, as_started, port_of, render, write_graph

KEY = "the-key"
MACHINES = {"etcd": "hub", "frontend": "head", "prefill": "prefill", "decode": "decode"}
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


class Cluster:
    """Does a kubelet's work, and resolves the names of Services."""

    def __init__(self, rendered, network, folder, stack):
        self.pods = rendered.pods
        self.addresses = {name: ADDRESSES[MACHINES[name]] for name in self.pods}
        self._network = network
        self._rendered = rendered
        self._folder = folder
        self._stack = stack

    def behind(self, service):
        """The address and port that a Service leads to."""
        spec = self._rendered.of_kind("Service")[service]["spec"]
        name = spec["selector"]["app.kubernetes.io/component"]
        return f"{self.addresses[name]}:{port_of(self.pods[name], spec['ports'][0]['targetPort'])}"

    def start(self, name):
        with self._network.on(MACHINES[name]):
            self._start(name)

    def _start(self, name):
        for container in self.pods[name]["containers"]:
            secrets = {("baton-secrets", "BATON_API_KEY"): KEY}
            argv, env = as_started(container, self.addresses[name], secrets)
            argv = [self._mounted(word, name, container) for word in argv]
            env = {variable: self._resolved(value) for variable, value in env.items()}
            env |= {"BATON_STATE_DIR": self._folder / name, "OMP_NUM_THREADS": 1}
            if name == "etcd":
                command = [program(*container["command"], "etcd-server"), *argv]
                process = subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL)
                self._stack.enter_context(process)
                self._stack.callback(process.kill)
            else:
                self._stack.enter_context(Running(container["command"][2], *argv, env=env))

    def passes(self, name, kind):
        return all(self._probe(name, each[kind]) for each in self.pods[name]["containers"])

    def wait_for(self, name, kind):
        wait_until(lambda: self.passes(name, kind), f"the {kind} of {name}", 120)

    def _probe(self, name, probe):
        if "exec" in probe:
            command = [sys.executable, *probe["exec"]["command"][1:]]
            with self._network.on(MACHINES[name]):
                return subprocess.run(command, capture_output=True).returncode == 0
        port, path = port_of(self.pods[name], probe["httpGet"]["port"]), probe["httpGet"]["path"]
        with contextlib.suppress(OSError):
            return fetch(f"http://{self.addresses[name]}:{port}{path}", 5)[0] == 200
        return False

    def _resolved(self, value):
        for name, service in self._rendered.of_kind("Service").items():
            known_as = f"//{name}:{service['spec']['ports'][0]['port']}"
            value = value.replace(known_as, f"//{self.behind(name)}")
        return value

    def _mounted(self, word, name, container):
        volumes = {each["name"]: each for each in self.pods[name].get("volumes", ())}
        for mount in container.get("volumeMounts", ()):
            folder = self._folder / f"volume-{mount['name']}"
            folder.mkdir(exist_ok=True)
            if source := volumes[mount["name"]].get("configMap"):
                for key, text in self._rendered.of_kind("ConfigMap")[source["name"]][
                    "data"
                ].items():
                    (folder / key).write_text(text)
            word = word.replace(f"={mount['mountPath']}/", f"={folder}/")
        return word


def test_the_containers_pass_their_probes_and_split_a_request(tmp_path, tiny_model):
    (tmp_path / "engine.yaml").write_text("max_seq_len: 512")
    workers = split({"served-model-name": AWKWARD, "extra-engine-args": "engine.yaml"})
    graph = write_graph(tmp_path, model=tiny_model, workers=workers)
    plain = render(graph, "kubernetes")
    guarded = render(graph, "kubernetes", "--port=8001", f"--set=gateway.api-key={KEY}")
    (tmp_path / "engine.yaml").unlink()
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network()))
        stack.enter_context(network.on("hub"))
        cluster, with_gateway = (
            Cluster(each, network, tmp_path, stack) for each in (plain, guarded)
        )
        assert not any(with_gateway.passes(name, kind) for name in cluster.pods for kind in PROBES)
        cluster.start("etcd")
        cluster.wait_for("etcd", "startupProbe")
        for each in (cluster, with_gateway):
            each.start("frontend")
        for each in (cluster, with_gateway):
            each.wait_for("frontend", "startupProbe")
            assert not each.passes("frontend", "readinessProbe")
        for role in workers:
            cluster.start(role)
        for name in cluster.pods:
            for kind in PROBES:
                cluster.wait_for(name, kind)
        for kind in PROBES:
            with_gateway.wait_for("frontend", kind)

        def answer(each, key):
            url = f"http://{each.behind('demo-frontend')}"
            client = openai_client(url).with_options(api_key=key, max_retries=3)
            request = {"model": AWKWARD, "prompt": "hello " * 20, "temperature": 0}
            return client.completions.create(**request, extra_body=LETTERS).choices[0].text

        system = f"{cluster.addresses['decode']}:{port_of(cluster.pods['decode'], 'system')}"
        pulls = lambda: Metrics(f"http://{system}/metrics").value(  # noqa: E731
            "baton_kv_transfers_total", outcome="ok"
        )
        text = wait_until(lambda: (text := answer(cluster, "none")) and pulls() and text, "a pull")
        assert answer(with_gateway, KEY) == text
        with pytest.raises(openai.AuthenticationError):
            answer(with_gateway, "wrong")
