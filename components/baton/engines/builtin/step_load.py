"""The work in a step and in the queue behind it, as Dynamo's planner counts it."""

from itertools import chain

from baton.contract import StepLoad
from baton.engines.builtin.core.scheduler import Scheduler
from baton.engines.builtin.core.step import Step


def step_load(step: Step, scheduler: Scheduler) -> StepLoad:
    """Call it right after `step` was scheduled. Health checks are left out."""
    prefills, decodes = [], []
    for chunk in step.chunks:
        group = chunk.sequence.group
        if group.request.probe:
            continue
        # The tokens that a preempted sequence computes again are prefill too.
        if chunk.end - chunk.start > 1 or chunk.start < group.prompt_len:
            prefills.append(chunk)
        else:
            decodes.append(chunk)
    queued_prefills, queued_decodes = [], []
    for sequence in chain(scheduler.waiting, scheduler.transferring):
        length = len(sequence.token_ids)
        if sequence.group.request.probe:
            continue
        if length > sequence.group.prompt_len:
            queued_decodes.append(length)
        else:
            queued_prefills.append(length)
    return StepLoad(
        prefill_requests=len(prefills),
        prefill_tokens=sum(chunk.end - chunk.start for chunk in prefills),
        prefill_kv_tokens=sum(chunk.start for chunk in prefills),
        decode_requests=len(decodes),
        decode_kv_tokens=sum(chunk.start for chunk in decodes),
        queued_prefill_requests=len(queued_prefills),
        queued_prefill_tokens=sum(queued_prefills),
        queued_decode_requests=len(queued_decodes),
        queued_decode_kv_tokens=sum(queued_decodes),
    )
