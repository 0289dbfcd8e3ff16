"""Every message that passes between a worker and its engine."""

from typing import Any, Literal

import msgspec

PROTOCOL_VERSION = 1

Phase = Literal["full", "encode", "prefill", "decode"]
EngineRole = Literal["aggregated", "encode", "prefill", "decode"]
ChoiceFinish = Literal["stop", "length"]
EndReason = Literal["stop", "length", "cancelled", "error"]
ErrorKind = Literal["invalid_request", "overloaded", "internal", "engine_dead", "protocol"]
TransferOutcome = Literal["ok", "recomputed", "cancelled"]
ImageSource = Literal["encoded", "cached", "transferred"]
Total = Literal["preemptions", "evictions", "expired_leases", "image_fallbacks"]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An immutable value that the codec checks strictly."""


class Tagged(Record, frozen=True, tag=True):
    """A record that carries its class name, so that it can stand in a union."""


# The handoff from prefill to decode


class Layout(Record, frozen=True):
    """What two engines must agree on before KV cache may move between them."""

    engine: str
    model: str
    dtype: str
    block_size: int
    layers: int = 0
    kv_heads: int = 0
    head_dim: int = 0

    def differences(self, other: "Layout") -> list[str]:
        """Name each field that differs, with both values."""
        return [
            f"{name} is {getattr(self, name)!r} here and {getattr(other, name)!r} there"
            for name in self.__struct_fields__
            if getattr(self, name) != getattr(other, name)
        ]


class Logprobs(Record, frozen=True):
    """One position's log probability, and the likeliest (token id, log probability) pairs."""

    chosen: float
    top: tuple[tuple[int, float], ...] = ()
    rank: int | None = None  # of the chosen token, from 1; given for a prompt's tokens


class FirstToken(Record, frozen=True):
    token_id: int
    logprobs: Logprobs | None = None


class Peer(Record, frozen=True):
    """How to reach a prefill engine's block pool over NIXL."""

    name: str
    metadata: bytes
    memory: Literal["DRAM", "VRAM"]
    device_index: int
    pool_address: int
    ipc_handle: bytes = b""  # of a GPU pool, for peers on the same host


class RankPool(Record, frozen=True):
    """One more rank's share of a lease's blocks, and where that rank has the lease's word."""

    peer: Peer
    word_address: int


class Lease(Record, frozen=True):
    """`blocks` hold the prompt for as long as `word` can be read at `word_address`."""

    peer: Peer
    word: int
    word_address: int
    seconds: float
    blocks: tuple[int, ...]
    other_ranks: tuple[RankPool, ...] = ()  # from rank 1 on; `peer` is rank 0


class EncodedImage(Record, frozen=True):
    """What stands for one image in a prompt."""

    key: bytes  # of the image, the vision tower and the processor's options together
    token_ids: tuple[int, ...]  # they replace its placeholder
    lease: Lease | None = None  # of its embeddings, in an encoder's ticket


class Ticket(Tagged, frozen=True):
    """All that the next engine needs to continue a request that prefill, or an encoder, began."""

    layout: Layout
    prompt_tokens: int  # with its images expanded
    cached_tokens: int
    first_tokens: tuple[FirstToken, ...]  # one for each choice
    lease: Lease | None = None
    engine_state: bytes = b""  # for an engine that moves its KV cache by itself
    images: tuple[EncodedImage, ...] = ()
    prompt_logprobs: tuple[Logprobs, ...] | None = None  # as in `Tokens`


# Worker to engine


class Guide(Record, frozen=True):
    """A constraint on the output. `source` is JSON text for all kinds but regex and grammar."""

    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    source: str


class Sampling(Record, frozen=True):
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None  # how many alternatives; 0 gives the chosen token's alone
    allowed_token_ids: tuple[int, ...] | None = None
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    guide: Guide | None = None
    prompt_logprobs: int | None = None  # as `logprobs`, for the tokens of the client's prompt
    # Pairs of a token id and what is added to its logit, before any other edit. No id is repeated.
    logit_bias: tuple[tuple[int, float], ...] = ()


class Stopping(Record, frozen=True):
    """When a choice ends. A stop token is part of the output, and none comes before `min_tokens`.

    `stop_token_ids` is the whole list: an engine adds no end-of-text token of its own.
    """

    max_tokens: int | None = None  # None fills the context
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()


class Image(Record, frozen=True):
    data: bytes  # a file that the worker has checked
    digest: bytes  # its SHA-256


class Request(Tagged, frozen=True):
    """A prompt to continue.

    A `prefill` request ends with a ticket and no tokens, or, if its answer is already whole, with
    tokens and no ticket. A `decode` request brings that ticket and the same prompt, and its output
    starts with the ticket's first tokens.

    The prompt has one placeholder token for each of `images`, which the engine expands. An `encode`
    request ends with no tokens, and with a ticket if it has images. Every later phase gets the
    images too, so that it can do without any ticket.
    """

    request_id: str
    prompt: tuple[int, ...]
    sampling: Sampling = Sampling()
    stopping: Stopping = Stopping()
    phase: Phase = "full"
    ticket: Ticket | None = None
    cache_salt: str | None = None
    dp_rank: int | None = None
    probe: bool = False  # a health check: left out of the counters and the prefix cache
    # After a migration, the prompt ends in this many tokens of the answer. Penalties, banned words
    # and processors take them as output; `stopping` counts only new tokens.
    resumed_tokens: int = 0
    images: tuple[Image, ...] = ()
    image_ticket: Ticket | None = None  # from an `encode` request with the same images
    priority: float = 0.5  # 0 to 1; an engine that orders its queue takes the highest first
    trace_headers: tuple[tuple[str, str], ...] = ()  # W3C trace context, for an engine's own spans


class Abort(Tagged, frozen=True):
    """End a request as cancelled. Ignored if it has already ended."""

    request_id: str


class Release(Tagged, frozen=True):
    """Nobody will use this ticket. Its issuer or any decode engine takes the message."""

    ticket: Ticket


class ClearCache(Tagged, frozen=True):
    """Evict every cached block that nothing holds. One `CacheCleared` answers each, in order."""


class UpdateWeights(Tagged, frozen=True):
    """Take a folder's weights and clear the caches, or change nothing.

    It is refused while a request is open. One `WeightsUpdated` answers each, in order.
    """

    folder: str  # on the engine's machine; with no config.json, the running model's is assumed


class Shutdown(Tagged, frozen=True):
    """Stop at once. Draining is the worker's business, before it sends this."""


class EngineSpec(Tagged, frozen=True):
    """How to build an engine: `factory` ("module:function") is called with `options`."""

    factory: str
    options: dict[str, Any] = {}


# Engine to worker


class Tokens(Tagged, frozen=True):
    """New tokens of one choice. A request's frames are numbered from 0, across its choices."""

    request_id: str
    number: int
    token_ids: tuple[int, ...]
    choice: int = 0
    logprobs: tuple[Logprobs, ...] | None = None
    finish: ChoiceFinish | None = None  # set on the choice's last frame
    cached_tokens: int = 0  # prompt tokens found in a prefix cache, never those merely transferred
    added_tokens: int = 0  # by how many the prompt grew when its images were expanded
    # On each choice's first frame, if asked for: one for each prompt token after the first.
    prompt_logprobs: tuple[Logprobs, ...] | None = None

    @property
    def stop_reason(self) -> int | None:
        """The stop token that ended the choice, if this frame has one."""
        return self.token_ids[-1] if self.finish == "stop" and self.token_ids else None


class Failure(Record, frozen=True):
    kind: ErrorKind
    message: str


class End(Tagged, frozen=True):
    """The one terminal frame of a request. With several choices, any `length` makes it `length`."""

    request_id: str
    number: int
    reason: EndReason
    failure: Failure | None = None
    ticket: Ticket | None = None

    def __post_init__(self) -> None:
        if (self.reason == "error") != (self.failure is not None):
            raise ValueError("a terminal frame has a failure exactly when its reason is 'error'")


class BlocksStored(Tagged, frozen=True):
    """Whole blocks entered the prefix cache. Hashes are signed 64-bit and equal across workers."""

    block_hashes: tuple[int, ...]
    token_ids: tuple[int, ...]
    parent_hash: int | None = None
    cache_salt: str | None = None
    dp_rank: int = 0


class BlocksRemoved(Tagged, frozen=True):
    block_hashes: tuple[int, ...]
    dp_rank: int = 0


class TransferReport(Record, frozen=True):
    """How one handoff ended, as its puller saw it."""

    outcome: TransferOutcome
    num_bytes: int | None = None
    seconds: float | None = None
    transport: str | None = None  # as its library names it, such as UCX's `cuda_ipc/cuda`
    is_direct: bool | None = None  # False if a processor copies the bytes, piece by piece


class StepLoad(Record, frozen=True):
    """The work in one step, and what waited meanwhile. KV tokens are read, not computed."""

    prefill_requests: int = 0
    prefill_tokens: int = 0
    prefill_kv_tokens: int = 0
    decode_requests: int = 0
    decode_kv_tokens: int = 0
    queued_prefill_requests: int = 0
    queued_prefill_tokens: int = 0
    queued_decode_requests: int = 0  # preempted, or waiting for their KV cache
    queued_decode_kv_tokens: int = 0


class StepReport(Record, frozen=True):
    """One pass of the model."""

    seconds: float
    batch_size: int  # sequences
    load: StepLoad | None = None  # None if the engine does not tell all of it
    dp_rank: int = 0


class CacheCleared(Record, frozen=True):
    """It comes with, or after, the events that remove its blocks."""

    evicted_blocks: int = 0
    held_blocks: int = 0  # by open requests and leases, so they stay
    refusal: str | None = None  # why nothing was done


class WeightsUpdated(Record, frozen=True):
    layout: Layout  # from now on; it names the weights
    refusal: str | None = None  # why nothing was done


class LoadSnapshot(Record, frozen=True):
    """An engine's state. The keys are metric labels, and an engine omits what it cannot know."""

    blocks: dict[Literal["free", "cached", "active", "leased"], int] = {}
    requests: dict[Literal["waiting", "transferring", "running"], int] = {}
    prompt_tokens: dict[Literal["computed", "cached", "transferred"], int] = {}  # since the start
    generated_tokens: int = 0  # since the start
    used_blocks_by_rank: tuple[int, ...] = ()  # what the router weighs
    totals: dict[Total, int] = {}  # since the start
    images: dict[ImageSource, int] = {}  # since the start
    image_leases: int = 0  # embeddings that other engines have yet to pull
    pending_handoffs: int = 0  # tickets that may still be pulled, where `leased` is not known
    speculative_tokens: dict[Literal["accepted", "rejected"], int] = {}  # since the start
    host_blocks: dict[Literal["free", "cached"], int] = {}  # those of the host cache
    host_copies: dict[Literal["stored", "loaded"], int] = {}  # blocks, since the start


Frame = Tokens | End
KvEvent = BlocksStored | BlocksRemoved


class OutputBatch(Tagged, frozen=True):
    """What one engine iteration produced. `load` is the state after it."""

    frames: tuple[Frame, ...] = ()
    kv_events: tuple[KvEvent, ...] = ()
    transfers: tuple[TransferReport, ...] = ()
    load: LoadSnapshot | None = None
    native_metrics: str | None = None  # the engine's own series, in Prometheus text format
    steps: tuple[StepReport, ...] = ()
    queue_seconds: tuple[float, ...] = ()  # for each request that has now got its first blocks
    cleared: tuple[CacheCleared, ...] = ()
    updated: tuple[WeightsUpdated, ...] = ()


class Numerics(Record, frozen=True):
    """Two engines of one model give the same bits if these are equal and `exact` is set."""

    exact: bool  # whether a token's bits depend on its sequence alone
    device: str  # a GPU's name, or a CPU's architecture and instruction set
    dtype: str
    # These are versions. Those that the device or the model does not use are empty.
    baton: str
    torch: str
    triton: str = ""
    cuda: str = ""
    numpy: str = ""
    transformers: str = ""
    # Each way to divide a model adds in another order.
    tensor_parallel_size: int = 1
    expert_parallel_size: int = 1


class EngineInfo(Tagged, frozen=True):
    """An engine's first message: it is warm, and these are its limits."""

    layout: Layout
    device: str
    vocab_size: int
    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int
    num_blocks: int | None = None  # for each data-parallel rank
    data_parallel_size: int = 1
    prefills_whole_context: bool = True
    takes_images: bool = False
    # An engine has no role of its own: at any time it takes the requests of every role but these.
    role_refusals: dict[EngineRole, str] = {}  # each with its reason
    gives_prompt_logprobs: bool = False
    reports_step_load: bool = False  # whether each `StepReport` has its `load`
    numerics: Numerics | None = None  # None promises nothing
    # An engine is sent `UpdateWeights` only if it sets this to None.
    update_refusal: str | None = "this engine cannot update its weights"

    @property
    def numerics_mode(self) -> Literal["exact", "fast"]:
        """The value of `--numerics` whose promise the engine keeps."""
        return "exact" if self.numerics and self.numerics.exact else "fast"


class Heartbeat(Tagged, frozen=True):
    """Sent for a running engine several times a second, even in mid-step."""

    progress: int | None = None  # see `Engine.progress`
    threads: dict[str, int] = {}  # the same for each other thread that has work due, by its name


class EngineFailed(Tagged, frozen=True):
    """An engine's last message when it could not start, or died."""

    message: str


Command = Request | Abort | Release | ClearCache | UpdateWeights | Shutdown
Report = EngineInfo | OutputBatch | Heartbeat | EngineFailed
Message = Command | Report | EngineSpec | Ticket
