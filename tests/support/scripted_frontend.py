"""An HTTP server in a frontend's place, to see exactly what a gateway sends and when.

It answers /v1/held with one event, and ends that stream once the test sets `release`.
"""

import asyncio
import json
import threading
from dataclasses import dataclass

from aiohttp import web

from baton.runtime.addresses import free_port
from baton.runtime.gateway_link import MODEL_INFO

FIRST, LAST = b"data: first\n\n", b"data: last\n\n"


@dataclass
class Seen:
    method: str
    target: str
    headers: dict
    body: bytes


class ScriptedFrontend:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.seen = []
        self.models = ["model"]
        self.holding = 0
        self.release = threading.Event()
        self.breaks_off = False

    def __enter__(self):
        listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(listening)))
        self._thread.start()
        assert listening.wait(10)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, listening):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = web.Server(self._answer, handler_cancellation=True, auto_decompress=False)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self.port, backlog=1024).start()
        listening.set()
        await self._stop.wait()
        await runner.cleanup()

    async def _answer(self, request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": name} for name in self.models]})
        headers = {name.lower(): value for name, value in request.headers.items()}
        body = await request.content.read()
        if MODEL_INFO.encode() in body and json.loads(body)["model"] in self.models:
            return web.json_response({"nvext": {"engine_data": {"max_seq_len": 2048}}})
        self.seen.append(Seen(request.method, request.raw_path, headers, body))
        is_completion = request.path == "/v1/completions"
        if not self.models or (is_completion and json.loads(body)["model"] not in self.models):
            return web.json_response({"message": "Model not found"}, status=404)
        if is_completion:
            return await self._hold(request, b'data: {"choices": [{"index": 0, "text": "a"}]}\n\n')
        if request.path == "/v1/held":
            return await self._hold(request, FIRST)
        status = int(request.query.get("status", 200))
        return web.Response(text="answered", status=status, headers={"X-From": "frontend"})

    async def _hold(self, request, first):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(first)
        self.holding += 1
        try:
            while not self.release.is_set():
                await asyncio.sleep(0.05)
        finally:
            self.holding -= 1
        if self.breaks_off:
            request.transport.close()
        else:
            await response.write(LAST)
        return response
