"""The lists in tests/public, and the private parts of Baton through which its tests check them."""

from pathlib import Path

from baton.balance.settings import BalanceSettings
from baton.frontend.settings import FrontendSettings
from baton.gateways.runpod.settings import RunpodSettings
from baton.gateways.settings import GatewaySettings
from baton.graph.plan.launch_plan import make_plan
from baton.graph.spec.loader import read_graph
from baton.settings.schema.flags import parse
from baton.settings.worker import WorkerSettings
from baton.worker.metrics.prometheus import WorkerMetrics
from tests.support.scripted_client import ScriptedClient

PUBLIC = Path(__file__).parents[1] / "public"

# Each module's settings, and the flags without which some of the others are refused.
_SETTINGS = {
    "worker": (WorkerSettings, []),
    "baton.frontend": (FrontendSettings, []),
    "baton.balance": (BalanceSettings, ["--ttft=9s", "--itl=9s"]),
    "baton.gateways": (GatewaySettings, ["--tls-cert-path=a", "--tls-key-path=b"]),
    "baton.gateways.runpod": (RunpodSettings, []),
}


def listed(name):
    """The lines of a list, without its comments and empty lines."""
    lines = (PUBLIC / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def module_settings(module, flags=(), environ=None):
    """What `python -m module` makes of these flags and variables."""
    settings_class, needed = _SETTINGS[module]
    return parse(settings_class, [*needed, *flags], environ or {})


def open_graph(path):
    return read_graph(path, {})


def graph_commands(path, environ):
    """The module and flags of each of a graph's processes, by name."""
    plan = make_plan(read_graph(path, environ), None, environ)
    return {launch.name: [launch.module, *launch.argv] for launch in plan.launches}


def worker_metrics_page(load):
    """What a decode worker serves once its engine has reported this load."""
    client = ScriptedClient()
    metrics = WorkerMetrics(client, "model")
    metrics.show_role("decode")
    client.emit(load=load)
    return metrics.render()
