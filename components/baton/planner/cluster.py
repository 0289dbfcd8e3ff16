"""One layout under one workload: arrivals, routing, handoffs and the balancer's moves."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from baton.balance.policy import Move, PolicyState, decide
from baton.balance.window import ROLES, MetricsWindow, Role
from baton.bench.workloads.pacer import Pacer
from baton.bench.workloads.prompts import PromptGenerator
from baton.contract import Phase, Request, Sampling
from baton.engines.builtin.core import SequenceGroup
from baton.planner.clock import Clock
from baton.planner.router import Router
from baton.planner.scenario import ClusterLayout, Scenario
from baton.planner.simulated_request import SimulatedRequest
from baton.planner.worker import Assignment, SimulatedWorker

_LONG_GAP_SECONDS = 600
_TICKET_SECONDS = 0.003  # from prefill through the frontend to decode
# Between a client and an idle engine, through the frontend and the worker, on an H200's host.
_WAY_IN_SECONDS, _WAY_BACK_SECONDS = 0.0023, 0.0012
_SAMPLING = Sampling(temperature=0, seed=0)


class RecordedMove(NamedTuple):
    seconds: float
    move: Move
    prefill: int  # workers, after it


class Cluster:
    def __init__(self, scenario: Scenario, layout: ClusterLayout) -> None:
        self.done: list[SimulatedRequest] = []
        self.moves: list[RecordedMove] = []
        self._scenario = scenario
        self._specs = scenario.workload.requests
        self._kind = layout.kind
        self._clock = clock = Clock()
        sizes = [layout.prefill_size] * layout.prefill + [layout.decode_size] * layout.decode
        self.workers = [
            SimulatedWorker(f"worker-{number}", size, scenario, layout, clock)
            for number, size in enumerate(sizes)
        ]
        caching, split = scenario.prefix_caching, layout.kind != "unsplit"
        self._routers: dict[Role, Router] = {
            "prefill": Router(self.workers[: layout.prefill], credits_cache=caching),
            "decode": Router(self.workers[layout.prefill :], credits_cache=caching and not split),
        }
        self._prompt_generator = PromptGenerator(0)
        self._pacer = Pacer(scenario.workload)

    def run(self) -> None:
        self._schedule(self._pacer.arrivals)
        if self._kind == "balancer":
            self._balance(MetricsWindow(self._scenario.rules.window_seconds), PolicyState())
        self._clock.run()

    def _schedule(self, arrivals: list[tuple[float, int]]) -> None:
        for arrival, index in arrivals:
            self._clock.at(arrival, self._arrive, index)
        for index in self._pacer.fill_slots():
            self._clock.at(self._clock.now, self._arrive, index)

    def _arrive(self, index: int) -> None:
        request = SimulatedRequest(index, self._specs[index], self._clock.now)
        self._clock.at(request.due + _WAY_IN_SECONDS, self._route, request)

    def _route(self, request: SimulatedRequest) -> None:
        spec = request.spec
        if self._scenario.prefix_caching:
            prompt = tuple(self._prompt_generator.token_ids(spec.prompt))
        else:
            prompt = (0,) * spec.input_tokens
        if self._kind == "unsplit":
            self._send_unsplit(request, _sequence_group(request, prompt, "full"))
        else:
            self._send_prefill(request, _sequence_group(request, prompt, "prefill"))

    def _send_unsplit(self, request: SimulatedRequest, group: SequenceGroup) -> None:
        router = self._routers["decode"]
        worker, uncached_blocks = router.choose(group)
        router.add_load(worker, prompt=uncached_blocks)
        prompt_done = partial(router.add_load, worker, prompt=-uncached_blocks)
        self._decode_on(worker, request, group, prompt_done)

    def _send_prefill(self, request: SimulatedRequest, group: SequenceGroup) -> None:
        router = self._routers["prefill"]
        worker, uncached_blocks = router.choose(group)
        router.add_load(worker, prompt=uncached_blocks, requests=1)

        def hand_over(blocks: list[int]) -> None:
            due = self._clock.now + _TICKET_SECONDS
            self._clock.at(due, self._send_ticket, request, group.request.prompt, worker, blocks)

        prompt_done = partial(router.add_load, worker, prompt=-uncached_blocks, requests=-1)
        worker.submit(Assignment(request, group, prompt_done, hand_over))

    def _send_ticket(
        self,
        request: SimulatedRequest,
        prompt: tuple[int, ...],
        source: SimulatedWorker,
        blocks: list[int],
    ) -> None:
        request.receive(self._clock.now)
        if request.spec.output_tokens == 1:
            source.end_lease(blocks)
            self._finish(request)
            return
        group = _sequence_group(request, prompt, "decode")
        worker, _ = self._routers["decode"].choose(group)
        self._decode_on(worker, request, group, partial(source.end_lease, blocks))

    def _decode_on(
        self,
        worker: SimulatedWorker,
        request: SimulatedRequest,
        group: SequenceGroup,
        prompt_done: Callable[[], None],
    ) -> None:
        router, held = self._routers["decode"], worker.pool.blocks_for(group.prompt_len)

        def ended(_: list[int]) -> None:
            router.add_load(worker, held=-held, requests=-1)
            self._finish(request)

        router.add_load(worker, held=held, requests=1)
        worker.submit(Assignment(request, group, prompt_done, ended))

    def _finish(self, request: SimulatedRequest) -> None:
        request.first_at += _WAY_BACK_SECONDS
        request.last_at += _WAY_BACK_SECONDS
        self._clock.at(request.last_at, self._deliver, request)

    def _deliver(self, request: SimulatedRequest) -> None:
        self.done.append(request)
        self._schedule(self._pacer.finish(request.index, self._clock.now))

    def _balance(self, window: MetricsWindow, state: PolicyState) -> None:
        now, rules = self._clock.now, self._scenario.rules
        snapshots = [
            worker.snapshot(role) for role in ROLES for worker in self._routers[role].workers
        ]
        state, move = decide(rules, window.add(now, snapshots), state, now)
        if isinstance(move, Move):
            worker = next(worker for worker in self.workers if worker.name == move.worker)
            self._routers["decode" if move.role == "prefill" else "prefill"].workers.remove(worker)
            self._routers[move.role].workers.append(worker)
            self.moves.append(RecordedMove(now, move, len(self._routers["prefill"].workers)))
        if self._clock.has_events:
            # A trace may have days between two requests. Skip the idle part of such a gap.
            due = max(now + rules.interval_seconds, self._clock.next_time - _LONG_GAP_SECONDS)
            self._clock.at(due, self._balance, window, state)


def _sequence_group(
    request: SimulatedRequest, prompt: tuple[int, ...], phase: Phase
) -> SequenceGroup:
    return SequenceGroup(Request("", prompt, _SAMPLING, phase=phase), request.spec.output_tokens)
