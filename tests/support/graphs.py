"""A real `baton up` for a test.

with running_graph(tmp_path, model, split(args={"num-kv-blocks": 64})) as graph:
    graph.complete([5, 6, 7], max_tokens=4).choices[0].text
    graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="ok")
    graph.wait_until_idle()
"""

import contextlib
import json
import urllib.request
from pathlib import Path

import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from baton.graph.control.process_table import processes
from baton.runtime.addresses import free_port
from baton.runtime.state import StateDir
from tests.support.processes import Running, wait_until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
READY = "Baton is ready at"
# For the tiny model: other bytes make no text, and so hide a wrong token.
LETTERS = {"allowed_token_ids": list(range(67, 93))}
ENDLESS = {"max_tokens": 1500, "stream": True, "extra_body": {"ignore_eos": True}}

# The references are computed on the CPU, whatever else the machine has.
_ON_CPU = {"device": "cpu"}


def group(role, args=None, **keys):
    """One entry of a graph's `workers`. A value of None in `args` unsets a default."""
    return {"role": role, "args": _ON_CPU | (args or {}), **keys}


def split(args=None, **keys):
    """The workers `prefill-0` and `decode-0`."""
    return {role: group(role, args, **keys) for role in ("prefill", "decode")}


def unsplit(args=None, **keys):
    """The worker `worker-0`."""
    return {"worker": group("aggregated", args, **keys)}


@contextlib.contextmanager
def running_graph(folder, model, workers, frontend=None, env=None, top=None):
    with Graph(folder, model, workers, frontend, env, top) as graph:
        graph.wait_for_output(READY, seconds=240)
        yield graph


def http_get(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=10) as response:
        return response.read().decode()


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=120)


class Metrics:
    """One scrape."""

    def __init__(self, url):
        self.text = http_get(url)
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def value(self, name, **labels):
        """The sum of the series that have these labels. There must be one."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no {name} with {labels} in:\n{self.text}"
        return sum(values)

    def busy(self):
        """The open requests and held blocks, by state. Empty for an idle worker."""
        return {
            sample.labels["state"]: sample.value
            for sample in self.samples
            if sample.name in ("baton_requests", "baton_kv_blocks")
            and sample.labels["state"] not in ("free", "cached")
            and sample.value
        }


class Graph(Running):
    """Started, but not waited for: most tests want `running_graph`."""

    def __init__(self, folder, model, workers, frontend=None, env=None, top=None):
        self.model = str(model)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai_client(self.url)
        self.state_dir = Path(folder, "state")
        self.path = Path(folder, "graph.yaml")
        content = {"model": self.model, "frontend": frontend, "workers": workers} | (top or {})
        self.path.write_text(yaml.safe_dump(json.loads(json.dumps(content)), sort_keys=False))
        flags = ("--port", self.port, "--state-dir", self.state_dir)
        super().__init__("baton", "up", self.path, *flags, env=env)

    def members(self):
        """The rows of `baton ps --all`, by name."""
        return {member.name: member for member in processes(StateDir(self.state_dir))}

    def process_of(self, name):
        return psutil.Process(self.members()[name].pid)

    @property
    def bare_url(self):
        """The frontend itself, behind the gateway on `url`."""
        (flag,) = [word for word in self.process_of("frontend").cmdline() if "inner-port" in word]
        return f"http://127.0.0.1:{flag.partition('=')[2]}"

    def metrics(self, name):
        return Metrics(self.members()[name].metrics_url)

    def complete(self, prompt, **options):
        """A completion, greedy by default. Options that OpenAI lacks go in `extra_body`."""
        options = {"model": self.model, "temperature": 0} | options
        return self.client.completions.create(prompt=prompt, **options)

    def chat(self, content, **options):
        options = {"model": self.model, "temperature": 0} | options
        messages = [{"role": "user", "content": content}]
        return self.client.chat.completions.create(messages=messages, **options)

    def routing(self, prompt):
        """What the router says of a short request: its `worker_id` and `timing`."""
        fields = {"nvext": {"extra_fields": ["worker_id", "timing"]}}
        return self.complete(prompt, max_tokens=2, extra_body=fields).nvext

    def is_split(self):
        used = self.routing("hello")["worker_id"]
        return used.get("prefill_worker_id") not in (None, used["decode_worker_id"])

    def splits_again(self):
        """For `wait_until`: a frontend answers 503 for a moment as it learns of new workers."""
        with contextlib.suppress(openai.APIStatusError):
            return self.is_split()

    def wait_for_state(self, name, state, seconds=60):
        wait_until(
            lambda: self.members()[name].state == state,
            lambda: f"{name} to be {state}, in {self.members()}",
            seconds,
        )

    def wait_until_idle(self, seconds=10):
        """The default is well short of a lease, so blocks freed only by expiry fail the test."""

        def busy():
            workers = [m for m in self.members().values() if m.is_worker and m.metrics_url]
            return {m.name: held for m in workers if (held := Metrics(m.metrics_url).busy())}

        wait_until(lambda: not busy(), lambda: f"idle workers, but they hold {busy()}", seconds)
