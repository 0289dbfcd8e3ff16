"""The decode side of a handoff: which tickets may be pulled, and seeing each pull to its end."""

import asyncio
import contextlib
import logging
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from baton.contract import Layout, Request, Sampling, Ticket
from baton.engines.trtllm.cache_salts import is_single_use
from baton.engines.trtllm.capabilities import Capabilities
from baton.engines.trtllm.handoff import Handoff, generation_params, unpack
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.prefill_liveness import PrefillLiveness
from baton.engines.trtllm.runs import RequestFailed, Run, RunLauncher

logger = logging.getLogger(__name__)

Spawn = Callable[[Awaitable[None]], object]

_REMEMBERED_HANDOFFS = 65536


class KvPuller:
    def __init__(
        self,
        library: Library,
        launcher: RunLauncher,
        capabilities: Capabilities,
        layout: Layout,
        timeout_seconds: float,
        spawn: Spawn,
    ) -> None:
        self.engine_name = secrets.token_hex(8)
        self._library = library
        self._launcher = launcher
        self._capabilities = capabilities
        self._layout = layout
        # Long enough for the engine's own timeout to fire first, on both sides.
        self._timeout_seconds = 2 * timeout_seconds
        self._spawn = spawn
        self._liveness = PrefillLiveness()
        self._claimed: OrderedDict[str, None] = OrderedDict()

    def claim(self, request: Request, ticket: Ticket) -> Handoff | str:
        """The handoff to pull for this request, or the reason why there is none."""
        if differences := self._layout.differences(ticket.layout):
            return "the prefill worker's layout differs: " + "; ".join(differences)
        if reason := self._capabilities.reason_not_to_split(request.sampling):
            return reason
        if (handoff := self._pullable(ticket)) is None:
            return "the ticket holds no blocks that this engine can still pull"
        if request.sampling.prompt_logprobs is None:
            has_its_salt = handoff.cache_salt == request.cache_salt
        else:
            has_its_salt = is_single_use(handoff.cache_salt) and ticket.prompt_logprobs is not None
        if handoff.prompt != request.prompt or not has_its_salt:
            return "the ticket was issued for another prompt or cache_salt"
        if request.sampling.logprobs is not None and ticket.first_tokens[0].logprobs is None:
            return "the ticket lacks its first token's logprobs"
        self._remember(handoff)
        return handoff

    async def check_prefill_alive(self, handoff: Handoff) -> str | None:
        """Why a claimed handoff must not be pulled. If cancelled, its blocks are still freed."""
        try:
            return await self._liveness.problem(handoff)
        except asyncio.CancelledError:
            self.discard(handoff)
            raise

    async def pull(self, run: Run) -> None:
        """Wait until the blocks have arrived. If cancelled, abort the run once they have."""
        arrival = asyncio.create_task(self._arrival(run))
        try:
            await asyncio.shield(arrival)
        except asyncio.CancelledError:
            if not (arrival.cancelling() or arrival.cancelled()):  # else the engine is stopping
                self._spawn(self._abort_after(arrival, run))
            raise
        except RequestFailed:
            run.abort()
            raise

    def release(self, ticket: Ticket) -> None:
        """Does nothing for a ticket that has been claimed, or on the engine that issued it."""
        if (handoff := self._pullable(ticket)) is not None:
            self._remember(handoff)
            self.discard(handoff)

    def discard(self, handoff: Handoff) -> None:
        """Free the blocks in the only way there is: pull them, and stop."""
        self._spawn(self._discard(handoff))

    def _pullable(self, ticket: Ticket) -> Handoff | None:
        if ticket.layout != self._layout or len(ticket.first_tokens) != 1:
            return None
        handoff = unpack(ticket.engine_state)
        # Prefill answers one pull. A second would wait out the timeout, with blocks reserved.
        if handoff is None or handoff.key in self._claimed or handoff.issuer == self.engine_name:
            return None
        return handoff

    def _remember(self, handoff: Handoff) -> None:
        self._claimed[handoff.key] = None
        if len(self._claimed) > _REMEMBERED_HANDOFFS:
            self._claimed.popitem(last=False)

    async def _arrival(self, run: Run) -> None:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                await run.first_output()
        except TimeoutError:
            problem = f"it has not ended in {self._timeout_seconds:g} s"
            raise RequestFailed("internal", problem) from None

    async def _discard(self, handoff: Handoff) -> None:
        if await self._liveness.problem(handoff):
            return
        request = Request(
            "", handoff.prompt, Sampling(temperature=0), cache_salt=handoff.cache_salt
        )
        params = generation_params(self._library, handoff)
        try:
            run = self._launcher.launch(request, 1, handoff_params=params, discarded=True)
        except RequestFailed as error:
            logger.warning("An unused ticket's blocks stay held until their timeout: %s", error)
        else:
            await self._abort_after(self._arrival(run), run)

    async def _abort_after(self, arrival: Awaitable[None], run: Run) -> None:
        """An abort in mid-transfer would leave the blocks pinned on the prefill side."""
        with contextlib.suppress(RequestFailed):
            await arrival
        run.abort()
