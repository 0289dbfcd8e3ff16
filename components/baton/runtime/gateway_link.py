"""What a gateway and a worker tell each other that the frontend has no field for. Pure.

The frontend passes on a request's `nvext.annotations`, its `x-dynamo-meta-KEY` headers as metadata,
and an output's `engine_data`.
"""

import re

import msgspec

# Metadata. A worker with exact numerics uses this seed if the request has none, so that the gateway
# can have the answer again.
SEED = "baton-seed"
# Metadata: the digest of the tokenizer with which the gateway rewrote the request.
TOKENIZER_DIGEST = "baton-tokenizer-digest"
OTHER_TOKENIZER_MESSAGE = "the gateway read this request with another model's tokenizer"
# Metadata: that the frontend's parsers will read the answer, and whether they look for tool calls.
CHAT_KIND = "baton-chat"
WITH_TOOLS, WITHOUT_TOOLS = "tools", "plain"

LOGIT_BIAS = "baton-logit-bias="  # an annotation, which goes on with the field's JSON
# Annotations of a route check. They ask for `engine_data` with a `ModelInfo`, or with a tokenizer.
MODEL_INFO = "baton-model-info"
TOKENIZER = "baton-tokenizer"

# A gateway tries a 503 again, and the frontend keeps no worker's words for one. So a full worker
# answers a gateway with this status, which the gateway makes a 503.
QUEUE_FULL_STATUS = 429
QUEUE_FULL_MESSAGE = "the worker's queue is full; try again later"
TEXT_ONLY_MESSAGE = (
    "the request has an image, but this model is served for text only; images need a vision model "
    "and workers with --modality multimodal"
)

# A worker ends its refusal of a gateway's request with its role, for the gateway's log alone.
REFUSED_BY = " [refused by {}]"
REFUSED_BY_PATTERN = re.compile(r" \[refused by (prefill|decode|aggregated|encode)\]")


class ModelInfo(msgspec.Struct, frozen=True):
    max_seq_len: int = 0
    vocab_size: int = 0
    takes_images: bool = False
    tokenizer_digest: str | None = None  # None if the model has no tokenizer.json
    adds_special_tokens: bool = False
    tool_problem: str | None = None  # why a request's tools would not be served
    takes_json_for_calls: bool = False  # a parser would read an answer's JSON as a tool call
    templates: dict[str, str] = {}  # `default` and `tool_use`
    special_tokens: dict[str, str] = {}  # `bos_token` and its like, which a template may write


class PackedTokenizer(msgspec.Struct, frozen=True):
    digest: str
    packed: bytes  # its JSON, compressed by zlib


def metadata_header(key: str) -> str:
    return f"x-dynamo-meta-{key}"
