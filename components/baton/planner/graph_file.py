"""A simulated layout as a graph that `baton up` runs."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from baton.balance.settings import Rules
from baton.bench.report.files import check_writable, writing
from baton.errors import BatonError
from baton.graph.spec.document import portable_text
from baton.planner.scenario import ClusterLayout, Scenario
from baton.planner.worker_type import WorkerType
from baton.settings.schema.yaml_file import Section


def check_graph_flags(path: Path | None, model: str | None, others: list[Path | None]) -> None:
    """Call it before simulating. `others` are the other files that the run will write."""
    if path is None:
        if model is not None:
            raise BatonError("--model is only for --write-graph; --step-times name what is planned")
        return
    if not (model or "").strip():
        raise BatonError("--write-graph needs --model, the name or folder that the graph serves")
    if path.resolve() in [other.resolve() for other in others if other]:
        raise BatonError("--write-graph, --json and --plot must name different files")
    with writing(path):
        if path.exists() or path.is_symlink():
            raise BatonError(f"{path} exists; remove it, or give --write-graph another name")
    check_writable(path)


def write_graph(path: Path, model: str, scenario: Scenario, layout: ClusterLayout) -> None:
    roles = {"aggregated": (layout.decode, layout.decode_size)}
    if layout.kind != "unsplit":
        roles = {"prefill": (layout.prefill, layout.prefill_size), "decode": roles["aggregated"]}
    graph: dict[str, object] = {"name": "planned", "model": model}
    graph["frontend"] = {"port": 8000, "router-mode": "kv"}
    if layout.kind == "balancer":
        graph["balance"] = _balance(scenario.rules)
    graph["workers"] = {
        role: {"role": role, "replicas": count} | _group(scenario.types[size], layout)
        for role, (count, size) in roles.items()
    }
    text = portable_text(_section(graph), "planned")
    with writing(path), path.open("x", encoding="utf-8") as file:
        file.write(f"# Chosen by `baton plan`, in simulation: {layout.name}.\n{text}")


def _group(worker: WorkerType, layout: ClusterLayout) -> dict[str, object]:
    profile = worker.profile
    args: dict[str, object] = {"engine": "builtin", **profile.flags}
    # Without a budget of its own a worker would shorten its steps, which the simulated ones do not.
    args |= {"max-num-tokens": layout.max_num_tokens, "max-batch-size": worker.max_batch_size}
    if worker.num_kv_blocks != profile.engine.num_blocks:
        args["num-kv-blocks"] = worker.num_kv_blocks
    if profile.engine.device == "cpu":
        return {"args": args | {"device": "cpu", "tensor-parallel-size": profile.size}}
    return {"gpus": profile.size, "args": args}


def _balance(rules: Rules) -> dict[str, object]:
    changed = {
        field.name.replace("_", "-"): value
        for field in dataclasses.fields(rules)
        if (value := getattr(rules, field.name)) != field.default
    }
    return changed | {name: f"{changed[name]:.12g}ms" for name in ("ttft", "itl")}


def _section(values: Mapping[str, object]) -> Section:
    section = Section("")
    for key, value in values.items():
        section[key] = _section(value) if isinstance(value, dict) else value
    return section
