"""`python -m tests.docs.generate` rewrites what follows the marker in docs/reference's pages."""

from baton.balance.settings import BalanceSettings
from baton.frontend.settings import FrontendSettings
from baton.gateways.runpod.settings import RunpodSettings
from baton.gateways.settings import GatewaySettings
from baton.settings.engine_args.legacy_names import RENAMED, RETIRED, SWITCHES, TENSORRT_ONLY
from baton.settings.runtime import RuntimeSettings
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WorkerSettings
from tests.docs.command_tables import commands
from tests.docs.flag_tables import settings_table, settings_tables, unsupported_table
from tests.docs.graph_tables import graph_keys
from tests.docs.markdown import codes, sections, table
from tests.docs.metric_tables import metrics
from tests.docs.python_tables import python_api
from tests.support.processes import ROOT

REFERENCE = ROOT / "docs" / "reference"
MARKER = "<!-- Generated from here on, by `python -m tests.docs.generate`. -->\n"


def flags() -> str:
    shared = settings_of(RuntimeSettings)
    return sections(
        {
            "Worker": settings_tables(settings_of(WorkerSettings)[len(shared) :]),
            "Frontend": settings_tables(settings_of(FrontendSettings)[len(shared) :]),
            "Balancer": settings_tables(e for e in settings_of(BalanceSettings) if e not in shared),
            "Worker, frontend and balancer": settings_tables(shared),
            "Gateway": settings_tables(settings_of(GatewaySettings)),
            "RunPod worker": settings_table(settings_of(RunpodSettings)),
            "Refused worker flags": unsupported_table(WorkerSettings.unsupported_flags),
        }
    )


def older_engine_keys() -> str:
    rows = [(f"`{old}`", f"It becomes `{new}`.") for old, new in RENAMED.items()]
    rows += [
        (f"`{old}`", f"It {'inverts to' if on is False else 'switches'} `{new}`.")
        for old, (new, on, _) in SWITCHES.items()
    ]
    rows += [
        (codes(RETIRED), "What is not translated above is left out."),
        (codes(TENSORRT_ONLY), "They are refused, since Baton runs the PyTorch backend."),
    ]
    return sections({"Older keys": table(("Key", "Today"), rows)})


PAGES = {
    "commands.md": commands,
    "engine-files.md": older_engine_keys,
    "flags.md": flags,
    "graph.md": graph_keys,
    "metrics.md": metrics,
    "python.md": python_api,
}


def page(name: str) -> str:
    written = (REFERENCE / name).read_text().partition(MARKER)[0]
    return written + MARKER + PAGES[name]()


if __name__ == "__main__":
    for name in PAGES:
        (REFERENCE / name).write_text(page(name))
