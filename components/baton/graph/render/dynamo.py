"""A DynamoGraphDeployment. The operator supplies discovery, the namespace and the Services."""

import re
from collections.abc import Iterator
from dataclasses import replace

from baton.errors import BatonError
from baton.graph.plan.namespaces import chooses_namespace
from baton.graph.render.containers import Rdma
from baton.graph.render.manifests import Manifest, manifest, to_yaml
from baton.graph.render.pod_launches import PodLaunches, fields_set_in, place_of, pod_launches
from baton.graph.render.pods import SHARED_MEMORY, Pod, Pods
from baton.graph.render.rendering import Rendering
from baton.graph.spec.graph import Discovery, Graph

# The operator would otherwise take the image's tag for it.
RUNTIME_VERSION = "1.6.1"

_TYPES = {"prefill": "prefill", "decode": "decode", "aggregated": "worker", "encode": "worker"}
_MAX_COMPONENTS = 25
_SPANNING_NAME_LENGTH = 41  # of the graph's, and twice the group's
_SHORTEST_GRAPH_NAME = 8  # the operator shortens a graph's name to fit, but no further
# The operator quotes a word for its shell only if it has one of these, which omit some syntax.
_QUOTED = re.compile(r"""[ \t\n'"\\{}\[\]`!]""")
_SHELL_SYNTAX = re.compile(r"[;&|<>()]")
_SET_BY_OPERATOR = ("namespace", "namespace_prefix", "endpoint", "discovery_backend")
# Kubernetes fills in the operator's namespace. It has no suffix, so it outlasts a rolling update.
_NAMESPACE = "$(DYN_NAMESPACE)"


def render(graph: Graph, rdma: Rdma | None = None) -> Rendering:
    if len(graph.groups) >= _MAX_COMPONENTS:
        raise BatonError(
            f"{graph.place('workers')}: a DynamoGraphDeployment has at most {_MAX_COMPONENTS - 1} "
            "groups beside its frontend; merge some, or use `--to kubernetes`"
        )
    launches = pod_launches(replace(graph, discovery=Discovery()), {}, sets_suffixes=False)
    _check_settings(graph, launches)
    pods = Pods(graph, launches, rdma)
    _set_namespaces(pods, launches)
    components = [_component(pods.name, pod) for pod in (pods.frontend, *pods.workers)]
    spec = {"backendFramework": "trtllm", "components": components}
    deployment = manifest(
        "nvidia.com/v1beta1", "DynamoGraphDeployment", pods.name, pods.name, spec=spec
    )
    text = to_yaml([*pods.files.config_maps(), deployment])
    return Rendering(text, [*pods.notes(), *_notes(graph)])


def _notes(graph: Graph) -> Iterator[str]:
    if graph.document.get("discovery"):
        yield "The operator supplies discovery, so the graph's `discovery` is left out."


def _check_settings(graph: Graph, launches: PodLaunches) -> None:
    for launch in (launches.frontend, *launches.workers.values()):
        if names := [name for name in _SET_BY_OPERATOR if name in fields_set_in(launch)]:
            raise BatonError(
                f"{place_of(graph, launch)}: the operator chooses `{names[0].replace('_', '-')}`; "
                "remove it, or use `--to kubernetes`"
            )


def _set_namespaces(pods: Pods, launches: PodLaunches) -> None:
    """The operator needs the suffix's variable for rolling updates, so a model's goes in a flag.

    The frontend's prefix, which the operator sets, takes in all of these namespaces.
    """
    encoders = (launch.worker for launch in launches.workers.values() if launch.role == "encode")
    encoder_flags = {f"--encode-endpoint=dyn://{worker.endpoint}" for worker in encoders if worker}
    for pod in pods.workers:
        assert pod.group
        suffix = launches.suffixes[launches.workers[pod.group.name].model or ""]
        namespace = f"{_NAMESPACE}-{suffix}" if suffix else _NAMESPACE
        own_encoders = f"dyn://{namespace}.encode.generate"
        main = pod.spec["containers"][0]
        main["args"] = [
            f"--encode-endpoint={own_encoders}" if word in encoder_flags else word
            for word in main["args"]
        ]
        if pod.group.role == "encode":
            main["args"].append(f"--endpoint={own_encoders}")
        elif suffix and not chooses_namespace(pod.group):
            main["args"].append(f"--namespace={namespace}")


def _component(graph: str, pod: Pod) -> Manifest:
    component: Manifest = {
        "name": pod.name,
        "type": _TYPES[pod.group.role] if pod.group else "frontend",
        "replicas": pod.replicas,
        "runtimeVersionOverride": RUNTIME_VERSION,
    }
    if pod.group:
        component["sharedMemorySize"] = SHARED_MEMORY
    if pod.group and pod.group.nodes_per_worker > 1:
        if problem := _spanning_problem(graph, pod):
            raise BatonError(f"{pod.group.place}: {pod.group.name}: {problem}")
        component["multinode"] = {"nodeCount": pod.group.nodes_per_worker}
    return component | {"podTemplate": {"spec": pod.spec}}


def _spanning_problem(graph: str, pod: Pod) -> str | None:
    longest = (_SPANNING_NAME_LENGTH - min(len(graph), _SHORTEST_GRAPH_NAME)) // 2
    if len(pod.name) > longest:
        return f"the name of a group that spans nodes has at most {longest} characters; shorten it"
    for word in pod.spec["containers"][0]["args"]:
        # Kubernetes fills in the namespace before a shell sees it, and a graph cannot set one.
        if word.startswith(f"--namespace={_NAMESPACE}"):
            continue
        if character := _changed_by_shell(word):
            return (
                "the operator starts a worker that spans nodes through a shell, which would change "
                f"the `{character}` in {word.partition('=')[0]}; give that setting by its "
                "variable, under `env`"
            )
    return None


def _changed_by_shell(word: str) -> str | None:
    if "$" in word:
        return "$"
    syntax = _SHELL_SYNTAX.search(word)
    return syntax[0] if syntax and not _QUOTED.search(word) else None
