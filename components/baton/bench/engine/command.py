"""Time the built-in engine alone, beside the device's floors."""

import argparse
import os
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from baton.bench.engine import results
from baton.bench.engine.flags import add_engine_flags, engine_settings, fill_defaults, largest_batch
from baton.bench.engine.timer import GREEDY, TOP_P, EngineTimer
from baton.bench.interruption import INTERRUPTED_STATUS, run_until_interrupted
from baton.bench.jobs import (
    BaselineJob,
    BaselineResult,
    ModelOptions,
    Roofline,
    RooflineJob,
    run_job,
)
from baton.bench.report.files import check_writable, cpu_threads, write_json
from baton.bench.shapes import write_shape
from baton.bench.workloads.synthetic import Fixed
from baton.bench.workloads.workload import MAX_TOKENS, Workload, closed_loop
from baton.contract import ChildProcessClient, EngineInfo, EngineSpec, StartError
from baton.errors import BatonError
from baton.runtime.lifecycle import ERROR_PREFIX

_FACTORY = "baton.engines.builtin.factory:create"
_SHARE_FACTORY = "baton.bench.engine.share:create"
_NO_ROOM = "the KV pool is too small"


class _EngineBench:
    """Prints each figure as it comes. Each part has the device to itself."""

    def __init__(self, arguments: argparse.Namespace, model: str) -> None:
        self._arguments = arguments
        self._model_options = ModelOptions.from_flags(arguments, model)
        self._workloads: list[Workload] = []  # one for each of the report's generations
        self.report = results.EngineReport(cpu_threads(), arguments.tensor_parallel_size)

    async def measure(self) -> None:
        await self._measure_engine()
        if not self._arguments.no_floors:
            await self._measure_roofline()
        if self._arguments.peer:
            await self._measure_baseline()

    async def _measure_engine(self) -> None:
        arguments = self._arguments
        os.environ["OMP_NUM_THREADS"] = str(self.report.threads)
        client = await self._start_engine()
        try:
            info = self.report.engine = client.info
            fill_defaults(arguments, "cuda" if info.device.startswith("cuda") else "cpu")
            name = arguments.shape or arguments.model
            _show(f"{name}, {info.layout.dtype}, {info.numerics_mode} numerics, {info.device}")
            if share := self.report.share:
                _show(
                    f"one rank's share of {arguments.tensor_parallel_size}, without collectives; "
                    f"its KV pool has {share.kv_pool_bytes / 1e9:.2f} GB"
                )
            timer = EngineTimer(client, arguments.tensor_parallel_size)
            await self._measure_decode(timer)
            await self._measure_prompt_steps(timer, info)
            await self._measure_prefill(timer)
            await self._measure_generation(timer)
        finally:
            await client.close()

    async def _start_engine(self) -> ChildProcessClient:
        # Each step is to have the size that it is measured for.
        limits = {"max_batch_size": largest_batch(self._arguments), "short_steps": False}
        options = msgspec.structs.asdict(self._model_options) | limits | {"handoff": False}
        if (size := self.report.tensor_parallel_size) == 1:
            return await ChildProcessClient.start(EngineSpec(_FACTORY, options))
        with tempfile.NamedTemporaryFile(prefix="baton-bench-") as file:
            both = {"engine": options | {"tensor_parallel_size": size}, "share_file": file.name}
            client = await ChildProcessClient.start(EngineSpec(_SHARE_FACTORY, both))
            self.report.share = msgspec.json.decode(file.read(), type=results.Share)
        return client

    async def _measure_decode(self, timer: EngineTimer) -> None:
        arguments = self._arguments
        samplings = {"greedy": GREEDY}
        if not arguments.greedy_only:
            samplings["top-p"] = TOP_P
        for context in arguments.context:
            for batch in arguments.batch:
                # One stream that does not fit is the engine's to refuse.
                if batch > 1 and timer.spare_tokens(batch, context, arguments.steps) < 0:
                    _show(f"no decode step at context {context}, batch {batch}: {_NO_ROOM}")
                    continue
                for name, sampling in samplings.items():
                    ms = await timer.decode_step_ms(batch, context, arguments.steps, sampling)
                    self.report.decode.append(results.DecodeStep(context, batch, name, ms))
                    _show(self.report.decode[-1].line())
        if not self.report.decode:
            raise BatonError(f"{_NO_ROOM} for every decode step; lower --batch or --context")

    async def _measure_prompt_steps(self, timer: EngineTimer, info: EngineInfo) -> None:
        context = min(self._arguments.context)
        for streams in sorted({0, info.max_batch_size // 4}):
            # Alone, a prompt may take several steps, which shows what attention costs.
            budget = info.max_num_tokens - streams if streams else MAX_TOKENS
            longest = min(budget, info.max_seq_len - 1, timer.spare_tokens(streams, context) - 1)
            lengths = {min(chunk, longest) for chunk in self._arguments.chunk}
            for tokens in sorted(length for length in lengths if length > 0):
                ms = await timer.prompt_step_ms(tokens, streams, context)
                self.report.prompt_steps.append(results.PromptStep(tokens, streams, context, ms))
                _show(self.report.prompt_steps[-1].line())

    async def _measure_prefill(self, timer: EngineTimer) -> None:
        low, high = sorted(self._arguments.prompt_tokens)
        rng = random.Random(1)
        lengths = [rng.randint(low, high) for _ in range(self._arguments.prompts)]
        for name, groups in (("at once", [lengths]), ("one by one", [[n] for n in lengths])):
            rate = await timer.prefill_rate(groups)
            self.report.prefill.append(results.Prefill(len(lengths), low, high, name, rate))
            _show(self.report.prefill[-1].line())

    async def _measure_generation(self, timer: EngineTimer) -> None:
        rounds = self._arguments.rounds
        for number, (batch, inputs, outputs) in enumerate(self._arguments.generate):
            requests = Fixed(requests=batch, input_tokens=inputs, output_tokens=outputs).sample(0)
            # Other tokens in each round, or the prefix cache would spare the engine its prefill.
            seeds = range(number * rounds, (number + 1) * rounds)
            seconds = [await timer.generate_seconds(requests, seed) for seed in seeds]
            total = sum(request.output_tokens for request in requests)
            self._workloads.append(closed_loop(requests, batch))
            generation = results.Generation(batch, inputs, outputs, total, seconds)
            self.report.generation.append(generation)
            _show(generation.line())

    async def _measure_roofline(self) -> None:
        report = self.report
        assert report.engine is not None

        def record(roofline: Roofline) -> None:
            report.floors = roofline
            _show("\n".join(results.roofline_lines(roofline, report)))

        batches = list(dict.fromkeys(step.batch for step in report.decode))
        sizes = report.engine.max_num_tokens, report.tensor_parallel_size
        job = RooflineJob(self._model_options, batches, *sizes)
        await run_job(job, Roofline, record, report.threads)
        if report.floors is None:
            _show("no floors: they are measured only for the dense native families")

    async def _measure_baseline(self) -> None:
        rounds = self._arguments.rounds
        workloads = [workload for workload in self._workloads for _ in range(rounds)]
        job = BaselineJob(self._model_options, workloads, prompt_seed=0)
        ends = [0.0] * len(job.rounds)

        def record(result: BaselineResult) -> None:
            ends[result.round] = max(ends[result.round], result.outcome.ended - result.outcome.sent)

        await run_job(job, BaselineResult, record, self.report.threads)
        for number, generation in enumerate(self.report.generation):
            generation.peer_seconds = ends[number * rounds : (number + 1) * rounds]
            _show(generation.baseline_line())


def _show(line: str) -> None:
    print(line, flush=True)


def run(arguments: argparse.Namespace) -> None:
    if arguments.peer and arguments.tensor_parallel_size > 1:
        raise BatonError("--peer runs the whole model, so it cannot go with --tensor-parallel-size")
    check_writable(arguments.json)
    with tempfile.TemporaryDirectory(prefix="baton-bench-") as folder:
        if arguments.shape:
            write_shape(arguments.shape, Path(folder))
        bench = _EngineBench(arguments, arguments.model or folder)
        finished = False
        try:
            finished = run_until_interrupted(bench.measure())
        finally:  # if a part fails, the figures of the earlier parts are still written
            if arguments.json and bench.report.decode:
                content = {"settings": engine_settings(arguments), "interrupted": not finished}
                content |= msgspec.structs.asdict(bench.report)
                kind = results.SHARE_FORMAT if bench.report.share else results.FORMAT
                write_json(arguments.json, kind, content)
    if not finished:
        raise SystemExit(INTERRUPTED_STATUS)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m baton.bench.engine", description=__doc__)
    add_engine_flags(parser)
    try:
        run(parser.parse_args(argv))
    except (StartError, BatonError) as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        return 1
    return 0
