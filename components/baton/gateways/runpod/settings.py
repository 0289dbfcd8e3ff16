"""Every setting of `python -m baton.gateways.runpod`."""

from dataclasses import dataclass
from typing import Literal

from baton.settings.schema.setting import setting


@dataclass(frozen=True, kw_only=True)
class RunpodSettings:
    """Serve TRTLLM_MODEL, or a graph, as a RunPod serverless worker.

    The `runpod` package's own flags work too, such as --test_input and --rp_serve_api.
    """

    graph: str | None = setting(
        None,
        "A graph file, or a shipped graph's name. By default one worker serves `TRTLLM_MODEL`.",
        env=("BATON_GRAPH",),
        metavar="GRAPH",
    )
    max_concurrency: int = setting(
        30, "How many jobs run at once.", env=("MAX_CONCURRENCY",), minimum=1
    )
    plain_reply: Literal["openai", "tokens"] = setting(
        "openai",
        "The shape of the reply to a `prompt` or `messages` job.",
        env=("BATON_RUNPOD_PLAIN_REPLY",),
    )
    wait_seconds: float = setting(
        300.0,
        "How long a job waits while the graph restarts a process or has no room.",
        env=("BATON_RUNPOD_WAIT_SECONDS",),
        minimum=0,
    )
