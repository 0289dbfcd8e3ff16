"""Sends a workload's requests to an OpenAI server."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import aiohttp
import msgspec

from baton.bench.report.outcome import Outcome
from baton.bench.serving.stream import StreamError, StreamReader, error_message
from baton.bench.workloads.prompts import PromptGenerator
from baton.bench.workloads.workload import RequestSpec
from baton.errors import BatonError
from baton.runtime.descriptors import raise_descriptor_limit
from baton.runtime.openai_wire import model_names

_CONNECT_SECONDS = 10
_KEEP_ALIVE_SECONDS = 2  # below any server's, so that no request meets a closing connection
_MAX_BODY_BYTES = 2**22
_MAX_ANSWER_BYTES = 2**26  # logprobs take some hundred bytes a token


@dataclass(frozen=True)
class RequestOptions:
    prompts: str  # ids, text or chat
    extra_body: dict[str, Any]  # None takes a field out
    timeout: float  # seconds of silence
    api_key: str | None = field(default=None, repr=False)


class OpenAIClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, options: RequestOptions) -> None:
        self._session = session
        self._url = url  # ends in /v1
        self._options = options
        self._route = url + ("/chat/completions" if options.prompts == "chat" else "/completions")

    async def only_model(self) -> str:
        url = f"{self._url}/models"
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                await _check_status(response)
                models = model_names(await _read_body(response))
        except (aiohttp.ClientError, TimeoutError, StreamError) as error:
            raise BatonError(f"{url}: {self._describe_error(error)}") from None
        except ValueError:
            raise BatonError(f"{url} is no list of models; check --url, or name one") from None
        if len(models) != 1:
            names = ", ".join(repr(model) for model in models[:20]) or "no model"
            raise BatonError(f"{url} lists {names}; choose one with --served-model-name")
        return models[0]

    def request_body(self, model: str, generator: PromptGenerator, request: RequestSpec) -> bytes:
        options = self._options
        body: dict[str, Any] = {
            "model": model,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        if options.prompts == "chat":
            body["messages"] = [{"role": "user", "content": generator.text(request.prompt)}]
        else:
            write = generator.completion_text if options.prompts == "text" else generator.token_ids
            body["prompt"] = write(request.prompt)
        body |= options.extra_body
        return msgspec.json.encode({key: value for key, value in body.items() if value is not None})

    async def send(self, body: bytes, outcome: Outcome, clock: Callable[[], float]) -> None:
        """Fill in `outcome`. A failure becomes its `error`."""
        reader = StreamReader(outcome)
        try:
            async with await self._post(body) as response:
                await _check_status(response)
                if response.content_type in ("application/json", "text/html"):
                    raise StreamError(f"not a stream: {error_message(await _read_body(response))}")
                last_event_at = clock()
                async for data in response.content.iter_any():
                    now, num_events = clock(), reader.num_events
                    reader.feed(data, now)
                    if reader.num_events > num_events:
                        last_event_at = now
                    elif now - last_event_at > self._options.timeout:
                        raise aiohttp.SocketTimeoutError
            reader.close(clock())
        except (aiohttp.ClientError, TimeoutError, StreamError) as error:
            outcome.error = self._describe_error(error)

    async def fetch(self, body: bytes) -> bytes:
        """The answer to a request that is not streamed. Raises `BatonError` if there is none."""
        try:
            async with await self._post(body) as response:
                await _check_status(response)
                return await _read_body(response, _MAX_ANSWER_BYTES)
        except (aiohttp.ClientError, TimeoutError, StreamError) as error:
            raise BatonError(self._describe_error(error)) from None

    async def _post(self, body: bytes) -> aiohttp.ClientResponse:
        """Retry if a reused connection was closed, as llama.cpp does silently after a stream."""
        while True:
            attempt = {"reused": False}
            try:
                return await self._session.post(
                    self._route, data=body, allow_redirects=False, trace_request_ctx=attempt
                )
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                if not attempt["reused"]:
                    raise

    def _describe_error(self, error: Exception) -> str:
        text = str(error) or type(error).__name__
        if isinstance(error, aiohttp.SocketTimeoutError):
            text = f"nothing came for {self._options.timeout:g} s (--timeout)"
        elif isinstance(error, aiohttp.ClientPayloadError):
            text = "the connection broke in mid-stream"
        key = self._options.api_key
        return text.replace(key, "***") if key else text


@contextlib.asynccontextmanager
async def connect(url: str, options: RequestOptions) -> AsyncIterator[OpenAIClient]:
    raise_descriptor_limit()  # an open loop needs a socket for each request
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if options.api_key:
        headers["Authorization"] = f"Bearer {options.api_key}"
    tracing = aiohttp.TraceConfig()
    tracing.on_connection_reuseconn.append(_note_reuse)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=options.timeout),
        headers=headers,
        trace_configs=[tracing],
    ) as session:
        yield OpenAIClient(session, url, options)


async def _note_reuse(_session: object, context: SimpleNamespace, _params: object) -> None:
    if context.trace_request_ctx is not None:
        context.trace_request_ctx["reused"] = True


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        message = error_message(await _read_body(response)) or response.reason
        if response.status == 401:
            message = f"{message} (the key comes from BATON_API_KEY or OPENAI_API_KEY)"
        raise StreamError(f"HTTP {response.status}: {message}")


async def _read_body(response: aiohttp.ClientResponse, limit: int = _MAX_BODY_BYTES) -> bytes:
    body = b""
    while len(body) < limit and (data := await response.content.readany()):
        body += data
    return body
