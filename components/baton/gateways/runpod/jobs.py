"""A job's input, as a request to the frontend. Pure."""

from dataclasses import dataclass
from typing import Any

import msgspec

from baton.gateways.refusal import RefusalError
from baton.gateways.request_filter import is_under_v1
from baton.settings.schema.suggestions import suggestion

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

_Body = dict[str, Any]
# Older workers batched a stream's tokens by these options. They are accepted and ignored.
_GROUPING = ("max_batch_size", "min_batch_size", "batch_size_growth_factor")
_FORMS = ("openai_route", "openai_input", "route", "messages", "prompt")
_OLDER_MAX_TOKENS = 100


class _Input(msgspec.Struct):
    openai_route: str | None = None
    openai_input: _Body | None = None
    route: str | None = None
    method: str | None = None
    body: _Body | None = None
    messages: list[Any] | None = None
    prompt: str | list[Any] | None = None
    sampling_params: _Body | None = None
    stream: bool | None = None
    apply_chat_template: bool | None = None


@dataclass(frozen=True)
class Call:
    path: str
    body: _Body | None  # None is a GET
    as_tokens: bool = False  # reply in the shape of older workers

    @property
    def streams(self) -> bool:
        return self.body is not None and self.body.get("stream") is True


def read_job(raw: object, model: str, *, plain_as_tokens: bool = False) -> Call:
    try:
        job = msgspec.convert(raw, _Input)
    except msgspec.ValidationError as error:
        raise RefusalError(400, f"the job's input is invalid: {error}") from None
    assert isinstance(raw, dict)
    if job.openai_route or job.openai_input:
        path = job.openai_route or CHAT
        if path.startswith("/v1/models"):
            return _route_call(path, None, model)
        if not job.openai_input:
            raise RefusalError(400, f"{path} needs a request in `openai_input`")
        return _route_call(path, job.openai_input, model)
    if job.route:
        method = (job.method or ("POST" if job.body else "GET")).upper()
        if method not in ("GET", "POST"):
            raise RefusalError(405, f"`method` must be GET or POST, not {job.method!r}")
        return _route_call(job.route, (job.body or {}) if method == "POST" else None, model)
    if job.messages is None and job.prompt is None:
        near = "".join(suggestion(key, _FORMS, cutoff=0.8) for key in raw if key not in _FORMS)
        raise RefusalError(400, f"the job's input needs one of {', '.join(_FORMS)}{near}")
    known = (*_Input.__struct_fields__, *_GROUPING)
    body = {name: value for name, value in raw.items() if name not in known}
    body |= job.sampling_params or {}
    return _prompt_call(job, body | {"model": body.get("model") or model}, plain_as_tokens)


def _route_call(path: str, body: _Body | None, model: str) -> Call:
    if not (is_under_v1(path) or path == "/health"):
        raise RefusalError(404, f"a job may call /health or a route under /v1/, not {path!r}")
    return Call(path, None if body is None else body | {"model": body.get("model") or model})


def _prompt_call(job: _Input, body: _Body, as_tokens: bool) -> Call:
    body = {name: value for name, value in body.items() if value is not None}
    if job.stream is not None:
        body["stream"] = job.stream
    if as_tokens:
        body.setdefault("max_tokens", _OLDER_MAX_TOKENS)
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    if job.messages is not None:
        return Call(CHAT, body | {"messages": job.messages}, as_tokens)
    if job.apply_chat_template:
        return Call(CHAT, body | {"messages": [{"role": "user", "content": job.prompt}]}, as_tokens)
    return Call(COMPLETIONS, body | {"prompt": job.prompt}, as_tokens)
