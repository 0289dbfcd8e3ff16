"""Keeps clients from a frontend's internal routes, and from choosing their workers. Pure."""

import re
from typing import Any
from urllib.parse import unquote

import msgspec

from baton.gateways.bodies import parse_json

PINNING_HEADERS = frozenset(
    {
        "x-dynamo-worker-instance-id",
        "x-dynamo-prefill-instance-id",
        "x-dynamo-dp-rank",
        "x-dynamo-prefill-dp-rank",
        # Dynamo still reads their older names.
        "x-worker-instance-id",
        "x-prefill-instance-id",
        "x-dp-rank",
        "x-data-parallel-rank",
        "x-prefill-dp-rank",
    }
)
_PINNING_FIELDS = (
    "backend_instance_id",
    "prefill_worker_id",
    "decode_worker_id",
    "dp_rank",
    "prefill_dp_rank",
    "routing_constraints",
)
# These only ask for facts. Other annotations instruct the router or a worker.
_HARMLESS_ANNOTATIONS = ("formatted_prompt", "token_ids", "request_id")
_OBJECT = re.compile(rb"\s*\{")
_UNDER_V1 = re.compile(r"/v1/[!-\"$-~]*")  # visible ASCII, except '#'


def is_under_v1(target: str) -> bool:
    """Whether a path, with any query, stays under /v1 however a server on the way tidies it."""
    path = unquote(unquote(target.partition("?")[0]))
    return bool(_UNDER_V1.fullmatch(target)) and ".." not in re.split(r"[/\\;]", path)


def unpinned(body: bytes) -> bytes:
    """The body without the fields that choose a worker. A body that could hide one is refused.

    Dynamo forgives some malformed JSON, and takes an array for an object, field by field.
    """
    may_name_nvext = b"nvext" in body or b"\\u006" in body or b"\\u007" in body
    if not body or (_OBJECT.match(body) and not may_name_nvext):
        return body
    fields: dict[str, Any] = parse_json(body, dict[str, msgspec.Raw])
    if "nvext" not in fields:
        return body
    if bytes(fields["nvext"]) != b"null":
        fields["nvext"] = _without_pins(parse_json(fields["nvext"], dict[str, Any], "nvext"))
    return msgspec.json.encode(fields)  # written anew, so that only one `nvext` is left


def _without_pins(nvext: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in nvext.items() if name not in _PINNING_FIELDS}
    if isinstance(annotations := kept.get("annotations"), list):
        kept["annotations"] = [name for name in annotations if name in _HARMLESS_ANNOTATIONS]
    return kept
