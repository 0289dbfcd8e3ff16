"""An sbatch script, which carries the graph and runs `baton up` on each host of its allocation."""

import importlib.util
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from baton.frontend.settings import FrontendSettings
from baton.gateways.settings import GatewaySettings
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.render.engines import explicit_engines
from baton.graph.render.manifests import label
from baton.graph.render.rendering import Rendering
from baton.graph.spec.graph import Graph, Group
from baton.graph.spec.loader import parse_graph
from baton.runtime.binding import is_loopback
from baton.runtime.state import StateDir
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WorkerSettings

_WARNING_SECONDS = 60  # before the time limit
_JOB = Path(__file__).with_name("job.sh")


def render(plan: LaunchPlan, state_dir: Path | None) -> Rendering:
    """`state_dir` gets a folder for each node."""
    graph, nodes = plan.graph, list(plan.graph.nodes.values())
    names = [node.name for node in nodes] or [""]
    own_python = '"${BATON_PYTHON:-$python}"'
    pythons = [_path(node.python) if node.python else own_python for node in nodes]
    workdirs = [_path(node.workdir) if node.workdir else '"$PWD"' for node in nodes]
    engines = explicit_engines(plan.context, lambda group: _finds_trtllm(plan, group))
    sets = [f"workers.{name}.args.engine={engine}" for name, engine in engines.items()]
    text = parse_graph(
        graph.text, graph.path, graph.secret_values, sets + _absolute_paths(graph)
    ).text
    lines = [
        "#!/usr/bin/env bash",
        "# Written by `baton render`. Submit it with `sbatch`, whose options win over these.",
        *(f"#SBATCH {option}" for option in _options(plan)),
        "# shellcheck disable=SC2016,SC2034",
        "",
        "graph() {",
        "  cat <<'END_OF_GRAPH'",  # no line of the text is a bare word
        f"{text}END_OF_GRAPH",
        "}",
        "",
        *(f': "${{{name}:?export this secret before sbatch}}"' for name in _needed_secrets(plan)),
        f"python={shlex.quote(sys.executable)}",
        _array("nodes", map(shlex.quote, names)),
        _array("pythons", pythons or [own_python]),
        _array("workdirs", workdirs or ['"$PWD"']),
        *_state_dirs(plan, names[0], state_dir),
        "",
        _JOB.read_text(),
    ]
    return Rendering("\n".join(lines), list(_notes(plan)))


def _options(plan: LaunchPlan) -> Iterator[str]:
    yield f"--job-name={label(plan.name)}"
    yield f"--nodes={len(plan.graph.nodes) or 1}"
    yield "--exclusive"
    yield "--mem=0"
    if gpus := _gpus_per_host(plan):
        yield f"--gres=gpu:{gpus}"
    yield f"--signal=B:USR1@{_WARNING_SECONDS}"


def _gpus_per_host(plan: LaunchPlan) -> int:
    """Slurm gives every host the same number, so the node that needs most decides."""

    def needed(name: str | None) -> int:
        if name and (stated := plan.graph.nodes[name].gpus) is not None:
            return stated
        there = [launch for launch in plan.launches if name is None or name in launch.nodes]
        count = sum((launch.gpus or 0) // max(len(launch.nodes), 1) for launch in there)
        if count and any(launch.gpus is None for launch in there):
            count += 1  # shared by the workers that do not set `gpus`
        return count

    return max(map(needed, plan.graph.nodes or (None,)))


def _finds_trtllm(plan: LaunchPlan, group: Group) -> bool:
    """False if a node has its own interpreter, whose packages cannot be seen from here."""
    nodes = [plan.graph.nodes[name] for name in group.nodes]
    has_gpu = all(plan.context.gpus(name) != () for name in group.nodes or (None,))
    if not (has_gpu and _gpus_per_host(plan)) or any(node.python for node in nodes):
        return False
    return importlib.util.find_spec("tensorrt_llm") is not None


def _absolute_paths(graph: Graph) -> list[str]:
    """The job reads the graph from a pipe, with no folder to look for relative paths in."""
    sets = [
        *_paths("frontend", FrontendSettings, graph.frontend_argv),
        *_paths("gateway", GatewaySettings, graph.gateway_argv or ()),
    ]
    if folder := _folder_beside(graph, graph.model):
        sets.append(f"model={folder}")
    for group in graph.groups:
        sets += _paths(f"workers.{group.name}.args", WorkerSettings, group.argv)
        model = group.model or graph.model
        if folder := _folder_beside(graph, model):
            sets += [f"workers.{group.name}.model={folder}"] if group.model else []
            if not any(word.startswith("--served-model-name=") for word in group.argv):
                sets.append(f"workers.{group.name}.args.served-model-name={model}")
    return sets


def _folder_beside(graph: Graph, model: str | None) -> Path | None:
    """None unless `model` is a relative path to a folder beside the graph."""
    if model is None:
        return None
    beside = (graph.path.parent / model).absolute()
    is_folder = os.path.isdir(beside)  # noqa: PTH112 (Path's own raises where it may not look)
    return beside if is_folder and str(beside) != model else None


def _paths(section: str, cls: type, argv: Sequence[str]) -> list[str]:
    flags = {flag for setting in settings_of(cls) if setting.kind is Path for flag in setting.flags}
    return [f"{section}.{word[2:]}" for word in argv if word.partition("=")[0] in flags]


def _needed_secrets(plan: LaunchPlan) -> list[str]:
    secrets = (secret for launch in plan.launches for secret in launch.secrets.values())
    return list(dict.fromkeys(secret.variable for secret in secrets if not secret.optional))


def _state_dirs(plan: LaunchPlan, first_node: str, given: Path | None) -> Iterator[str]:
    """`baton down` is always told which, so that it cannot take another graph for this one."""
    yield f"state_dirs={shlex.quote(str(given.absolute()) if given else '')}"
    if given:
        yield f'first_state_dir="$state_dirs/{first_node}"'
    else:
        name = StateDir.of_port(plan.frontend.port, first_node or None).path.name
        yield f'first_state_dir="${{TMPDIR:-/tmp}}/baton-$UID/{name}"'


def _path(text: str) -> str:
    return f'"$HOME"/{shlex.quote(text[2:])}' if text.startswith("~/") else shlex.quote(text)


def _array(name: str, words: Iterable[str]) -> str:
    return f"{name}=({' '.join(words)})"


def _notes(plan: LaunchPlan) -> Iterator[str]:
    if names := _needed_secrets(plan):
        yield f"The script holds no secret: export {', '.join(names)} before `sbatch`."
    if not _gpus_per_host(plan) and any(launch.gpus is None for launch in plan.launches):
        yield (
            "The graph states no GPUs. To ask Slurm for some, give its groups `gpus`, or add "
            "`--gres=gpu:N` to `sbatch`."
        )
    if any((launch.gpus or 0) > 1 and launch.expects_trtllm for launch in plan.launches):
        yield (
            "A plain `scancel` ends TensorRT-LLM's MPI ranks before their worker has drained. Stop "
            "the job with `scancel --batch --signal=USR1`."
        )
    role = "frontend" if plan.graph.gateway_argv is None else "gateway"
    if all(
        is_loopback(launch.host) for launch in plan.launches if launch.role == role and launch.host
    ):
        yield (
            f"The {role} listens on its host's loopback. For clients on other machines, add "
            f"`--set {role}.host=0.0.0.0`."
        )
