"""Sends a workload's calls to an OpenAI server."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import aiohttp
import msgspec

from baton.bench.report.outcome import Outcome
from baton.bench.serving.stream import StreamError, StreamReader, error_message
from baton.bench.workloads.prompts import PromptWriter
from baton.bench.workloads.workload import Call
from baton.errors import BatonError
from baton.runtime.descriptors import raise_descriptor_limit

_CONNECT_SECONDS = 10
_KEEP_ALIVE_SECONDS = 2  # below any server's, so that no request meets a closing connection
_MAX_BODY_BYTES = 2**22


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass(frozen=True)
class RequestStyle:
    prompts: str  # ids, text or chat
    extra_body: dict[str, Any]  # None takes a field out
    timeout: float  # seconds of silence
    api_key: str | None = field(default=None, repr=False)


class Server:
    def __init__(self, session: aiohttp.ClientSession, url: str, style: RequestStyle) -> None:
        self._session = session
        self._url = url  # ends in /v1
        self._style = style
        self._route = url + ("/chat/completions" if style.prompts == "chat" else "/completions")

    async def only_model(self) -> str:
        place = f"{self._url}/models"
        try:
            async with self._session.get(place, allow_redirects=False) as response:
                await _check_status(response)
                models = msgspec.json.decode(await _read(response), type=_Models).data
        except (aiohttp.ClientError, TimeoutError, StreamError) as error:
            raise BatonError(f"{place}: {self._explain(error)}") from None
        except ValueError:
            raise BatonError(f"{place} is no list of models; check --url, or name one") from None
        if len(models) != 1:
            names = ", ".join(repr(model.id) for model in models[:20]) or "no model"
            raise BatonError(f"{place} lists {names}; choose one with --served-model-name")
        return models[0].id

    def body(self, model: str, writer: PromptWriter, call: Call) -> bytes:
        style = self._style
        body: dict[str, Any] = {
            "model": model,
            "max_tokens": call.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        if style.prompts == "chat":
            body["messages"] = [{"role": "user", "content": writer.text(call.prompt)}]
        else:
            write = writer.text if style.prompts == "text" else writer.token_ids
            body["prompt"] = write(call.prompt)
        body |= style.extra_body
        return msgspec.json.encode({key: value for key, value in body.items() if value is not None})

    async def send(self, body: bytes, outcome: Outcome, clock: Callable[[], float]) -> None:
        """Fill in `outcome`. A failure becomes its `error`."""
        reader = StreamReader(outcome)
        try:
            async with await self._post(body) as reply:
                await _check_status(reply)
                if reply.content_type in ("application/json", "text/html"):
                    raise StreamError(f"not a stream: {error_message(await _read(reply))}")
                async for data in reply.content.iter_any():
                    reader.feed(data, clock())
            reader.close(clock())
        except (aiohttp.ClientError, TimeoutError, StreamError) as error:
            outcome.error = self._explain(error)

    async def _post(self, body: bytes) -> aiohttp.ClientResponse:
        """llama.cpp closes a connection after a stream without saying so, which is no failure."""
        while True:
            attempt = {"reused": False}
            try:
                return await self._session.post(
                    self._route, data=body, allow_redirects=False, trace_request_ctx=attempt
                )
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                if not attempt["reused"]:
                    raise

    def _explain(self, error: Exception) -> str:
        text = str(error) or type(error).__name__
        if isinstance(error, aiohttp.SocketTimeoutError):
            text = f"nothing came for {self._style.timeout:g} s (--timeout)"
        elif isinstance(error, aiohttp.ClientPayloadError):
            text = "the connection broke in mid-stream"
        key = self._style.api_key
        return text.replace(key, "***") if key else text


@contextlib.asynccontextmanager
async def connect(url: str, style: RequestStyle) -> AsyncIterator[Server]:
    raise_descriptor_limit()  # an open loop needs a socket for each request
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if style.api_key:
        headers["Authorization"] = f"Bearer {style.api_key}"
    tracing = aiohttp.TraceConfig()
    tracing.on_connection_reuseconn.append(_note_reuse)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=style.timeout),
        headers=headers,
        trace_configs=[tracing],
    ) as session:
        yield Server(session, url, style)


async def _note_reuse(_session: object, context: SimpleNamespace, _params: object) -> None:
    if context.trace_request_ctx is not None:
        context.trace_request_ctx["reused"] = True


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        hint = " (the key comes from BATON_API_KEY or OPENAI_API_KEY)" * (response.status == 401)
        message = error_message(await _read(response)) or response.reason
        raise StreamError(f"HTTP {response.status}: {message}{hint}")


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < _MAX_BODY_BYTES and (data := await response.content.readany()):
        body += data
    return body
