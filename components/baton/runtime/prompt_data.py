"""What a gateway and a worker tell each other about a prompt, through the frontend. Pure.

The frontend neither echoes a prompt nor returns its logprobs on every route. It does pass a
request's `nvext.annotations` to the worker, and an output's `engine_data` back.
"""

import struct
from typing import NotRequired, TypedDict

ECHO = "baton-echo"  # an annotation that asks for `PromptData.echo`
# The frontend turns `echo` into `prompt_logprobs: 1`. This annotation says that it has not.
PROMPT_LOGPROBS = "baton-prompt-logprobs"

_FLOAT32 = struct.Struct("f")


class TokenLogprob(TypedDict):
    logprob: float
    rank: int | None
    decoded_token: NotRequired[str]  # if the model has a tokenizer.json


Position = dict[str, TokenLogprob]  # the prompt's token and the likeliest ones, by token id


class Echo(TypedDict):
    text: str
    token_ids: list[int]
    tokens: list[str]
    text_offset: list[int]


class PromptData(TypedDict, total=False):
    """The `engine_data` of a choice's first output, and of its last."""

    prompt_logprobs: list[Position | None]  # the first token has none
    echo: Echo


def shortest_float32(value: float) -> float:
    """With the fewest digits that name its float32, as the frontend writes a token's logprob.

    Clients compare the decimals, so the same bits must be written in the same way.
    """
    bits = _FLOAT32.pack(value)
    (exact,) = _FLOAT32.unpack(bits)
    for spec in (".6g", ".7g", ".8g"):
        if _FLOAT32.pack(rounded := float(format(exact, spec))) == bits:
            return rounded
    return float(format(exact, ".9g"))
