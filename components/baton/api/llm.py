"""`baton.LLM`."""

import contextlib
import functools
import os
import tempfile
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, Self, Unpack, overload

from baton.api.options import Options
from baton.api.samples import Sample
from baton.api.sync_engine import SyncEngine
from baton.errors import BatonError

Name = str | os.PathLike[str]
NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
Conversation = Sequence[Mapping[str, Any]]


class LoadedTokenizer(Protocol):
    def save_pretrained(self, folder: str, /) -> object: ...


class LLM:
    """A model in this process. It answers as a served one does, and may be shared by threads.

    Other keywords are a worker's flags, such as `device`, or arguments of TensorRT-LLM's `LLM`.
    """

    def __init__(
        self,
        model: Name | None = None,
        tokenizer: Name | LoadedTokenizer | None = None,
        tensor_parallel_size: int | None = None,
        pipeline_parallel_size: int | None = None,
        moe_expert_parallel_size: int | None = None,
        moe_tensor_parallel_size: int | None = None,
        max_batch_size: int | None = 8,
        max_num_tokens: int | None = 8192,
        *,
        dtype: str = "auto",
        numerics: Literal["auto", "exact", "fast"] = "auto",
        engine: Literal["auto", "trtllm", "builtin"] = "auto",
        hf_model_id_path: Name | None = None,
        backend: Literal["pytorch"] = "pytorch",
        **engine_args: Any,
    ) -> None:
        if bool(model) == bool(hf_model_id_path):
            raise BatonError("name the model once, as `model` or as `hf_model_id_path`")
        with contextlib.ExitStack() as stack:
            if tokenizer is not None and hasattr(tokenizer, "save_pretrained"):
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-"))
                tokenizer.save_pretrained(folder)
                tokenizer = folder
            named = {
                "model": model or hf_model_id_path,
                "tokenizer": tokenizer,
                "tensor_parallel_size": tensor_parallel_size,
                "pipeline_parallel_size": pipeline_parallel_size,
                "moe_expert_parallel_size": _none_if(-1, moe_expert_parallel_size),
                "moe_tensor_parallel_size": _none_if(-1, moe_tensor_parallel_size),
                "max_batch_size": max_batch_size,
                "max_num_tokens": max_num_tokens,
                "dtype": _none_if("auto", dtype),
                "numerics": _none_if("auto", numerics),
                "engine": _none_if("auto", engine),
                "backend": backend,
            }
            given = {name: value for name, value in named.items() if value is not None}
            self._engine = stack.enter_context(contextlib.closing(SyncEngine(given | engine_args)))
            # This also runs at exit: an engine that is cut off in mid-step can crash the process.
            self._close = weakref.finalize(self, stack.pop_all().close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the engine and free its memory. Calls that are under way raise."""
        self._close()

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompts: str,
        max_length: int | None = ...,
        temperature: float | None = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        *,
        progress: bool | None = ...,
        **sampling: Unpack[Options],
    ) -> str: ...

    @overload
    def generate(
        self,
        prompts: Iterable[str | Sequence[int]],
        max_length: int | None = ...,
        temperature: float | None = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        *,
        progress: bool | None = ...,
        **sampling: Unpack[Options],
    ) -> list[str]: ...

    def generate(
        self,
        prompts: str | Iterable[str | Sequence[int]],
        max_length: int | None = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        progress: bool | None = None,
        **sampling: Unpack[Options],
    ) -> str | list[str]:
        """Continue each prompt by up to `max_length` tokens, and return the new texts in order."""
        options = self._engine.read_options(max_length, temperature, top_k, top_p, sampling)
        encode = self._engine.encoder.encode
        if isinstance(prompts, str):
            return self._engine.generate_all(options, [prompts], encode, progress)[0]
        return self._engine.generate_all(options, _as_list(prompts), encode, progress)

    @overload
    def chat(
        self,
        messages: Conversation,
        max_length: int | None = ...,
        temperature: float | None = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        *,
        progress: bool | None = ...,
        chat_template_kwargs: Mapping[str, Any] | None = ...,
        **sampling: Unpack[Options],
    ) -> str: ...

    @overload
    def chat(
        self,
        messages: Sequence[Conversation],
        max_length: int | None = ...,
        temperature: float | None = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        *,
        progress: bool | None = ...,
        chat_template_kwargs: Mapping[str, Any] | None = ...,
        **sampling: Unpack[Options],
    ) -> list[str]: ...

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        max_length: int | None = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        progress: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Unpack[Options],
    ) -> str | list[str]:
        """The assistant's reply to a conversation, or a list of replies to a list of them."""
        options = self._engine.read_options(max_length, temperature, top_k, top_p, sampling)
        encode = functools.partial(self._engine.encoder.encode_chat, variables=chat_template_kwargs)
        given = _as_list(messages)
        if all(isinstance(item, list | tuple) for item in given):
            return self._engine.generate_all(options, given, encode, progress)
        return self._engine.generate_all(options, [given], encode, progress)[0]

    def stream(
        self,
        prompt: str | Sequence[int],
        max_length: int | None = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        **sampling: Unpack[Options],
    ) -> Generator[str, None, None]:
        """`generate` for one prompt, piece by piece. Closing or dropping it ends the request."""
        options = self._engine.read_options(max_length, temperature, top_k, top_p, sampling)
        validated = self._engine.validated(options, self._engine.encoder.encode(prompt))

        def pieces() -> Generator[str, None, None]:  # it holds `self`, and so keeps the engine up
            yield from self._engine.stream(options, validated)

        return pieces()

    def stream_chat(
        self,
        messages: Conversation,
        max_length: int | None = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Unpack[Options],
    ) -> Generator[str, None, None]:
        """`chat` for one conversation, piece by piece."""
        prompt = self._engine.encoder.encode_chat(messages, chat_template_kwargs)
        return self.stream(prompt, max_length, temperature, top_k, top_p, **sampling)

    @overload
    def sample(  # type: ignore[overload-overlap]
        self,
        prompts: str,
        n: int = ...,
        logprobs: int | None = ...,
        *,
        max_length: int | None = ...,
        temperature: float | None = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        progress: bool | None = ...,
        **sampling: Unpack[Options],
    ) -> list[Sample]: ...

    @overload
    def sample(
        self,
        prompts: Iterable[str | Sequence[int]],
        n: int = ...,
        logprobs: int | None = ...,
        *,
        max_length: int | None = ...,
        temperature: float | None = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        progress: bool | None = ...,
        **sampling: Unpack[Options],
    ) -> list[list[Sample]]: ...

    def sample(
        self,
        prompts: str | Iterable[str | Sequence[int]],
        n: int = 1,
        logprobs: int | None = None,
        *,
        max_length: int | None = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        progress: bool | None = None,
        **sampling: Unpack[Options],
    ) -> list[Sample] | list[list[Sample]]:
        """`n` samples for each prompt. `logprobs` adds that many alternatives at each position."""
        options = self._engine.read_options(max_length, temperature, top_k, top_p, sampling)
        if isinstance(prompts, str):
            return self._engine.sample_all(options, n, logprobs, [prompts], progress)[0]
        return self._engine.sample_all(options, n, logprobs, _as_list(prompts), progress)

    def score(
        self, sequences: Iterable[Iterable[int]], *, progress: bool | None = None
    ) -> list[list[float]]:
        """For each list of token ids, the logprob of every token after the first."""
        return self._engine.score_all(_as_list(sequences), progress)

    def update_weights(self, source: Name | NamedTensors) -> None:
        """Take all weights from a folder, a Hugging Face name or named tensors, or change nothing.

        Calls that are under way finish first, and later ones wait.
        """
        self._engine.update_weights(source)


def _none_if(unset: object, value: object) -> object:
    return None if value == unset else value


def _as_list(items: object) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise BatonError(f"expected a list, got {type(items).__name__}")
    return list(items)
