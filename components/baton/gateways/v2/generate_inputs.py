"""The body of Triton's /generate, and the /v1/completions request that it stands for. Pure."""

from typing import Annotated, Any

import msgspec

from baton.gateways.bodies import parse_json
from baton.gateways.fields.bad_words import MAX_WORDS
from baton.gateways.refusal import RefusalError
from baton.gateways.v2.sampling import sampling_fields

_LLM_API_PREFIX = "sampling_param_"
_OTHER_NAMES = {
    "seed": "random_seed",
    "min_length": "min_tokens",
    "streaming": "stream",
    "sampling_param_stop": "stop_words",
    "sampling_param_n": "num_return_sequences",
    "exclude_input_from_output": "exclude_input_in_output",
}
_WORD_LISTS = ("stop_words", "bad_words")
_PASSED_ON = ("min_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty", "min_p")
# Inputs that would change the reply, by the start of their names.
_UNSUPPORTED = (
    *("return_context_logits", "return_generation_logits", "return_perf_metrics"),
    *("decoder_text_input", "image_", "embedding_bias", "guided_decoding_", "lora_"),
    *("prompt_embedding_table", "prompt_table_", "prompt_vocab_size", "no_repeat_ngram_size"),
)
_OFF_AT_ZERO = ("no_repeat_ngram_size", "prompt_vocab_size")
_MAX_FIELDS = 256

_Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
_Words = Annotated[list[str], msgspec.Meta(max_length=MAX_WORDS)]


class Inputs(msgspec.Struct, kw_only=True):
    text_input: str
    max_tokens: _Count
    id: str | None = None
    stream: bool = False
    exclude_input_in_output: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    random_seed: int | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop_words: _Words = []
    bad_words: _Words = []
    end_id: int | None = None
    ignore_eos: bool = False
    num_return_sequences: _Count = 1
    beam_width: _Count = 1
    best_of: _Count | None = None
    pad_id: int | None = None  # nothing is padded
    length_penalty: float | None = None  # it matters only to beam search
    return_log_probs: bool = False
    return_cumulative_logprob: bool = False
    return_finish_reason: bool = False
    return_stop_reason: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False

    def __post_init__(self) -> None:
        if self.beam_width > 1 or self.best_of not in (None, self.num_return_sequences):
            raise ValueError("a beam_width or best_of above 1 is not supported")
        if not -(2**63) <= (self.random_seed or 0) < 2**64:
            raise ValueError("random_seed must fit in 64 bits")
        if self.end_id == -1:
            self.ignore_eos = True
        if self.ignore_eos and self.stop_words:
            raise ValueError("stop_words are not supported with ignore_eos or an end_id of -1")


def parse_inputs(body: bytes) -> Inputs:
    top = parse_json(body, dict[str, Any])
    parameters = top.pop("parameters", {})
    if not isinstance(parameters, dict):
        raise RefusalError(400, "'parameters' must be an object")
    if len(top) + len(parameters) > _MAX_FIELDS:
        raise RefusalError(400, f"the body has more than {_MAX_FIELDS} fields")
    given: dict[str, Any] = {}
    for key, value in (*top.items(), *parameters.items()):
        name = _canonical_name(key)
        if name not in Inputs.__struct_fields__:
            _check_unknown_input(key, value)
            continue
        value = _unwrapped(name, value)
        if given.setdefault(name, value) != value:
            raise RefusalError(400, f"{name!r} is given twice, with different values")
    try:
        return msgspec.convert(given, Inputs)
    except msgspec.ValidationError as error:
        raise RefusalError(400, f"an input is invalid: {error}") from None


def completion_request(inputs: Inputs, model: str) -> dict[str, Any]:
    request: dict[str, Any] = {
        "model": model,
        "prompt": inputs.text_input,
        "max_tokens": inputs.max_tokens,
        "n": inputs.num_return_sequences,
        **sampling_fields(inputs.temperature, inputs.top_k, inputs.top_p),
        **{name: value for name in _PASSED_ON if (value := getattr(inputs, name)) is not None},
    }
    if inputs.random_seed is not None:  # unsigned for Triton, and signed for the frontend
        request["seed"] = (inputs.random_seed + 2**63) % 2**64 - 2**63
    if inputs.stop_words:
        request |= {"stop": inputs.stop_words, "include_stop_str_in_output": True}
    if inputs.ignore_eos:
        request["ignore_eos"] = True
    elif inputs.end_id is not None:
        request["stop_token_ids"] = [inputs.end_id]
    if inputs.return_log_probs or inputs.return_cumulative_logprob:
        request["logprobs"] = 0
    if inputs.return_stop_reason:
        request["nvext"] = {"extra_fields": ["stop_reason"]}
    if inputs.stream:
        request["stream"] = True
        if inputs.return_num_input_tokens or inputs.return_num_output_tokens:
            request["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    return request


def _canonical_name(key: str) -> str:
    name = key if key in _OTHER_NAMES else key.removeprefix(_LLM_API_PREFIX)
    return _OTHER_NAMES.get(name, name)


def _unwrapped(name: str, value: Any) -> Any:
    """Any input may be a scalar or a flat list. The word "" means none."""
    values = value if isinstance(value, list) else [value]
    if name in _WORD_LISTS:
        return [word for word in values if word != ""]
    if len(values) != 1:
        raise RefusalError(400, f"{name!r} takes one value, not {len(values)}")
    return values[0]


def _check_unknown_input(key: str, value: Any) -> None:
    is_empty = value is False or value in ("", [], [""], [False])
    is_off = is_empty or (key in _OFF_AT_ZERO and value == 0)
    # The LLM API model's bare `stop` cancels another request.
    if (key.startswith(_UNSUPPORTED) and not is_off) or (key == "stop" and value is True):
        raise RefusalError(400, f"{key[:100]!r} is not supported")
    if not key.startswith(_UNSUPPORTED) and not isinstance(value, str | int | float):
        raise RefusalError(400, f"unknown input {key[:100]!r}")
