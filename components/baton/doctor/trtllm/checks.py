"""The checks of TensorRT-LLM in order, what each needs, and what to do when one fails."""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import psutil

from baton.doctor.devices import INSTALL_TRTLLM
from baton.doctor.findings import Finding, failure, note, ok, warning
from baton.doctor.memlock import check_memlock
from baton.doctor.trtllm.answer_checks import check_handoff, check_two_ranks, check_unsplit
from baton.doctor.trtllm.deployment import Deployment, GraphRecord, deployed
from baton.doctor.trtllm.graphs import Deadlines, two_rank_flag
from baton.doctor.trtllm.processes import MARK_VARIABLE, kill_marked
from baton.doctor.trtllm.shutdown_checks import check_draining, check_failover
from baton.doctor.trtllm.telemetry_checks import check_cancelling, check_kv_events, check_statistics
from baton.doctor.trtllm.waiting import CheckFailed, within
from baton.errors import BatonError
from baton.graph.plan.hardware import find_hardware
from baton.runtime.hub import model_folder
from baton.runtime.lifecycle import ERROR_PREFIX, in_thread
from baton.runtime.process import running_module
from baton.settings.engine_choice import Installation, probe

_DOWNLOADER = "baton.doctor.trtllm.download"


class Check(NamedTuple):
    needs: tuple[str, ...]  # the checks that must have passed
    fix: str


CHECKS = {
    "import": Check((), INSTALL_TRTLLM),
    "model": Check(("import",), "name a folder or a model of the Hub with --model"),
    "ranks": Check(
        ("model",),
        "see that `nvidia-smi` shows free memory and that `mpirun -n 1 hostname` works; under "
        "Open MPI 5, set PMIX_HOSTNAME to a short name or use the image of launch/Dockerfile; "
        "give a large model a longer --timeout",
    ),
    "unsplit": Check(
        ("ranks",), "see that this release supports the GPU and the model, or try another --model"
    ),
    "split": Check(
        ("unsplit",),
        "see that the GPU has room for two engines, and that TensorRT-LLM finds its NIXL and UCX "
        "libraries (LD_LIBRARY_PATH); try without any UCX_ and NIXL_ variables",
    ),
    "handoff": Check(
        ("split",),
        "run `baton doctor`, which tries NIXL alone; try without any UCX_ and NIXL_ variables, "
        "and with UCX_LOG_LEVEL=info for the cause",
    ),
    "kv-events": Check(
        ("split",),
        "leave kv_cache_config.enable_block_reuse on, or start the frontend with "
        "`--router-kv-events false`, so that it guesses the caches",
    ),
    "statistics": Check(
        ("split",),
        "leave enable_iter_perf_stats on, or report it; until then the metrics lack blocks and "
        "steps, and the router cannot see a full worker",
    ),
    "cancelling": Check(
        ("statistics",),
        "report it; until then have clients set max_tokens, since an abandoned answer runs on",
    ),
    "draining": Check(
        ("handoff",),
        "report it; until then stop a prefill worker only while it is idle, or its last prompts "
        "are computed again after the transfer timeout",
    ),
    "failover": Check(
        ("handoff",),
        "report it; until then give clients a timeout and a retry, and run a second decode worker",
    ),
    "two-ranks": Check(
        ("unsplit",),
        "see that both GPUs are free and /dev/shm has 1 GiB (`docker run --ipc host`); "
        "NCCL_DEBUG=INFO logs the cause, and NCCL_P2P_DISABLE=1 avoids a broken link",
    ),
}


class CheckRunner:
    def __init__(self, model: str, deadlines: Deadlines, show: Callable[[Finding], None]) -> None:
        self.model = model
        self.deadlines = deadlines
        self.findings: list[Finding] = []
        self.records: dict[str, GraphRecord] = {}  # by graph
        self.installation = Installation()
        self._show = show
        self._reference: list[str] = []  # the unsplit answers
        self._config: dict[str, Any] = {}
        self._blocked_by: dict[str, str] = {}  # for each check that did not pass, the one at fault

    async def run(self) -> None:
        await self.attempt("import", self._import)
        gpus = (await in_thread(find_hardware, os.environ)).gpus
        if "import" not in self._blocked_by:
            self._add(_check_gpus(len(gpus), self.installation.gpus))
        self._add(check_memlock())
        await self.attempt("model", self._fetch_model)
        await self._serve_unsplit()
        await self.serve_split()
        if len(gpus) > 1:
            await self.serve_on_two_ranks()
        else:
            self._add(note("two-ranks", "not tried, since it needs two GPUs"))

    async def _serve_unsplit(self) -> None:
        checks = {"unsplit": partial(check_unsplit, reference=self._reference)}
        await self._serve("ranks", "an engine's ranks", {"aggregated": {}}, checks)

    async def serve_split(self) -> None:
        checks: dict[str, Callable[[Deployment], Awaitable[Finding]]] = {
            "handoff": partial(check_handoff, reference=self._reference),
            "kv-events": check_kv_events,
            "statistics": check_statistics,
            "cancelling": check_cancelling,
            "draining": check_draining,
            "failover": check_failover,
        }
        groups: dict[str, dict[str, Any]] = {"prefill": {}, "decode": {}}
        await self._serve("split", "a prefill and a decode worker", groups, checks)

    async def serve_on_two_ranks(self) -> None:
        async def check() -> Finding:
            flag = two_rank_flag(self._config)
            async with self._deployed("two-ranks", {"aggregated": {flag: 2}}) as deployment:
                return await check_two_ranks(deployment, self._reference, flag)

        await self.attempt("two-ranks", check)

    async def attempt(self, topic: str, check: Callable[[], Awaitable[Finding]]) -> None:
        for needed in CHECKS[topic].needs:
            if cause := self._blocked_by.get(needed):
                self._blocked_by[topic] = cause
                self._add(note(topic, f"not tried, since `{cause}` failed"))
                return
        try:
            self._add(await check())
        except (BatonError, psutil.Error) as error:
            self._blocked_by[topic] = topic
            own_fix = error.fix if isinstance(error, CheckFailed) else None
            self._add(failure(topic, " ".join(str(error).split()), own_fix or CHECKS[topic].fix))

    async def _serve(
        self,
        topic: str,
        what: str,
        groups: Mapping[str, Mapping[str, Any]],
        checks: Mapping[str, Callable[[Deployment], Awaitable[Finding]]],
    ) -> None:
        """The start of the graph is the check `topic`, which all of `checks` need."""
        async with contextlib.AsyncExitStack() as stack:
            started: list[Deployment] = []

            async def start() -> Finding:
                began = time.monotonic()
                started.append(await stack.enter_async_context(self._deployed(topic, groups)))
                return ok(topic, f"{what} started in {time.monotonic() - began:.0f} s")

            await self.attempt(topic, start)
            for name, check in checks.items():  # `attempt` calls none if the start has failed
                await self.attempt(name, partial(check, *started))

    def _deployed(
        self, name: str, groups: Mapping[str, Mapping[str, Any]]
    ) -> contextlib.AbstractAsyncContextManager[Deployment]:
        return deployed(
            self.model, groups, self.deadlines, self.records.setdefault(name, GraphRecord())
        )

    async def _import(self) -> Finding:
        mark = secrets.token_hex(8)
        try:
            self.installation = await in_thread(probe, {**os.environ, MARK_VARIABLE: mark})
        finally:
            kill_marked(mark)
        if self.installation.problem:
            raise CheckFailed(f"TensorRT-LLM {self.installation.problem}")
        return ok("import", f"TensorRT-LLM {self.installation.version}")

    async def _fetch_model(self) -> Finding:
        lines: list[str] = []
        async with (
            running_module(_DOWNLOADER, [self.model], os.environ, lines.append) as child,
            within(self.deadlines.start, f"{self.model} was not downloaded"),
        ):
            if await child.wait():
                cause = await child.cause()
                said = (line for line in lines if line.startswith(ERROR_PREFIX))
                raise CheckFailed(next(said, f"the download {cause}").removeprefix(ERROR_PREFIX))
        path = await in_thread(model_folder, self.model) / "config.json"
        try:
            self._config = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise CheckFailed(f"{self.model} has no readable config.json ({error})") from None
        return ok("model", self.model)

    def _add(self, finding: Finding) -> None:
        self.findings.append(finding)
        self._show(finding)


def _check_gpus(listed: int, usable: int) -> Finding:
    """Never a failure: the engine's own start says best what it lacks."""
    if not usable:
        fix = "run `baton doctor` for the cause"
        return warning("gpus", "PyTorch sees no GPU, so the engine is unlikely to start", fix)
    if listed != usable:
        text = f"PyTorch sees {usable}, but `baton up` would hand out {listed}"
        return warning("gpus", text, "name the GPUs to use in CUDA_VISIBLE_DEVICES")
    return ok("gpus", "one, which two engines will share" if usable == 1 else f"{usable} to use")
