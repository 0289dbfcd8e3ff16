"""The baseline of `--peer`: closed-loop workloads through `transformers`, in padded batches."""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from baton.bench.jobs import BaselineJob, BaselineResult, ModelOptions, serve_job
from baton.bench.report.outcome import Outcome
from baton.bench.workloads.prompts import PromptGenerator, load_tokenizer
from baton.bench.workloads.workload import Workload
from baton.engines.builtin.executor.device import choose_device, choose_dtype
from baton.engines.builtin.models.checkpoint import DummyCheckpoint
from baton.runtime.hub import model_folder

_PAD_ID = 0


class _StepTimer:
    """A streamer. `generate` gives it the prompts, and then each step's tokens, on the CPU."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def load_model(model_options: ModelOptions) -> Any:
    """The weights that the built-in engine has with these options, dummy ones included."""
    is_dummy = model_options.load_format == "dummy"
    folder = model_folder(model_options.model, model_options.revision, weights=not is_dummy)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    device = choose_device(model_options.device)
    dtype = choose_dtype(model_options.dtype, str(config.dtype).removeprefix("torch."), device)
    loader: Any = transformers.AutoModelForCausalLM
    if is_dummy:
        with device, torch.no_grad():
            model = loader.from_config(config, dtype=dtype, trust_remote_code=False)
            checkpoint = DummyCheckpoint(device, dtype)
            for name, parameter in model.named_parameters():
                parameter.copy_(checkpoint.tensor(name, *parameter.shape))
    else:
        model = loader.from_pretrained(folder, dtype=dtype, trust_remote_code=False).to(device)
    # Greedy, with no end-of-text token and none of the checkpoint's penalties.
    model.generation_config = type(model.generation_config)(pad_token_id=_PAD_ID, do_sample=False)
    return model.eval()


def generate(model: Any, prompts: list[list[int]], steps: int) -> tuple[Any, list[float]]:
    """The new tokens, and the time at which each step ended."""
    width = max(map(len, prompts))
    ids = [[_PAD_ID] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    streamer = _StepTimer()
    with torch.inference_mode():
        output = model.generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=steps,
            streamer=streamer,
        )
    return output[:, width:], streamer.times[1:]


def batches(workload: Workload) -> Iterator[list[int]]:
    """Indices in order, `concurrency` at a time. A turn never joins the one that it follows."""
    batch: list[int] = []
    for index, request in enumerate(workload.requests):
        if len(batch) == workload.concurrency or request.after in batch:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def _run_workload(model: Any, generator: PromptGenerator, workload: Workload) -> Iterator[Outcome]:
    started = time.perf_counter()
    for batch in batches(workload):
        requests = [workload.requests[index] for index in batch]
        prompts = [generator.token_ids(request.prompt) for request in requests]
        sent = time.perf_counter() - started
        _, times = generate(model, prompts, max(request.output_tokens for request in requests))
        for index, request in zip(batch, requests, strict=True):
            # A batch runs until its longest answer ends. Tokens past a row's length are dropped.
            chunks = [(when - started, 1) for when in times[: request.output_tokens]]
            yield Outcome(
                index=index,
                due=sent,
                sent=sent,
                ended=chunks[-1][0],
                chunks=chunks,
                input_tokens=request.input_tokens,
                output_tokens=len(chunks),
            )


def _run_job(job: BaselineJob, emit: Callable[[object], None]) -> None:
    model = load_model(job.model_options)
    generator = PromptGenerator(
        job.prompt_seed, load_tokenizer(job.tokenizer) if job.tokenizer else None
    )
    for number, workload in enumerate(job.rounds):
        for outcome in _run_workload(model, generator, workload):
            emit(BaselineResult(number, outcome))


if __name__ == "__main__":
    sys.exit(serve_job(BaselineJob, _run_job))
