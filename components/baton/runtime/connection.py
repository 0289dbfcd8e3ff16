"""This process's connection to Dynamo's distributed runtime."""

import asyncio

from dynamo.runtime import DistributedRuntime

from baton.errors import BatonError
from baton.settings.runtime import RuntimeSettings


def connect(settings: RuntimeSettings) -> DistributedRuntime:
    try:
        return DistributedRuntime(
            asyncio.get_running_loop(),
            settings.discovery_backend,
            settings.request_plane,
            event_plane=settings.event_plane,
        )
    except Exception as error:  # Dynamo raises no narrower type
        raise BatonError(
            f"cannot start Dynamo's runtime with {settings.discovery_backend} discovery: {error}"
        ) from None
