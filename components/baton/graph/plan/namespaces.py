"""Gives each served model a Dynamo namespace of its own, by a suffix to the graph's.

Dynamo pairs prefill with decode workers within a namespace, and takes one model at an endpoint.
"""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.graph.plan.context import Environment, PlanContext
from baton.graph.spec.graph import Group
from baton.runtime.etcd import ENDPOINTS_VARIABLE
from baton.settings.resolve import SUFFIX_VARIABLE
from baton.settings.schema.flags import fields_set, parse
from baton.settings.worker import WorkerSettings

_GLOBAL_NAMESPACE = "dynamo"  # to a frontend it means every namespace, also as a prefix
_DISCOVERY_FOLDER_VARIABLE = "DYN_FILE_KV"
_READABLE_LENGTH = 16
_DIGEST_LENGTH = 6


def with_suffixes(context: PlanContext, given: Mapping[str, str] | None = None) -> PlanContext:
    """`given` overrules the choice. Its suffixes are taken even if the graph lacks their models."""
    given, suffixes = given or {}, dict[str, str]()
    for n, (name, groups) in enumerate(groups_by_model(context).items()):
        taken = {*given.values(), *suffixes.values()}
        if name in given:
            suffixes[name] = given[name]
        elif (n == 0 and "" not in taken) or _is_partly_placed(groups):
            suffixes[name] = ""
        else:
            suffixes[name] = new_suffix(name, taken)
    return replace(context, suffixes=suffixes)


def new_suffix(name: str, taken: Collection[str] = ()) -> str:
    """The digest tells apart names that differ only in what the readable part leaves out."""
    words = re.findall("[a-z0-9]+", name.lower().rstrip("/").rpartition("/")[2])
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_LENGTH]
    first = f"{'-'.join(words)[:_READABLE_LENGTH].rstrip('-')}-{digest}".lstrip("-")
    candidates = itertools.chain([first], (f"{first}-{n}" for n in itertools.count(2)))
    return next(suffix for suffix in candidates if suffix not in taken)


def groups_by_model(context: PlanContext) -> dict[str, list[Group]]:
    """By served name, in the order of the file. It includes groups that have no replicas."""
    models: dict[str, list[Group]] = {}
    for group in context.graph.groups:
        with contextlib.suppress(BatonError):  # the group reports it when it is resolved
            models.setdefault(served_name(context, group), []).append(group)
    return models


def served_name(context: PlanContext, group: Group) -> str:
    environment = context.environment(group.first_node).overridden_by(group.env, group.secrets)
    argv = (*context.model_argv(group), *group.argv)
    settings = parse(WorkerSettings, argv, context.environ_with(environment))
    return settings.served_model_name or settings.model


def in_own_namespace(context: PlanContext, group: Group, environment: Environment) -> Environment:
    """A suffix that the whole graph is given stays, in front of the model's."""
    if not any(context.suffixes.values()) or chooses_namespace(group):
        return environment
    if not (suffix := context.suffixes.get(served_name(context, group))):
        return environment
    shared = context.environ_with(environment).get(SUFFIX_VARIABLE, "").strip()
    return environment.overridden_by(
        {SUFFIX_VARIABLE: f"{shared}-{suffix}" if shared else suffix}, {}
    )


def chooses_namespace(group: Group) -> bool:
    """Whether the group itself says where its workers register, so that no suffix applies."""
    names = fields_set(WorkerSettings, group.argv, group.env)
    return SUFFIX_VARIABLE in group.env or not names.isdisjoint(("namespace", "endpoint"))


def serves(settings: FrontendSettings, namespace: str) -> bool:
    """Whether the frontend routes to the workers of a namespace."""
    if prefix := settings.namespace_prefix:
        return prefix == _GLOBAL_NAMESPACE or namespace.startswith(prefix)
    return settings.namespace in (_GLOBAL_NAMESPACE, namespace)


def serves_suffixes(settings: FrontendSettings) -> bool:
    """Whether the frontend serves its own namespace with any suffix."""
    return serves(settings, f"{settings.namespace}-")


def prefix_argv(
    context: PlanContext, settings: FrontendSettings, environment: Environment
) -> tuple[str, ...]:
    """It is given before a second model needs it, so that one can be added to a running graph."""
    if settings.namespace_prefix or serves_suffixes(settings):
        return ()
    # Where others register too, the prefix could take in another graph's workers.
    if not _parts_models(context) and not _owns_discovery(context, settings, environment):
        return ()
    return (f"--namespace-prefix={settings.namespace}",)


def _parts_models(context: PlanContext) -> bool:
    """Whether a suffix keeps several models apart, and not what their groups set themselves."""
    return len(context.suffixes) > 1 and any(
        context.suffixes.get(name) and not all(map(chooses_namespace, groups))
        for name, groups in groups_by_model(context).items()
    )


def _owns_discovery(
    context: PlanContext, settings: FrontendSettings, environment: Environment
) -> bool:
    if etcd := context.graph.discovery.etcd:
        is_overruled = environment.values.get(ENDPOINTS_VARIABLE, "") not in ("", *etcd.urls)
        return etcd.started and not is_overruled and settings.discovery_backend != "kubernetes"
    has_folder = context.environ_with(environment).get(_DISCOVERY_FOLDER_VARIABLE)
    return settings.discovery_backend == "file" and not has_folder


def _is_partly_placed(groups: Collection[Group]) -> bool:
    """A suffix for only some of a model's groups would part its prefill and decode workers."""
    routed = [group for group in groups if group.role != "encode"]
    return {chooses_namespace(group) for group in routed} == {True, False}
