"""`baton check`, and the JSON Schema."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.validation import validate_graph
from baton.graph.spec.loader import parse_graph, read_graph, shipped_graphs
from baton.graph.spec.schema import json_schema
from baton.graph.spec.variables import mask, unmask
from baton.settings.schema.yaml_file import parse_yaml
from tests.support.plans import DECODE, graph_of

ROOT = Path(__file__).parents[3]
VALIDATOR = jsonschema.Draft202012Validator(json_schema())
NODES = "nodes: {a: {gpus: 1}, b: {gpus: 1}}\n"


def check(text):
    return validate_graph(graph_of(text), Hardware(1, ("0",)), {})


def is_valid(text):
    document = json.dumps(parse_yaml(mask(text), "g.yaml"), ensure_ascii=False)
    return VALIDATOR.is_valid(json.loads(unmask(document)))


def group(keys, role="decode"):
    return f"workers:\n  d: {{role: decode}}\n  w: {{role: {role}, {keys}}}\n"


def examples():
    """Each whole graph among the shipped files and the pages of the manual."""
    yield from ((name, path.read_text()) for name, path in shipped_graphs().items())
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        for block in re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.M | re.S):
            if re.search("^workers:", block, re.M):
                yield page.name, block


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "graphs" / "graph.schema.json").read_text())
    assert published == json_schema(), "run: baton check --schema > graphs/graph.schema.json"
    VALIDATOR.check_schema(published)


@pytest.mark.parametrize("text", [pytest.param(text, id=name) for name, text in examples()])
def test_every_example_fits_the_schema_and_is_read(text):
    assert is_valid(text)
    environ = dict.fromkeys(re.findall(r"\$\{(\w+)\}", text), "10.0.0.9")
    assert parse_graph(text, Path("g.yaml"), environ).groups


@pytest.mark.parametrize("path", shipped_graphs().values(), ids=shipped_graphs())
def test_shipped_graphs_pass_without_a_gpu(path):
    assert validate_graph(read_graph(path, {}), Hardware(1, ()), {}).workers


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (DECODE + "nodse: {}", ":2: unknown key 'nodse'; did you mean 'nodes'"),
        (DECODE + "common: &c {}", ":2: unknown key 'common'; the keys here are .* x-"),
        (DECODE + "nodes: [a]", ":2: nodes: expected 'key: value' lines, got a list"),
        (DECODE + "nodes: {a: {adress: x}}", ":2: unknown key 'adress'; did you mean 'address'"),
        (DECODE + "nodes: {a: {address: 'x:80'}}", ":2: address: expected .* with no port"),
        (DECODE + "nodes: {a: {ssh: -oX}}", r":2: ssh: expected \[USER@\]HOST"),
        (DECODE + "nodes: {a: {gpus: all}}", ":2: gpus: expected a whole number, got 'all'"),
        (DECODE + "discovery: {etcd: {port: 0}}", ":2: port: expected 1 to"),
        (DECODE + "frontend: {replica: 2}", ":2: unknown key 'replica'; did you mean 'replicas'"),
        (DECODE + "gateway: {prot: 1}", ":2: unknown key 'prot'; did you mean 'port'"),
        (DECODE + "gateway: {frontend-url: x}", ":2: frontend-url: this cannot be set here"),
        (DECODE + "gateway: true", ":2: gateway: expected 'key: value' lines"),
        (DECODE + "balance: {min-decode: 0}", ":2: min-decode: must be at least 1"),
        (DECODE + "secrets: [a-b]", ":2: a-b: this is not the name"),
        (DECODE + "secrets: {A: Hub}", ":2: name: expected a name in lower case"),
        (group("max-seq-len: 9"), ":3: unknown key 'max-seq-len'; it belongs under `args`"),
        (group("replicas: 1.5"), ":3: replicas: expected a whole number"),
        (group("args: {dtype: fp8}"), ":3: dtype: expected one of"),
        (group("args: {max-seq-len: [1]}"), ":3: max-seq-len: expected a single value"),
        (group("", role="decoder"), ":3: role: .*did you mean 'decode'"),
        ("workers: {d: {replicas: 1}}", ":1: d: the group needs a role"),
    ],
)
def test_the_reader_and_the_schema_refuse_the_same_mistake(text, error):
    assert not is_valid(text)
    with pytest.raises(BatonError, match=error):
        graph_of(text)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (group("node: c") + NODES, ":3: node: there is no node 'c'; did you mean"),
        (group("node: c"), ":3: node: there is no node 'c'; list it under"),
        (group("node: a, nodes: [b]") + NODES, ":3: nodes: `node` is given too"),
        (DECODE + "discovery: {etcd: {address: 'a:1', port: 2}}", ":2: port: with an `address`"),
        (DECODE + "discovery: {etcd: 'a:b'}", ":2: address: expected a URL such as"),
        (DECODE + "nodes: {a: {address: 0.0.0.0}}", ":2: address: a peer could not reach a"),
        (DECODE + "nodes: {a: {address: '::1'}, b: {address: 10.0.0.2}}", "b could not reach a"),
        (group("gpus: 2"), ":3: too few GPUs on this machine: w-0 needs 2 GPUs, but there are 1"),
        (group("node: b, gpus: 1, replicas: 2") + NODES, ":3: .*node b: w-1 needs 1 GPU, but oth"),
        (group("args: {pipeline-parallel-size: 2}") + "nodes: {a: {gpus: 0}}", ":3: too few GPUs"),
        (group("gpus: 4, args: {tensor-parallel-size: 2}"), ":3: w: `gpus` is 4, but its parallel"),
        (group("gpus: 1, args: {device: cpu}"), ":3: w: `gpus` is 1, but its device is cpu"),
        (group("gpus: 2, args: {engine: builtin}"), ":3: too few GPUs .*w-0 needs 2 GPUs"),
        (group("args: {engine: trtllm, numerics: exact}"), ":3: w: --numerics exact: TensorRT-LLM"),
        (group("gpus: 2, args: {numerics: exact}", "encode"), ":3: w: .*but an encode worker"),
        (group("nodes-per-worker: 2") + NODES, ":3: nodes-per-worker: list 2 different nodes"),
        (group("nodes: [a, b], nodes-per-worker: 2, gpus: 3") + NODES, "a multiple of 2"),
        (
            group("nodes: [a, b], nodes-per-worker: 2, args: {engine: builtin}") + NODES,
            ":3: w: the built-in engine keeps its ranks on one machine, so .* cannot span 2 nodes",
        ),
        (DECODE + "gateway: {port: 8000}", ":2: frontend and gateway .* 8000 .*`gateway.port`"),
        (DECODE + "frontend: {port: 8079, replicas: 2}\ngateway:", ":2: frontend-1 and gateway"),
        (DECODE + "frontend: {port: 2380}\n" + NODES, ":2: etcd's peer port and frontend"),
        (group("replicas: 2, args: {control-port: 7}"), ":3: w-0 and w-1 .*remove `control-port`"),
        (group("env: {DYN_SYSTEM_PORT: 8000}"), ":3: frontend and w-0 would both listen"),
        ("workers: {frontend: {role: decode}}\nfrontend: {replicas: 2}", ":1: .*rename the group"),
        (DECODE + "gateway: {api-key: k}\nfrontend: {host: '::'}", ":3: .*go round the gateway"),
        (DECODE + "gateway: {api-key: a b}", ":2: gateway: BATON_API_KEY: a key may hold only"),
        (DECODE + "balance: {ttft: 1s}", ":2: balance: the balancer needs both limits"),
        (DECODE + "balance: {ttft: 1s, itl: 9}", ":2: balance: min-prefill is 1, but .* has 0"),
        (group("", "aggregated"), ":3: d-0 and w-0 .*role is decode .*; give them one role"),
        (group("args: {kv-block-size: 16}", "prefill"), ":3: .*kv-block-size is 32 .*make them"),
        (group("args: {served-model-name: x}", "prefill"), ":3: w: no decode worker of x"),
        (group("args: {served-model-name: x}", "encode"), ":3: w: no decode or aggregated"),
        (
            group("", "encode") + "  p: {role: prefill, args: {mm-processor-kwargs: {a: 1}}}",
            ":4: .*mm-processor-kwargs is {} for the first",
        ),
    ],
)
def test_what_could_not_run_is_named_with_its_line_and_a_fix(text, error):
    with pytest.raises(BatonError, match=error):
        check(text)


def test_a_file_reads_alike_however_it_is_written(tmp_path):
    clean = "frontend: {port: 9}\nworkers:\n  d: {role: decode, gpus: 1, args: {max-seq-len: 64}}"
    written = (
        "x-base: &base {role: decode, gpus: '1'}\r\nx-args: &args {max-seq-len: '64'}\r\n"
        'frontend: {port: "9"}\r\nworkers:\r\n  d:\r\n    <<: *base\r\n    args: *args\r\nmodel: m'
    )
    (tmp_path / "g.yaml").write_bytes(written.encode("utf-8-sig"))
    plan = validate_graph(read_graph(tmp_path / "g.yaml"), Hardware(1, ("0",)), {})
    assert plan.local_launches == check(clean).local_launches
    assert is_valid(written)


def test_the_command_reports_every_problem_or_the_processes(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "baton", "check", "g.yaml", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "g.yaml").write_text(
        "model: no/such\nworkers:\n  d: {role: decode, gpus: x}\nnam: n"
    )
    refused = run()
    assert (refused.returncode, re.findall(r"g.yaml:(\d)", refused.stderr)) == (1, ["3", "4"])
    passed = run("--set", "workers.d.gpus=2", "--set", "nam=", "--gpus", "2")
    assert (passed.returncode, passed.stdout.splitlines()[-1]) == (0, "  d-0       decode, 2 GPUs")
