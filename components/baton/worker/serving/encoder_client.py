"""Asks an encode worker for the embeddings of a request's images.

The worker makes this call, and not Dynamo's frontend, which would wait on a frozen encoder for as
long as on a long prefill, and would leave each stage to fetch the URLs again.
"""

import asyncio
import base64
import logging
import time
from collections.abc import Callable, Sequence

from dynamo.runtime import Client, Context

from baton.cause_log import CauseLog
from baton.contract import Image, Request, Ticket, ticket_from_text

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 0.5  # an encoder at work sends an empty output this often
_SILENCE_SECONDS = 3
_ANSWER_SECONDS = 60  # queueing included; after that, encoding here is likely to be quicker
_AVOID_SECONDS = 10
_FALLBACK = (
    "Encoding images here, because %s. Repeats are only counted, in baton_image_fallbacks_total."
)


class EncoderClient:
    def __init__(self, client: Client, count_fallbacks: Callable[[int], None]) -> None:
        self._client = client
        self._count_fallbacks = count_fallbacks
        self._avoid_until: dict[int, float] = {}
        self._causes = CauseLog(logger, _FALLBACK)

    async def ticket_for(self, request: Request, request_id: str) -> Ticket | None:
        """None if this worker has to encode the images itself."""
        images = request.images
        now = time.monotonic()
        self._avoid_until = {worker: end for worker, end in self._avoid_until.items() if end > now}
        usable = set(self._client.instance_ids()) - set(self._avoid_until)
        if not usable:
            self._fall_back(images, "no encode worker answers")
            return None
        # A repeated image goes to the encoder that has it cached, whichever worker asks.
        content = int.from_bytes(images[0].digest[:8])
        encoder = max(usable, key=lambda worker: hash((worker, content)))
        context = Context(request_id)
        try:
            answer = await self._ask(encoder, request, context)
            if "ticket" in answer:
                self._causes.reset()
                return ticket_from_text(answer["ticket"])
            cause = f"the encode worker refused: {answer['failure']}"
        except Exception as error:  # Dynamo raises no narrower type
            context.stop_generating()
            self._avoid_until[encoder] = time.monotonic() + _AVOID_SECONDS
            reason = str(error) or "it did not answer in time"
            cause = f"the encode worker {encoder} failed: {reason}"
        self._fall_back(images, cause)
        return None

    async def _ask(self, encoder: int, request: Request, context: Context) -> dict[str, str]:
        body = {
            "token_ids": list(request.prompt),  # TensorRT-LLM's encoder reads them
            "images": [base64.b64encode(image.data).decode() for image in request.images],
        }
        async with asyncio.timeout(_ANSWER_SECONDS), asyncio.timeout(_SILENCE_SECONDS) as silence:
            outputs = await self._client.direct(body, encoder, annotated=False, context=context)
            async for output in outputs:
                if output:
                    return dict(output)
                silence.reschedule(asyncio.get_running_loop().time() + _SILENCE_SECONDS)
        raise ConnectionError("its answer ended early")

    def _fall_back(self, images: Sequence[Image], cause: str) -> None:
        self._count_fallbacks(len(images))
        self._causes.note(cause)
