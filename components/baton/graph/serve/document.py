"""Writes the flags of `baton serve` as the graph that a user would have written."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from baton.errors import BatonError
from baton.graph.serve.settings import ServeSettings
from baton.graph.spec.document import portable_text
from baton.graph.spec.schema import ArgsKeys
from baton.runtime.addresses import free_port
from baton.settings.runtime import RuntimeSettings
from baton.settings.schema.command_line import split
from baton.settings.schema.flags import other_names
from baton.settings.schema.setting import setting_for, settings_of
from baton.settings.schema.yaml_file import Section
from baton.settings.worker import WorkerSettings

_NAME = "serve"
_NOT_IN_ARGS = ("model", "state_dir", "dry_run", "log_json", "log_requests")


def graph_text(argv: Sequence[str], settings: ServeSettings, roles: Mapping[str, str]) -> str:
    """`roles` has the role of each group. An API key stays out, and comes from its variable."""
    args = _keys(argv, _names(WorkerSettings))
    address = {"host": settings.host, "port": settings.port}
    graph: dict[str, Any] = {"name": _NAME, "model": settings.model}
    logs = {"DYN_LOGGING_JSONL": settings.log_json, "BATON_LOG_REQUESTS": settings.log_requests}
    graph["env"] = {variable: "1" for variable, is_on in logs.items() if is_on}
    # Both sides must agree on how they find and reach each other.
    graph["frontend"] = _keys(argv, _names(RuntimeSettings))
    if settings.is_guarded:  # the port that clients know must be the one that asks for the key
        tls = {"tls-cert-path": settings.tls_cert_path, "tls-key-path": settings.tls_key_path}
        graph["frontend"] |= {"host": "127.0.0.1", "port": free_port()}
        graph["gateway"] = address | {key: str(path) for key, path in tls.items() if path}
    else:
        graph["frontend"] |= address
    graph["workers"] = {
        name: {"role": role, "replicas": settings.replicas or 1, "args": args}
        for name, role in roles.items()
    }
    return portable_text(_section(graph), _NAME)


def _names(cls: type) -> set[str]:
    return {setting.name for setting in settings_of(cls)}.difference(_NOT_IN_ARGS)


def _keys(argv: Sequence[str], names: Collection[str]) -> dict[str, Any]:
    """The flags of these settings, as a graph's keys."""
    keys: dict[str, Any] = {}
    for flag, text in split(ServeSettings, argv):
        key, setting = flag.removeprefix("--"), setting_for(ServeSettings, flag)
        if flag == "--trtllm" and key in names:
            path, _, value = text.partition("=")
            keys[f"{key}.{path}"] = value
        elif setting and setting.name in names and text:
            if key in ArgsKeys.set_elsewhere:
                raise BatonError(
                    f"{flag}: `baton serve` gives the roles; use --split or --no-split"
                )
            if others := other_names(ServeSettings, key, keys):
                raise BatonError(f"{flag} and --{others[0]} are one setting; keep one")
            earlier = keys.pop(key, [])  # so that the last of a switch and its --no- form wins
            keys[key] = [*earlier, text] if setting.repeatable else text
    return keys


def _section(values: Mapping[str, Any]) -> Section:
    section = Section("")
    for key, value in values.items():
        if value != {}:
            section[key] = _section(value) if isinstance(value, dict) else value
    return section
