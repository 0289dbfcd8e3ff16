"""What `--to kubernetes` and `--to dynamo` write."""

import json
import re
from importlib import metadata

import kubernetes_validate
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.gateways.settings import GatewaySettings
from baton.graph.render.containers import literal
from baton.graph.render.manifests import label, to_yaml
from baton.graph.spec.loader import shipped_graphs
from baton.settings.engine_choice import EngineChoice
from baton.settings.resolve import resolve
from baton.settings.schema.flags import parse
from tests.support.graphs import split, unsplit
from tests.support.rendering import (
    AWKWARD,
    SPANNING,
    as_started,
    port_of,
    render,
    validate,
    write_graph,
)

pytestmark = pytest.mark.slow

both_targets = pytest.mark.parametrize("target", ["kubernetes", "dynamo"])

SECRET = "hunter2-hunter2"
OPERATOR = {
    "DYN_NAMESPACE": "team-demo",
    "DYN_NAMESPACE_PREFIX": "team-demo",
    "DYN_NAMESPACE_WORKER_SUFFIX": "1a2b",
    "DYN_DISCOVERY_BACKEND": "kubernetes",
    "DYN_HTTP_PORT": "8000",
}


@pytest.fixture
def full_graph(tmp_path):
    (tmp_path / "engine.yaml").write_text("max_batch_size: 3\n")
    for name in ("cert.pem", "key.pem"):
        (tmp_path / name).write_text(f"private {name}")
    args = {"extra-engine-args": "engine.yaml", "drain-seconds": 100.5}
    return write_graph(
        tmp_path,
        name="My Graph_1",
        image="registry.example/baton:7",
        secrets={"HF_TOKEN": {"name": "hub", "key": "token"}},
        discovery={"nats": {}},
        frontend={"replicas": 2, "port": 8100},
        gateway={"api-key": SECRET, "tls-cert-path": "cert.pem", "tls-key-path": "key.pem"},
        workers={
            "Pre_fill": {"role": "prefill", "gpus": 4, "replicas": 2, "image": "other:1"},
            "decode": {"role": "decode", "gpus": 2, "args": args, "env": {"DB_PASSWORD": SECRET}},
            "spare": {"role": "decode", "gpus": 2, "replicas": 0},
        },
    )


def worker_in(pod, target, engine="builtin", **options):
    injected = OPERATOR if target == "dynamo" else {}
    argv, env = as_started(pod["containers"][0], injected=injected, **options)
    return resolve(argv, env, EngineChoice(engine, "a test")), env


@both_targets
@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_every_kind_of_object_fits_the_schemas(full_graph, target, version):
    for manifest in render(full_graph, target).manifests:
        validate(manifest, version)


def test_the_schemas_catch_a_misspelt_field():
    deployment = render("agg", "kubernetes").of_kind("Deployment")["agg-worker"]
    deployment["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        validate(deployment)


@both_targets
@pytest.mark.parametrize("name", shipped_graphs())
def test_a_shipped_graph_gets_defaults_that_its_processes_take(name, target):
    rendered = render(name, target)
    validate(rendered.manifests[-1])
    pods = rendered.pods
    backend = "kubernetes" if target == "dynamo" else "etcd"
    assert ("etcd" in pods) == (backend == "etcd")
    main, door = pods["frontend"]["containers"]
    assert main["command"] == ["python3", "-m", "baton.frontend"]
    frontend = parse(
        FrontendSettings, *as_started(main, injected=OPERATOR if "k" in backend else {})
    )
    gateway, inner = (
        parse(GatewaySettings, *as_started(door)),
        port_of(pods["frontend"], "frontend"),
    )
    assert (gateway.host, gateway.port) == ("0.0.0.0", port_of(pods["frontend"], "http"))
    assert (gateway.open, gateway.port, frontend.own_address) == (True, 8000, ("127.0.0.1", inner))
    assert gateway.frontend_url == (f"http://127.0.0.1:{inner}",)
    assert frontend.discovery_backend == backend
    for pod in (pod for role, pod in pods.items() if role not in ("frontend", "etcd")):
        [main], (worker, env) = pod["containers"], worker_in(pod, target)
        assert main["command"] == ["python3", "-m", "worker"]
        assert main["image"] == f"baton:{metadata.version('baton-llm')}"
        gpus = {"prefill": 2, "decode": 4}[worker.role] if name == "llama_70b" else 1
        assert main["resources"] == {"limits": {"nvidia.com/gpu": str(gpus)}}
        assert worker.settings.tensor_parallel_size == gpus
        assert worker.settings.discovery_backend == backend
        assert worker.settings.namespace.startswith(frontend.namespace)
        assert worker.settings.control_host == "10.1.2.3"
        assert worker.settings.control_port == port_of(pod, "control")
        assert int(env["DYN_SYSTEM_PORT"]) == port_of(pod, "system")
        assert pod["terminationGracePeriodSeconds"] > worker.settings.drain_seconds
    assert "launch/Dockerfile" in rendered.notes


@both_targets
def test_workers_find_the_encoder(target):
    pods = render("multimodal", target).pods
    encoder, _ = worker_in(pods["encode"], target)
    for role in ("prefill", "decode"):
        assert worker_in(pods[role], target)[0].settings.encode_endpoint == encoder.endpoint


@both_targets
def test_sizes_images_and_files_reach_the_pods(full_graph, target):
    rendered = render(full_graph, target)
    prefill, decode = (rendered.pods[name]["containers"][0] for name in ("pre-fill", "decode"))
    assert (prefill["image"], decode["image"]) == ("other:1", "registry.example/baton:7")
    assert prefill["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert (
        worker_in(rendered.pods["pre-fill"], target, "trtllm")[0].settings.tensor_parallel_size == 4
    )
    assert rendered.pods["decode"]["terminationGracePeriodSeconds"] == 111
    [(name, config_map)] = rendered.of_kind("ConfigMap").items()
    [(key, text)] = config_map["data"].items()
    mount = decode["volumeMounts"][0]
    assert {"name": mount["name"], "configMap": {"name": name}} in rendered.pods["decode"][
        "volumes"
    ]
    assert f"--extra-engine-args={mount['mountPath']}/{key}" in decode["args"]
    assert text == "max_batch_size: 3\n"


def test_replicas_and_shared_memory(full_graph):
    deployments = render(full_graph, "kubernetes").of_kind("Deployment")
    expected = {"frontend": 2, "pre-fill": 2, "decode": 1, "spare": 0}
    assert {name: each["spec"]["replicas"] for name, each in deployments.items()} == {
        f"my-graph-1-{name}": count for name, count in (expected | {"etcd": 1, "nats": 1}).items()
    }
    pod = deployments["my-graph-1-pre-fill"]["spec"]["template"]["spec"]
    assert pod["volumes"] == [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}]
    assert pod["containers"][0]["volumeMounts"] == [{"name": "shm", "mountPath": "/dev/shm"}]
    components = render(full_graph, "dynamo").manifests[-1]["spec"]["components"]
    assert {each["name"]: each["replicas"] for each in components} == expected
    assert [each.get("sharedMemorySize") for each in components] == [None, "8Gi", "8Gi", "8Gi"]


@both_targets
def test_secrets_are_only_referred_to(full_graph, target, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    rendered = render(full_graph, target)
    for secret in (SECRET, "hf_0123456789", "private"):
        assert secret not in rendered.text + rendered.notes
    stored = {("hub", "token"): "t", ("baton-secrets", "DB_PASSWORD"): "p"}
    _, env = as_started(rendered.pods["decode"]["containers"][0], secrets=stored)
    assert (env["HF_TOKEN"], env["DB_PASSWORD"]) == ("t", "p")
    assert "the key DB_PASSWORD of the Secret baton-secrets" in rendered.notes


@pytest.mark.parametrize("target", ["kubernetes", "dynamo", "slurm"])
@pytest.mark.parametrize("value", [f"x{SECRET}", "https://me:pass@host/x"])
def test_a_secret_pasted_into_a_flag_is_refused(tmp_path, monkeypatch, target, value):
    monkeypatch.setenv("OPEN_SESAME", SECRET)
    graph = write_graph(tmp_path, secrets=["OPEN_SESAME"], workers=unsplit({"revision": value}))
    with pytest.raises(BatonError, match=r"would show a secret.*revision") as refusal:
        render(graph, target)
    assert value not in str(refusal.value)


@both_targets
def test_the_gateway_is_the_only_way_to_the_frontend(full_graph, target):
    pod = render(full_graph, target).pods["frontend"]
    main, door = pod["containers"]
    frontend = parse(FrontendSettings, *as_started(main, injected=OPERATOR))
    stored = {("baton-secrets", "BATON_API_KEY"): "key"}
    gateway = parse(GatewaySettings, *as_started(door, secrets=stored))
    assert (frontend.host, frontend.port, frontend.router_replica_sync) == ("127.0.0.1", 8100, True)
    assert gateway.frontend_url == ("http://127.0.0.1:8100",)
    assert (gateway.host, gateway.port, gateway.api_key) == ("0.0.0.0", port_of(pod, "http"), "key")
    assert str(gateway.tls_key_path) == f"{door['volumeMounts'][0]['mountPath']}/tls.key"
    assert pod["volumes"] == [{"name": "tls", "secret": {"secretName": "my-graph-1-tls"}}]
    assert door["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"


@both_targets
def test_with_the_gateway_off_the_service_leads_to_the_frontend(target):
    pod = render("disagg", target, "--set=gateway=off").pods["frontend"]
    (main,) = pod["containers"]
    frontend = parse(FrontendSettings, *as_started(main, injected=OPERATOR))
    assert frontend.own_address == ("0.0.0.0", port_of(pod, "http"))


@both_targets
def test_awkward_values_arrive_unchanged(tmp_path, target):
    (tmp_path / "check.json").write_text('{"token_ids": [5]}')
    args = {"health-check-payload": f"@{tmp_path}/check.json"}
    graph = write_graph(tmp_path, model=AWKWARD, env={"NOTE": AWKWARD}, workers=unsplit(args))
    rendered = render(graph, target)
    (tmp_path / "check.json").unlink()
    worker, env = worker_in(rendered.pods["worker"], target)
    assert (worker.settings.model, env["NOTE"]) == (AWKWARD, AWKWARD)
    assert worker.settings.health_check_payload == {"token_ids": [5]}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text() | st.text("$()A \n\r\t#:-'\"\\"))
def test_any_text_passes_yaml_and_the_kubelet(text):
    container = yaml.safe_load(to_yaml([{"args": [literal(text)]}]))
    assert as_started(container, injected={"A": "expanded"})[0] == [text]
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,18}[a-z0-9])?", label(text))


@pytest.mark.parametrize("text", ["y", "n", "N", "on", "No", "null", "1e3", "0o7", "1_0", "~", ""])
def test_text_that_kubectl_would_read_as_something_else_is_quoted(text):
    assert to_yaml([{"value": text}]).splitlines()[-1] in (
        f"value: {json.dumps(text)}",
        f"value: '{text}'",
    )


def test_servers_that_already_run_are_not_started(tmp_path):
    discovery = {"etcd": "http://etcd.infra:2379", "nats": "nats://nats.infra:4222"}
    pods = render(write_graph(tmp_path, discovery=discovery, workers=unsplit()), "kubernetes").pods
    assert pods.keys() == {"frontend", "worker"}
    worker, env = worker_in(pods["worker"], "kubernetes")
    assert (env["ETCD_ENDPOINTS"], env["NATS_SERVER"]) == tuple(discovery.values())
    assert worker.settings.event_plane == "nats"


@both_targets
def test_a_machines_own_gpus_are_left_behind(tmp_path, target):
    pinned = {"args": {"device": "cuda:3"}, "env": {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}}
    workers = {"prefill": {"role": "prefill", "node": "b"}, "decode": {"role": "decode"} | pinned}
    graph = write_graph(tmp_path, nodes={"a": {}, "b": {"gpus": 0}}, workers=workers)
    rendered = render(graph, target)
    decode, env = worker_in(rendered.pods["decode"], target)
    assert (decode.settings.device, env.get("CUDA_VISIBLE_DEVICES")) == ("cuda", None)
    assert "chooses the GPUs of decode" in rendered.notes
    assert worker_in(rendered.pods["prefill"], target)[0].settings.device == "cpu"
    assert "resources" not in rendered.pods["prefill"]["containers"][0]


def test_a_graph_on_the_cpu_gets_the_slim_image(tmp_path):
    pods = render(write_graph(tmp_path, workers=split()), "dynamo").pods
    assert all(pod["containers"][0]["image"].endswith("-cpu") for pod in pods.values())


def test_the_operator_spans_a_worker_over_pods(tmp_path):
    rendered = render(write_graph(tmp_path, **SPANNING), "dynamo")
    validate(rendered.manifests[0])
    assert rendered.manifests[0]["spec"]["components"][1]["multinode"] == {"nodeCount": 2}
    assert rendered.pods["w"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    worker, _ = worker_in(rendered.pods["w"], "dynamo", "trtllm")
    assert (worker.settings.tensor_parallel_size, worker.settings.gpus_per_node) == (16, 8)


@pytest.mark.parametrize(
    ("target", "keys", "message"),
    [
        ("kubernetes", SPANNING, "across pods; use `--to dynamo`"),
        ("dynamo", SPANNING | {"model": "a$b"}, r"would change the `\$` in --model"),
        ("dynamo", {"balance": {"ttft": 500, "itl": 50}}, "--set balance="),
        ("kubernetes", {"balance": {"ttft": 500, "itl": 50}}, "--set balance="),
        ("dynamo", {"workers": unsplit({"namespace": "x"})}, "operator chooses `namespace`"),
        ("kubernetes", {"frontend": {"discovery-backend": "file"}}, "by file discovery"),
        ("kubernetes", {"workers": {"Etcd": {"role": "decode"}}}, "like Baton's etcd"),
        ("dynamo", {"workers": dict.fromkeys(["a_b", "a-b"], {"role": "decode"})}, "group a_b"),  # noqa: RUF024
        ("dynamo", {"workers": {f"w{n}": {"role": "decode"} for n in range(25)}}, "at most 24"),
    ],
)
def test_what_a_target_cannot_do_is_refused_with_its_line(tmp_path, target, keys, message):
    graph = write_graph(tmp_path, **{"workers": split()} | keys)
    with pytest.raises(BatonError, match=rf"graph\.yaml:\d+: .*{message}"):
        render(graph, target)


@pytest.mark.parametrize("target", ["kubernetes", "dynamo", "slurm"])
@pytest.mark.parametrize("secret", ['hunter2"hunter2', "hunter2$${x}", "hunter2\nhunteré"])
def test_a_pasted_secret_is_refused_though_it_would_be_escaped(
    tmp_path, monkeypatch, target, secret
):
    monkeypatch.setenv("MY_TOKEN", secret)
    with pytest.raises(BatonError, match="would show a secret") as refusal:
        render(write_graph(tmp_path, workers=unsplit()), target, f"--set=env.NOTE=a {secret}")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("target", ["kubernetes", "dynamo", "slurm"])
def test_a_path_that_cannot_be_looked_at_is_rendered_as_written(tmp_path, target):
    name = "x" * 300
    workers = unsplit({"custom-jinja-template": f"/{name}"})
    assert f"/{name}" in render(write_graph(tmp_path, model=name, workers=workers), target).text


def test_pods_are_not_sent_to_the_etcd_of_the_rendering_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("ETCD_ENDPOINTS", "http://localhost:2379")
    with pytest.raises(BatonError, match="no pod could reach the etcd at http://localhost:2379"):
        render(write_graph(tmp_path, nodes={"a": {}}, workers=unsplit()), "kubernetes")


def test_pods_are_not_sent_to_a_loopback_nats(tmp_path):
    path = write_graph(tmp_path, discovery={"nats": "127.0.0.1:4222"}, workers=unsplit())
    with pytest.raises(BatonError, match=r"no pod could reach the NATS at nats://127\.0\.0\.1"):
        render(path, "kubernetes")
