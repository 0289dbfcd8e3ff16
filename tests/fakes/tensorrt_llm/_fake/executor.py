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
from .pool import Pool
from .release import LEGACY
from .sampler import GuideError, Sampler, extend_cache
from .transceiver import Transceiver

_DEFAULT_POOL_TOKENS = 16384
_STEP_SECONDS = 0.001
BYTES_PER_TOKEN = 64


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
        self.stopped = False
        self._fatal_error = None
        self._args = args
        self._changed = threading.Condition()
        kv, transceiver = args.kv_cache_config, args.cache_transceiver_config
        size = -(-(kv.max_tokens or _DEFAULT_POOL_TOKENS) // kv.tokens_per_block)
        context = args.max_seq_len or config["max_position_embeddings"]
        self._max_seq_len = min(context, size * kv.tokens_per_block)
        ranks = range(args.tensor_parallel_size) if args.enable_attention_dp else [None]
        self.pools = [Pool(size, kv, self._max_seq_len, rank, self.events) for rank in ranks]
        self._sampler = Sampler(args, config["vocab_size"])
        has_backend = transceiver is not None and transceiver.backend is not None
        self.transceiver = Transceiver(transceiver, self.violate) if has_backend else None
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
        before = [pool.used for pool in self.pools]
        for sequence in self.transceiver.finished_offers() if self.transceiver else ():
            self.pools[sequence.rank].used -= sequence.blocks
        batch = self.sequences[: self._args.max_batch_size]
        for sequence in [s for s in self.sequences if s.aborted or s in batch]:
            assert self.transceiver or sequence.kind == "context_and_generation", "no transceiver"
            try:
                self._advance(sequence)
            except (utils.RequestError, GuideError) as error:
                self._retire(sequence)
                sequence.handle._put(utils.RequestError(str(error)))
        if batch or before != [pool.used for pool in self.pools]:
            for rank, pool in enumerate(self.pools[:1] if LEGACY else self.pools):
                kv = {"maxNumBlocks": pool.size, "tokensPerBlock": pool.block_size}
                kv |= {"usedNumBlocks": pool.used, "freeNumBlocks": pool.size - pool.used}
                size = sum(sequence.rank == rank for sequence in batch)
                stats = {
                    "kvCacheStats": kv,
                    "iterLatencyMS": (time.monotonic() - began) * 1000,
                    "inflightBatchingStats": {"numScheduledRequests": size, "numPausedRequests": 0},
                }
                self.stats.append(stats | ({"attentionDpRank": rank} if rank else {}))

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
            logprobs_must_match=LEGACY and bool(sequence.params.logprobs) and reason != "cancelled",
            finish_reason=reason,
            stop_word=stop_word,
            handoff=handoff,
            cached_tokens=sequence.cached_tokens,
            perf_metrics=SimpleNamespace(timing_metrics=timing) if measured else None,
        )
        sequence.sent, sequence.logprobs = len(sequence.output), []
        sequence.handle._put(response)
