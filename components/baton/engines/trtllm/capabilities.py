"""Which requests and roles a loaded engine can take.

TensorRT-LLM accepts many options that it then ignores, and its settings are fixed at its start.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from baton.contract import EngineInfo, EngineRole, Request, Sampling
from baton.engines.trtllm.engine_info import longest_sequence
from baton.engines.trtllm.library import Library

_DEFAULT_SAMPLING = Sampling()
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")


@dataclass(frozen=True)
class Capabilities:
    version: str
    transfers: bool
    vocab_size: int
    longest_prefill: int
    longest_sequence: int
    data_parallel_size: int
    guide_backend: str | None
    overlaps: bool
    speculates: bool
    full_sampler: bool
    reports_sampled_logprob: bool
    transfers_logprobs: bool

    @classmethod
    def of(cls, library: Library, args: Any, info: EngineInfo) -> Self:
        transceiver = args.cache_transceiver_config
        longest_prefill = info.max_seq_len if info.prefills_whole_context else info.max_num_tokens
        return cls(
            version=library.version,
            transfers=transceiver is not None and transceiver.backend is not None,
            vocab_size=info.vocab_size,
            longest_prefill=longest_prefill,
            longest_sequence=longest_sequence(info),
            data_parallel_size=info.data_parallel_size,
            guide_backend=args.guided_decoding_backend,
            overlaps=not args.disable_overlap_scheduler,
            speculates=args.speculative_config is not None,
            full_sampler=library.has_one_sampler or args.sampler_type == "TRTLLMSampler",
            reports_sampled_logprob=library.reports_sampled_logprob,
            transfers_logprobs="first_gen_log_probs" in library.handoff_fields,
        )

    def refusal(self, request: Request) -> str | None:
        """Why the request cannot be served, in words for the client; None if it can."""
        for problems in (
            self._size_problems,
            self._sampler_problems,
            self._mask_problems,
            self._guide_problems,
        ):
            if problem := next(problems(request), None):
                return problem
        return None

    def reason_not_to_split(self, sampling: Sampling) -> str | None:
        """Why a handoff would change the answer, so that decode must compute all of it."""
        if not self.transfers:
            return "this engine has no cache transceiver"
        if sampling.seed is not None and not is_greedy(sampling):
            return "a seed's random stream starts again on each engine"
        if sampling.logprobs is not None and not self.transfers_logprobs:
            return f"TensorRT-LLM {self.version} fails a transferred request that has logprobs"
        return None

    def output_limit(self, request: Request) -> int:
        """The most tokens that each choice may have."""
        return request.stopping.max_tokens or self.longest_sequence - len(request.prompt)

    def prefill_problem(self, length: int) -> str | None:
        if length <= self.longest_prefill:
            return None
        return (
            f"the prompt has {length} tokens, but max_num_tokens is {self.longest_prefill} and "
            "enable_chunked_prefill is off"
        )

    def _size_problems(self, request: Request) -> Iterator[str]:
        if request.phase != "full" and request.sampling.n > 1:
            yield f"n is {request.sampling.n}, but TensorRT-LLM gives a split request 1 choice"
        if request.phase != "decode" and (problem := self.prefill_problem(len(request.prompt))):
            yield problem
        length = len(request.prompt)
        wanted = 1 if request.phase == "prefill" else request.stopping.max_tokens or 1
        # This is one token stricter than `contract.limits`: TensorRT-LLM counts the last token
        # against its pool too, and would cut the answer short.
        if length + wanted > self.longest_sequence:
            yield (
                f"the prompt has {length} tokens and the answer needs {wanted}, but the worker's "
                f"whole KV cache holds {self.longest_sequence} tokens"
            )
        if not 0 <= (request.dp_rank or 0) < self.data_parallel_size:
            yield f"dp_rank is {request.dp_rank}; it must be 0 to {self.data_parallel_size - 1}"

    def _sampler_problems(self, request: Request) -> Iterator[str]:
        sampling, engine = request.sampling, f"TensorRT-LLM {self.version}"
        greedy = is_greedy(sampling)
        if not self.full_sampler:
            for name in _PENALTIES if greedy else ("seed", "min_p", *_PENALTIES):
                if (value := getattr(sampling, name)) != getattr(_DEFAULT_SAMPLING, name):
                    yield f"{name} is {value}, which the default sampler of {engine} would ignore"
        if sampling.logit_bias and self.speculates:
            yield "logit_bias cannot be honoured while the worker decodes speculatively"
        if sampling.logprobs is not None and not greedy and not self.reports_sampled_logprob:
            yield f"logprobs needs temperature 0 on {engine}"

    def _mask_problems(self, request: Request) -> Iterator[str]:
        sampling, stopping = request.sampling, request.stopping
        for name, used in (
            ("allowed_token_ids", sampling.allowed_token_ids),
            ("bad_words", sampling.banned_sequences),
            ("min_tokens without ignore_eos", stopping.min_tokens and stopping.stop_token_ids),
        ):
            if used and self.speculates:
                yield f"{name} cannot be honoured while the worker decodes speculatively"
            # Logits with no token left are a device-side error, which kills the whole engine.
            if used and sampling.guide is not None:
                yield f"{name} cannot be combined with guided decoding on TensorRT-LLM"
        masked = {word[-1] for word in sampling.banned_sequences}
        masked.update(stopping.stop_token_ids if stopping.min_tokens else ())
        if all(token in masked for token in sampling.allowed_token_ids or range(self.vocab_size)):
            yield "allowed_token_ids, bad_words and min_tokens can leave no token to sample"
        if self.overlaps and any(len(word) > 1 for word in sampling.banned_sequences):
            yield "bad_words of several tokens need a worker with disable_overlap_scheduler: true"

    def _guide_problems(self, request: Request) -> Iterator[str]:
        if (guide := request.sampling.guide) is None:
            return
        if self.guide_backend is None:
            yield f"guided decoding ({guide.kind}) needs a worker with --guided-decoding-backend"
        if guide.kind == "structural_tag" and self.guide_backend != "xgrammar":
            yield "a structural_tag needs a worker with --guided-decoding-backend xgrammar"


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature == 0 or sampling.top_k == 1 or sampling.top_p == 0


def role_refusals(
    first_role: EngineRole, library: Library, args: Any, info: EngineInfo
) -> dict[EngineRole, str]:
    """The roles that it cannot change to, and why. Its first role is never refused.

    `args` is `LLM.args`.
    """
    refusals: dict[EngineRole, str] = {"encode": "an encode worker has to be started as one"}
    if not (args.disable_overlap_scheduler or library.overlaps_context_only):
        refusals["prefill"] = (
            f"TensorRT-LLM {library.version} may refuse to prefill under the overlap scheduler; "
            "start the worker with disable_overlap_scheduler: true"
        )
    if first_role == "decode" and not info.prefills_whole_context:
        refusals["prefill"] = refusals["aggregated"] = (
            f"it could not compute prompts of over {info.max_num_tokens} tokens (max_num_tokens); "
            "start the worker with enable_chunked_prefill: true"
        )
    if getattr(args.cache_transceiver_config, "backend", None) is None:
        refusals["prefill"] = refusals["decode"] = (
            "TensorRT-LLM has no cache transceiver; start the worker with "
            "cache_transceiver_config: {backend: NIXL, kv_transfer_timeout_ms: 60000}"
        )
    refusals.pop(first_role, None)
    return refusals
