"""A gateway outlives its workers, and another model comes to be served under the same name."""

import zlib

import msgspec
from aiohttp import web
from tokenizers import Tokenizer, models, processors

from baton.gateways.answerer import Answerer
from baton.gateways.frontend_client import FrontendClient
from baton.gateways.retries.retrier import Retrier
from baton.gateways.routes import COMPLETIONS
from baton.runtime import gateway_link as link
from baton.runtime.addresses import free_port


class Workers:
    """They answer with the prompt that they got. With `start`, their tokenizer adds that token."""

    start = None
    max_seq_len = 99

    async def answer(self, request):
        body, digest = await request.json(), f"digest-{self.start}"
        annotations = body.get("nvext", {}).get("annotations", ())
        if link.MODEL_INFO in annotations:
            adds = self.start is not None
            data = link.ModelInfo(
                self.max_seq_len, tokenizer_digest=digest, adds_special_tokens=adds
            )
        elif link.TOKENIZER in annotations:
            tokenizer = Tokenizer(models.BPE({"a": 0}, []))
            adding = processors.TemplateProcessing("S $A", special_tokens=[("S", self.start)])
            tokenizer.post_processor = adding
            data = link.PackedTokenizer(digest, zlib.compress(tokenizer.to_str().encode()))
        elif request.headers[link.metadata_header(link.TOKENIZER_DIGEST)] != digest:
            return web.json_response({"message": link.OTHER_TOKENIZER_MESSAGE}, status=400)
        else:
            return web.json_response(body["prompt"])
        return web.json_response({"nvext": {"engine_data": msgspec.to_builtins(data)}})


async def test_the_gateway_follows_a_new_tokenizer_and_a_longer_context(monkeypatch):
    monkeypatch.setattr("baton.gateways.served_models._CHECKED_SECONDS", 0)
    workers, port = Workers(), free_port()
    runner = web.ServerRunner(web.Server(workers.answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        async with FrontendClient([f"http://127.0.0.1:{port}"]) as frontends:
            answerer, prompts = Answerer(Retrier(frontends, seconds=0)), []
            for workers.start in (None, 7, 8):
                prompts.append(await answerer.call(COMPLETIONS, {"model": "m", "prompt": "a"}))
            assert prompts == ["a", [7, 0], [8, 0]]
            workers.max_seq_len = 200
            assert len(await answerer.call(COMPLETIONS, {"model": "m", "prompt": "a" * 150})) == 151
    finally:
        await runner.cleanup()
