"""A worker's wait for an encoder."""

import asyncio

from baton.contract import Image, Request
from baton.worker.serving import encoder_client
from baton.worker.serving.encoder_client import EncoderClient

REQUEST = Request("id", (1,), images=(Image(b"file", bytes(32)),))


class NeverFinishes:
    """An encoder that shows signs of life for ever."""

    calls = 0

    def instance_ids(self):
        return [7]

    async def direct(self, *_, **__):
        self.calls += 1
        return self._signs_of_life()

    async def _signs_of_life(self):
        while True:
            await asyncio.sleep(0.01)
            yield {}


async def test_an_encoder_that_lives_but_never_answers_is_given_up_and_shunned(monkeypatch, caplog):
    monkeypatch.setattr(encoder_client, "_ANSWER_SECONDS", 0.2)
    client, fallbacks = NeverFinishes(), []
    caller = EncoderClient(client, fallbacks.append)
    for _ in range(2):
        assert await asyncio.wait_for(caller.ticket_for(REQUEST, "id"), 20) is None
    assert (fallbacks, client.calls) == ([1, 1], 1)
    assert "did not answer in time" in caplog.text
