"""The runner, driven by hand with steps that the scheduler does not yet make."""

from baton.engines.builtin.core import ScheduledSequence, SchedulerOutput, SequenceGroup
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.executor.model_runner import ModelRunner
from tests.support.engines import request
from tests.support.paged import decoder_for, paged_logits, random_prompts
from tests.support.tiny_models import VOCAB_SIZE


def test_each_row_of_logits_that_a_step_asks_for_gives_a_token(tiny_model):
    model = decoder_for(tiny_model)
    prompts, wanted = random_prompts([9, 12, 7], VOCAB_SIZE), [3, 0, 1]
    runner = ModelRunner(model, KVCache(model.kv_cache_spec(16), 3, model.device))
    sequences = [SequenceGroup(request(prompt), 1).sequences[0] for prompt in prompts]
    step = SchedulerOutput(
        [
            ScheduledSequence(sequence.seq_id, sequence.token_ids, 0, [block], wanted[block])
            for block, sequence in enumerate(sequences)
        ]
    )
    output = runner.execute(step, {sequence.seq_id: sequence for sequence in sequences}).wait()
    for sequence, count, logits in zip(
        sequences, wanted, paged_logits(model, prompts), strict=True
    ):
        sampled = [token.token_id for token in output.get(sequence.seq_id, [])]
        assert sampled == logits[len(logits) - count :].argmax(dim=1).tolist()
