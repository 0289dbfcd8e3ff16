"""What runs in TensorRT-LLM's own processes: here a thread, which tests may pause or kill."""

import json
import os
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

from ..executor import utils
from ..executor.rpc import RPCError
from .pool import Pool
from .release import LEGACY
from .sampler import GuideError, Sampler, extend_cache
from .transceiver import Transceiver

_DEFAULT_POOL_TOKENS = 65536
_STEP_SECONDS = 0.001
BYTES_PER_TOKEN = 64
# By model_type. They apply in the engine's processes, so `LLM.args` does not show them.
_MODEL_DEFAULTS = {"deepseek_v4": {"tokens_per_block": 128, "use_kv_cache_manager_v2": True}}


@dataclass(eq=False)
class Sequence:
    handle: object
    index: int
    kind: str
    streaming: bool
    salt: str | None
    rank: int
    processors: list
    images: bytes
    aborted: bool = False
    blocks: int = 0
    steps: int = 0
    sent: int = 0
    cached_tokens: int = 0
    cache: bytes | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float = 0
    transfer_deadline: float | None = None
    output: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)

    def __post_init__(self):
        self.prompt = list(self.handle.prompt_token_ids)
        self.params = self.handle.sampling_params
        self.handoff = self.handle.disaggregated_params


class Executor:
    def __init__(self, args, config):
        self.calls = []
        self.violations = []
        self.sequences = []
        self.stats = deque(maxlen=args.max_stats_len if args.enable_iter_perf_stats else 0)
        self.events = deque(maxlen=args.kv_cache_config.event_buffer_max_size)
        self.transfers_paused = False
        self.failing_calls = 0  # so many of the next calls for statistics miss their deadline
        self.failing_calls_consume = False  # as when only their answer is late
        self.stopped = False
        self._fatal_error = None
        self._args = args
        self._changed = threading.Condition()
        kv, transceiver = _with_model_defaults(args, config), args.cache_transceiver_config
        size = -(-(kv.max_tokens or _DEFAULT_POOL_TOKENS) // kv.tokens_per_block)
        context = args.max_seq_len or config["max_position_embeddings"]
        self._max_seq_len = min(context, size * kv.tokens_per_block)
        ranks = range(args.tensor_parallel_size) if args.enable_attention_dp else [None]
        self.pools = [
            Pool(size, kv, self._max_seq_len, rank, self.events, config["vocab_size"])
            for rank in ranks
        ]
        self._sampler = Sampler(args, config["vocab_size"])
        has_backend = transceiver is not None and transceiver.backend is not None
        self.transceiver = (
            Transceiver(transceiver, self.violate, self._changed.wait) if has_backend else None
        )
        threading.Thread(target=self._run, name="fake-trtllm", daemon=True).start()

    def violate(self, message):
        self.violations.append(message)
        if log := os.environ.get("FAKE_TRTLLM_VIOLATIONS"):
            with Path(log).open("a") as file:
                print(message, file=file)

    def kill(self, cause):
        with self._changed:
            self._fatal_error = getattr(utils, "EngineDeadError", RuntimeError)(cause)
            for sequence in self.sequences:
                sequence.handle._put(self._fatal_error)
            self.sequences.clear()

    def raise_if_down(self):
        if self._fatal_error is not None or self.stopped:
            raise self._fatal_error or RuntimeError("LLM is shutting down")

    def submit(self, handle, call, kind, processors, images):
        rank = getattr(call["scheduling_params"], "attention_dp_rank", None) or 0
        if not isinstance(processors, list):
            processors = [processors] if processors else []
        with self._changed:
            self.calls.append(call)
            _log_call(kind, call)
            self.sequences += [
                Sequence(
                    handle, i, kind, call["streaming"], call["cache_salt"], rank, processors, images
                )
                for i in range(handle.sampling_params.n)
            ]
            self._changed.notify()

    def abort(self, handle):
        with self._changed:
            for sequence in self.sequences:
                if sequence.handle is handle:
                    sequence.aborted = True
                    if sequence.kind == "generation_only" and not sequence.sent:
                        self.violate("a generation-only request was aborted before its output")

    def drain(self, buffer, timeout):
        if buffer is self.stats and self.failing_calls:
            self.failing_calls -= 1
            if self.failing_calls_consume:
                buffer.clear()
            raise RPCError("Request 'fetch_stats_wait_async' timed out")
        deadline = time.monotonic() + (timeout or 0)
        while not buffer and time.monotonic() < deadline:
            time.sleep(0.1)
        with self._changed:
            taken = json.dumps(list(buffer))
            buffer.clear()
        return json.loads(taken)

    def shutdown(self):
        with self._changed:
            self.stopped = True
            self._changed.notify()
            if self.transceiver is not None:
                self.transceiver.close()

    def _run(self):
        while not self.stopped and self._fatal_error is None:
            with self._changed:
                self._changed.wait_for(
                    lambda: self.stopped or self.sequences or getattr(self.transceiver, "held", 0)
                )
                try:
                    if not self.stopped:
                        self._iterate()
                except Exception as error:
                    self.kill(f"{type(error).__name__}: {error}")
            time.sleep(_STEP_SECONDS if any(s.cache for s in self.sequences) else 0.005)

    def _iterate(self):
        began = time.monotonic()
        for sequence in self.transceiver.finished_offers() if self.transceiver else ():
            self.pools[sequence.rank].used -= sequence.blocks
        batch = self.sequences[: self._args.max_batch_size]
        ranks = range(1 if LEGACY else len(self.pools))
        work = [self._batching_stats(batch, rank) for rank in ranks]
        for sequence in [s for s in self.sequences if s.aborted or s in batch]:
            assert self.transceiver or sequence.kind == "context_and_generation", "no transceiver"
            try:
                self._advance(sequence)
            except (utils.RequestError, GuideError) as error:
                self._retire(sequence)
                sequence.handle._put(utils.RequestError(str(error)))
        # Only a batch gives statistics, so blocks that an idle engine frees go unreported.
        for rank in ranks if batch else ():
            pool = self.pools[rank]
            kv = {"maxNumBlocks": pool.size, "tokensPerBlock": pool.block_size}
            kv |= {"usedNumBlocks": pool.used, "freeNumBlocks": pool.size - pool.used}
            stats = {
                "kvCacheStats": kv,
                "iterLatencyMS": (time.monotonic() - began) * 1000,
                "inflightBatchingStats": work[rank],
            }
            self.stats.append(stats | ({"attentionDpRank": rank} if rank else {}))

    def _batching_stats(self, batch, rank):
        own = [s for s in self.sequences if s.rank == rank]
        running = [s for s in own if s in batch and s.cache is not None]
        prompts = [s for s in running if not s.output]
        answers = [s for s in running if s.output]
        waiting = [s for s in own if s not in running]
        pulls = [s for s in waiting if s.kind == "generation_only"]
        queued = [s for s in waiting if s not in pulls]
        stats = {
            "numScheduledRequests": len(running),
            "numContextRequests": len(prompts),
            "numCtxTokens": sum(len(s.prompt) - s.cached_tokens for s in prompts),
            "numGenRequests": len(answers),
            "numPausedRequests": 0,
        }
        later_keys = {
            "numCtxKvTokens": sum(s.cached_tokens for s in prompts),
            "numGenKvTokens": sum(len(s.prompt) + len(s.output) - 1 for s in answers),
            "numQueuedContextRequests": len(queued),
            "numQueuedCtxTokens": sum(len(s.prompt) for s in queued),
            "numQueuedGenRequests": len(pulls),
            "numQueuedGenKvTokens": sum(len(s.prompt) for s in pulls),
            "numPausedKvTokens": 0,
        }
        return stats if LEGACY else stats | later_keys

    def _advance(self, sequence):
        if sequence.aborted:
            self._retire(sequence)
            self._respond(sequence, "cancelled")
        elif not sequence.blocks:
            self._admit(sequence)
        elif sequence.cache is None:
            self._receive(sequence)
        else:
            token_id, entry = self._sampler.sample(sequence)
            sequence.steps += 1
            self._append(sequence, token_id, entry)

    def _admit(self, sequence):
        pool, params, prompt = self.pools[sequence.rank], sequence.params, sequence.prompt
        sequence.max_tokens = min(params.max_tokens, self._max_seq_len - len(prompt))
        if sequence.max_tokens <= 0:
            raise utils.RequestError("`default_max_tokens` and `max_tokens` must be greater than 0")
        if (self._args.max_beam_width or 1) != 1:
            raise utils.RequestError("Request beam width 1 is not equal to max_beam_width")
        blocks = pool.blocks_for(len(prompt) + sequence.max_tokens)
        if pool.used + blocks > pool.size:
            return
        pool.used += blocks
        sequence.blocks = blocks
        sequence.admitted_at = time.monotonic()
        sequence.stream = self._sampler.stream_for(params)
        if sequence.kind == "generation_only":
            assert params.prompt_logprobs is None, "context_logits must not be None"
            sequence.cached_tokens = len(prompt)
            sequence.transfer_deadline = self.transceiver.deadline()
        else:
            sequence.cached_tokens = pool.cached_tokens(prompt, sequence.salt)
            sequence.cache = sequence.prompt_cache = extend_cache(sequence.images, prompt)
            pool.store(prompt, sequence.salt)

    def _receive(self, sequence):
        try:
            sequence.cache = None if self.transfers_paused else self.transceiver.receive(sequence)
        except TypeError as error:
            self.violate(str(error))
            raise utils.RequestError(str(error)) from None
        if sequence.cache is not None:
            entries = getattr(sequence.handoff, "first_gen_log_probs", None) or [None]
            wanted = sequence.params.logprobs is not None
            self._append(sequence, sequence.handoff.first_gen_tokens[0], wanted and entries[0])
        elif time.monotonic() > sequence.transfer_deadline:
            raise utils.RequestError("Error in kv cache transfer for generation requests")

    def _append(self, sequence, token_id, entry):
        params, handoff, stop_word, reason = sequence.params, None, None, None
        sequence.output.append(token_id)
        sequence.logprobs += [entry] if entry else []
        sequence.cache = extend_cache(sequence.cache, [token_id])
        if token_id == params.end_id and not params.ignore_eos:
            reason = "stop"
        elif len(sequence.output) >= sequence.max_tokens:  # this wins over a stop word
            reason = "length"
        elif token_id in (params.stop_token_ids or ()) and not params.ignore_eos:
            reason, stop_word = "stop", token_id
        if sequence.kind == "context_only" and reason == "length":
            reason = "not_finished" if token_id % 2 else reason
            handoff = self.transceiver.offer(sequence, entry)
            self.sequences.remove(sequence)
        elif reason:
            self._retire(sequence)
        length = len(sequence.output)
        # Most steps bring one token; some bring two, or none.
        due = length == 1 or (length % self._args.stream_interval == 0 and length % 7 != 0)
        if reason or (sequence.streaming and due):
            self._respond(sequence, reason, handoff, stop_word)
        if not reason and sequence.streaming and length % 5 == 0:
            self._respond(sequence, None)

    def _retire(self, sequence):
        self.sequences.remove(sequence)
        self.pools[sequence.rank].used -= sequence.blocks
        if sequence.output:
            self.pools[sequence.rank].store(sequence.prompt + sequence.output[:-1], sequence.salt)

    def _respond(self, sequence, reason, handoff=None, stop_word=None):
        pulled = len(sequence.prompt) if sequence.kind == "generation_only" else 0
        timing = SimpleNamespace(
            arrival_time=timedelta(seconds=sequence.arrived_at),
            first_scheduled_time=timedelta(seconds=sequence.admitted_at),
            kv_cache_transfer_start=timedelta(seconds=bool(pulled)),
            kv_cache_transfer_end=timedelta(seconds=bool(pulled), microseconds=pulled),
            kv_cache_size=pulled * BYTES_PER_TOKEN,
        )
        measured = sequence.params.return_perf_metrics
        response = SimpleNamespace(
            index=sequence.index,
            token_ids=sequence.output[sequence.sent :],
            logprobs=sequence.logprobs,
            prompt_logprobs=None if sequence.sent else self._sampler.prompt_logprobs(sequence),
            logprobs_must_match=LEGACY and bool(sequence.params.logprobs) and reason != "cancelled",
            finish_reason=reason,
            stop_word=stop_word,
            handoff=handoff,
            cached_tokens=sequence.cached_tokens,
            perf_metrics=SimpleNamespace(timing_metrics=timing) if measured else None,
        )
        sequence.sent, sequence.logprobs = len(sequence.output), []
        sequence.handle._put(response)


def _with_model_defaults(args, config):
    kv = args.kv_cache_config
    defaults = {} if LEGACY else _MODEL_DEFAULTS.get(config.get("model_type"), {})
    return kv.model_copy(update={k: v for k, v in defaults.items() if k not in kv.model_fields_set})


def _log_call(kind, call):
    """For a test in another process."""
    if log := os.environ.get("FAKE_TRTLLM_CALLS"):
        shown = {name: call.get(name) for name in ("priority", "trace_headers", "cache_salt")}
        with Path(log).open("a") as file:
            print(json.dumps(shown | {"kind": kind}), file=file)
