"""Runs each kind of step once, so that no request pays for a compile or an allocation."""

from baton.arithmetic import ceil_div
from baton.contract import Request, Sampling, Stopping
from baton.contract.limits import MAX_CHOICES, MAX_LOGPROBS
from baton.engines.builtin.core import ScheduledSequence, SchedulerOutput, SequenceGroup
from baton.engines.builtin.executor.attention_plan import MIN_SPLIT_KEYS
from baton.engines.builtin.executor.cuda_graphs import MAX_GRAPH_TOKENS
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.executor.model_runner import ModelRunner
from baton.engines.builtin.executor.padding import padded_sizes
from baton.engines.builtin.executor.prompt_logprobs import MAX_SCORED_ROWS
from baton.engines.builtin.models.model import Model

_GREEDY = Sampling(temperature=0)
_FILTERED = Sampling(top_k=2, top_p=0.5, min_p=0.1, logprobs=1)
_PROCESSED = Sampling(
    top_p=0.5,
    logprobs=1,
    repetition_penalty=1.1,
    presence_penalty=1,
    allowed_token_ids=(0, 1),
    logit_bias=((0, 1.0),),
)
_BAD_WORDS = Sampling(banned_sequences=((0,),))
_SCORED = Sampling(temperature=0, prompt_logprobs=MAX_LOGPROBS)


def warm_up(model: Model, spec: KVCacheSpec, max_batch_size: int, max_num_tokens: int) -> None:
    """On a GPU the steps include the largest possible, which shows how much memory they take."""
    runner = ModelRunner(model, KVCache(spec, 1, model.device))
    max_len = model.config.max_model_len

    def run(
        lengths: list[int], sampling: Sampling, input_pending: bool = False, cached: int = 0
    ) -> None:
        step, sequences = SchedulerOutput(), {}
        for seq_id, length in enumerate(lengths):
            request = Request("warm-up", (0,) * (cached + length), sampling, Stopping(1))
            sequence = sequences[seq_id] = SequenceGroup(request, max_tokens=1).sequences[0]
            sequence.seq_id = seq_id  # a pending input comes from the last step's of the same id
            table = [0] * ceil_div(cached + length, spec.block_size)  # the results do not matter
            ids, scored_ids = [0] * length, sequence.group.scored_ids(0, length)
            step.sequences.append(
                ScheduledSequence(seq_id, ids, cached, table, 1, (), input_pending, scored_ids)
            )
        runner.execute(step, sequences).wait()

    if model.device.type == "cpu":
        # A decode and a prefill each take an attention kernel of their own.
        run([1, min(2, max_len)], _PROCESSED)
        return

    def run_prompts(num_tokens: int, sampling: Sampling = _GREEDY) -> None:
        run([min(max_len, left) for left in range(num_tokens, 0, -max_len)][::-1], sampling)

    # The largest steps come first, since an exact product then tries cuBLAS at all its sizes.
    max_rows = max_batch_size + MAX_CHOICES
    run([1] * max_rows, _GREEDY)
    run_prompts(max_num_tokens)
    # Other sizes take other kernels, and each is compiled or loaded when it is first used.
    for size in padded_sizes(min(max_num_tokens, MAX_GRAPH_TOKENS)):
        run_prompts(min(size, max_num_tokens))
    for size in range(MAX_GRAPH_TOKENS * 3 // 2, max_num_tokens, MAX_GRAPH_TOKENS // 2):
        run_prompts(size)
    # A short chunk of a long prompt takes kernels and memory of its own, on either stream.
    if max_len >= MIN_SPLIT_KEYS + 2:
        for lengths in ([2], [1, 2]):
            run(lengths, _GREEDY, cached=MIN_SPLIT_KEYS)
    for size in padded_sizes(max_rows):
        model.lm_head(model.finish(*model.new_states(size)))
    # A prompt is scored in pieces. These are a whole one, and the smallest.
    run_prompts(min(MAX_SCORED_ROWS + 2, max_num_tokens), _SCORED)
    for batch_size in (max_rows, 2, 1):
        run([1] * batch_size, _GREEDY)
        for sampling in (_PROCESSED, _FILTERED, _BAD_WORDS, _GREEDY):
            run([1] * batch_size, sampling, input_pending=True)
