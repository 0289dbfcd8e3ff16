"""From the flags of `baton bench` to the servers that they name, and the key to send them."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from baton.bench.serving.targets import GraphTarget, UrlTarget
from baton.bench.shapes import write_shape
from baton.errors import BatonError
from baton.graph.control.process_table import processes, running_state_dir
from baton.graph.plan.hardware import find_hardware
from baton.graph.plan.launch_plan import LaunchPlan, make_plan
from baton.graph.spec.loader import find_graph, read_graph
from baton.runtime.members import models_of
from baton.settings.resolve import ResolvedWorker

_KEY_VARIABLES = ("BATON_API_KEY", "OPENAI_API_KEY")


def api_key() -> str | None:
    keys = (os.environ.get(name, "").strip() for name in _KEY_VARIABLES)
    key = next(filter(None, keys), None)
    if key and not (key.isascii() and key.isprintable()):
        raise BatonError(f"the key in {' or '.join(_KEY_VARIABLES)} must be one line of ASCII")
    return key


@contextlib.contextmanager
def model_from(arguments: argparse.Namespace) -> Iterator[str | None]:
    """`--model`, or a folder with `--shape` that lasts as long as the block."""
    if not arguments.shape:
        yield arguments.model
        return
    with tempfile.TemporaryDirectory(prefix="baton-bench-") as scratch:
        folder = Path(scratch, arguments.shape)
        write_shape(arguments.shape, folder)
        yield str(folder)


def servers_from(arguments: argparse.Namespace, model: str | None) -> list[GraphTarget | UrlTarget]:
    """Every graph is checked here, before the first one takes any time."""
    graphs = [_graph_target(name, arguments, model) for name in arguments.graph]
    urls, served = arguments.url, arguments.served_model_name
    # With --graph or --peer, --model names files, which a server may list by another name.
    if not graphs and not arguments.peer:
        served = served or model
        urls = urls or [_running_url(arguments, served)]
    files = arguments.model if arguments.served_model_name else None
    return [*graphs, *(UrlTarget(urlsplit(url).netloc, url, served, files) for url in urls)]


def _graph_target(name: str, arguments: argparse.Namespace, model: str | None) -> GraphTarget:
    wanted = {
        "DYN_TRTLLM_LOAD_FORMAT": "dummy" if arguments.shape else None,
        "BATON_DTYPE": arguments.dtype,
        "BATON_NUMERICS": arguments.numerics,
        "BATON_QUANTIZATION": arguments.quantization,
        "BATON_KV_CACHE_DTYPE": arguments.kv_cache_dtype,
        "BATON_DEVICE": arguments.device,
    }
    env = {variable: value for variable, value in wanted.items() if value}
    graph = read_graph(find_graph(name))
    plan = make_plan(graph, find_hardware(os.environ), os.environ | env, model=model)
    if model and all(group.model for group in graph.groups):
        raise BatonError(
            f"every group of {name} names its model, so --model and --shape replace none; choose "
            "among its models with --served-model-name"
        )
    worker = _measured_worker(plan, arguments.served_model_name, model)
    return GraphTarget(graph.path.stem, graph.path, plan, model, env, worker)


def _measured_worker(plan: LaunchPlan, wanted: str | None, model: str | None) -> ResolvedWorker:
    """With one model, --served-model-name may be meant for a URL beside the graph."""
    names = list(dict.fromkeys(worker.served_model_name for worker in plan.workers))
    if len(names) == 1:
        return plan.workers[0]
    wanted = wanted or (model if model in names else None)
    _check_choice(f"the graph {plan.name}", names, wanted)
    return next(worker for worker in plan.workers if worker.served_model_name == wanted)


def _check_choice(subject: str, names: Sequence[str], wanted: str | None) -> None:
    if wanted not in names:
        listed = ", ".join(map(repr, names)) + (f", and not {wanted!r}" if wanted else "")
        raise BatonError(f"{subject} serves {listed}; choose one with --served-model-name")


def _running_url(arguments: argparse.Namespace, served: str | None) -> str:
    try:
        members = processes(running_state_dir(arguments.state_dir))
    except BatonError as error:
        raise BatonError(f"no --url or --graph was given, and {error}") from None
    # The frontend would not list a model that is down, and so leave another as the only one.
    if len(names := models_of(members)) > 1:
        _check_choice("the running graph", names, served)
    for member in members:
        # Another node's metrics are relayed, from a longer path that serves no API.
        if member.role == "frontend" and (url := member.metrics_url or "").endswith("/metrics"):
            return url.removesuffix("/metrics") + "/v1"
    raise BatonError(
        "the running graph has no ready frontend on this node; see `baton ps`, or pass --url"
    )
