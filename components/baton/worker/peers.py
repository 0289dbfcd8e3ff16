"""A starting worker compares itself with those that serve its model, and names what differs."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec
from dynamo.runtime import Client, DistributedRuntime

from baton.contract import PROTOCOL_VERSION, EngineInfo
from baton.errors import BatonError
from baton.runtime.members import Membership
from baton.settings.resolve import ResolvedWorker

logger = logging.getLogger(__name__)

_DISCOVERY_SECONDS = 0.2
_ANSWER_SECONDS = 2


class Profile(msgspec.Struct, frozen=True):
    """Unknown fields pass, so that workers of different releases can still tell what differs."""

    model_name: str
    endpoint: str
    role: str
    handoff: dict[str, Any]  # equal, or no KV cache can move
    card: dict[str, Any]  # equal on one endpoint, or Dynamo sends the later worker no traffic
    state: str = "starting"


def profile_of(
    worker: ResolvedWorker, info: EngineInfo, model_files: Path, serves_files: bool
) -> Profile:
    template = worker.settings.custom_jinja_template
    card = {
        "role": worker.role,
        "model and tokenizer path": model_files.name,
        "block_size": info.layout.block_size,
        "max_seq_len": info.max_seq_len,
        "chat template": template and hashlib.sha256(template.read_bytes()).hexdigest()[:12],
        "serving alone": worker.role == "decode" and info.prefills_whole_context,
        "having a metrics port": serves_files,
    }
    handoff = {"protocol version": PROTOCOL_VERSION} | msgspec.structs.asdict(info.layout)
    return Profile(worker.served_model_name, worker.endpoint, worker.role, handoff, card)


async def meet_peers(runtime: DistributedRuntime, own: Profile, membership: Membership) -> None:
    """Raise if Dynamo would leave this worker without traffic; warn if handoffs will fail."""
    endpoint = runtime.endpoint(f"{own.endpoint.partition('.')[0]}.baton.profile")
    own_id = endpoint.connection_id()

    async def describe(_: object) -> AsyncIterator[object]:
        yield msgspec.to_builtins(msgspec.structs.replace(own, state=membership.state))

    # Served first: of two workers that start together, at least one then sees the other.
    asyncio.ensure_future(endpoint.serve_endpoint(describe))  # noqa: RUF006
    try:
        client = await endpoint.client()
    except Exception as error:  # Dynamo raises no narrower type
        raise BatonError(f"cannot open Dynamo's request plane: {error}") from None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            while own_id not in client.instance_ids():
                await asyncio.sleep(0.01)
    await asyncio.sleep(_DISCOVERY_SECONDS)
    peer_ids = [each for each in client.instance_ids() if each != own_id]
    peers = await asyncio.gather(*(_ask(client, each) for each in peer_ids))
    for peer_id, peer in zip(peer_ids, peers, strict=True):
        if peer is not None and peer.model_name == own.model_name and peer.state != "draining":
            _compare(own, peer, peer_id)


def _compare(own: Profile, peer: Profile, peer_id: int) -> None:
    name = f"the {peer.role} worker {peer_id}"
    if peer.endpoint == own.endpoint and (found := _differences(own.card, peer.card)):
        raise BatonError(
            f"Dynamo would send this worker no traffic, as it differs from {name} on "
            f"{own.endpoint}: {found}. Make them equal, or give this one another --namespace"
        )
    if found := _differences(own.handoff, peer.handoff):
        logger.warning(
            "This worker differs from %s: %s. No KV cache will move between them, and their "
            "answers may differ.",
            name,
            found,
        )


def _differences(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    return "; ".join(
        f"{field} is {value!r} here and {theirs[field]!r} there"
        for field, value in ours.items()
        if theirs.get(field, value) != value
    )


async def _ask(client: Client, peer_id: int) -> Profile | None:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            answers = await client.direct({}, peer_id, annotated=False)
            return msgspec.convert(await anext(answers), Profile)
    except Exception as error:  # Dynamo raises no narrower type, and the peer may just have died
        logger.debug("Worker %d did not describe itself: %r", peer_id, error)
        return None
