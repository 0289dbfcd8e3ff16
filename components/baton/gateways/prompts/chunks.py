"""Moves what a worker says of the prompt to where a client looks for it in each chunk. Pure."""

from typing import Any

from baton.gateways.prompts.requests import PromptRequest
from baton.gateways.refusal import RefusalError
from baton.runtime.prompt_data import Position, PromptData, shortest_float32

Chunk = dict[str, Any]

_LOGPROB_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_NO_DATA = (
    "echo and prompt_logprobs need a frontend whose `nvext` extensions are enabled, and workers of "
    "the gateway's release"
)


class ChunkMender:
    """It follows one answer. Only a choice's first data counts, since a migration repeats it."""

    def __init__(self, asked: PromptRequest) -> None:
        self._asked = asked
        self._has_sent_chat_logprobs = False
        self._text_lengths: dict[int, int] = {}  # of each choice that has begun

    def mend(self, chunk: Chunk) -> Chunk:
        nvext = chunk.pop("nvext", None) or {}
        data: PromptData = nvext.get("engine_data") or PromptData()
        if not self._asked.wants_engine_data:
            nvext.pop("engine_data", None)
        if not self._asked.generates:
            _drop_token(chunk, nvext)
        if self._asked.is_chat:
            self._mend_chat(chunk, data)
        else:
            for choice in chunk["choices"]:
                self._mend_choice(choice, data)
        return chunk | {"nvext": nvext} if nvext else chunk

    def _mend_chat(self, chunk: Chunk, data: PromptData) -> None:
        if self._has_sent_chat_logprobs:
            return
        if "prompt_logprobs" in data:
            chunk["prompt_logprobs"] = data["prompt_logprobs"]
            self._has_sent_chat_logprobs = True
        elif any(choice.get("finish_reason") for choice in chunk["choices"]):
            raise RefusalError(501, _NO_DATA)

    def _mend_choice(self, choice: Chunk, data: PromptData) -> None:
        asked, index = self._asked, choice["index"]
        is_first = index not in self._text_lengths
        if is_first and ("echo" if asked.echo else "prompt_logprobs") not in data:
            raise RefusalError(501, _NO_DATA)
        prompt = ""
        if is_first and asked.echo:
            prompt = asked.texts[index // asked.n] if asked.texts else data["echo"]["text"]
        offset = self._text_lengths.get(index, len(prompt))
        self._text_lengths[index] = offset + len(choice["text"])
        choice["text"] = prompt + choice["text"]
        if asked.echo and asked.logprobs is not None:
            logprobs = _generated_logprobs(choice.get("logprobs"), offset)
            if is_first:
                echoed = _echoed_logprobs(data, asked.logprobs, asked.tokens_as_ids)
                # A start token that the tokenizer added is no part of the client's text.
                added = max(0, data["echo"]["text"].find(prompt))
                echoed["text_offset"] = [max(0, each - added) for each in echoed["text_offset"]]
                logprobs = {name: echoed[name] + logprobs[name] for name in _LOGPROB_LISTS}
            choice["logprobs"] = logprobs
        if is_first and asked.prompt_logprobs is not None:
            choice["prompt_logprobs"] = _asked_positions(data, asked.prompt_logprobs)


def join_chunks(chunks: list[Chunk]) -> Chunk:
    """A streamed completion as a whole one. The last chunk has the usage."""
    choices: dict[int, Chunk] = {}
    nvext: Chunk = {}
    for chunk in chunks:
        for name, value in chunk.get("nvext", {}).items():
            nvext[name] = nvext.get(name, []) + value if name == "completion_token_ids" else value
        for piece in chunk["choices"]:
            choice = choices.setdefault(piece["index"], {"text": ""})
            choice["text"] += piece.pop("text")
            for name, values in (piece.pop("logprobs", None) or {}).items():
                choice.setdefault("logprobs", {}).setdefault(name, []).extend(values)
            choice |= piece
    whole = chunks[-1] | {"choices": [choices[index] for index in sorted(choices)]}
    return whole | {"nvext": nvext} if nvext else whole


def _drop_token(chunk: Chunk, nvext: Chunk) -> None:
    for choice in chunk["choices"]:
        choice |= {"text": "", "logprobs": None}
        if choice.get("finish_reason"):
            choice["finish_reason"] = "length"
    if usage := chunk.get("usage"):
        usage |= {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
    if "completion_token_ids" in nvext:
        nvext["completion_token_ids"] = []
    nvext.pop("stop_reason", None)


def _generated_logprobs(given: Chunk | None, offset: int) -> Chunk:
    logprobs: Chunk = given or {name: [] for name in _LOGPROB_LISTS}
    # The frontend writes these with more digits than `token_logprobs`, and clients compare the two.
    logprobs["top_logprobs"] = [
        {token: shortest_float32(value) for token, value in top.items()}
        for top in logprobs["top_logprobs"]
    ]
    logprobs["text_offset"] = []
    for token in logprobs["tokens"]:
        logprobs["text_offset"].append(offset)
        offset += len(token)
    return logprobs


def _echoed_logprobs(data: PromptData, count: int, tokens_as_ids: bool) -> Chunk:
    def top_logprobs(position: Position) -> dict[str, float]:
        top: dict[str, float] = {}
        # Several tokens may have one text, which then stands for the likeliest of them.
        for token_id, entry in sorted(position.items(), key=lambda item: -item[1]["logprob"]):
            name = f"token_id:{token_id}" if tokens_as_ids else entry["decoded_token"]
            top.setdefault(name, entry["logprob"])
        return top

    echo, positions = data["echo"], _asked_positions(data, count)
    pairs = zip(echo["token_ids"], positions, strict=True)
    as_ids = [f"token_id:{token_id}" for token_id in echo["token_ids"]]
    return {
        "tokens": as_ids if tokens_as_ids else echo["tokens"],
        "token_logprobs": [each and each[str(token_id)]["logprob"] for token_id, each in pairs],
        # With no alternatives, the frontend lists nothing for the generated tokens either.
        "top_logprobs": [each and top_logprobs(each) for each in positions] if count else [],
        "text_offset": echo["text_offset"],
    }


def _asked_positions(data: PromptData, count: int) -> list[Position | None]:
    """With `echo`, the worker lists as many alternatives as the larger of two options asks for."""
    if "echo" not in data:
        return data["prompt_logprobs"]
    return [
        position
        and {
            listed: entry
            for listed, entry in position.items()
            if listed == str(token_id) or (entry["rank"] or 0) <= count
        }
        for token_id, position in zip(
            data["echo"]["token_ids"], data["prompt_logprobs"], strict=True
        )
    ]
