"""`python -m tests.settings.test_docs` rewrites the generated part of docs/flags.md."""

from pathlib import Path

from baton.balance.settings import BalanceSettings
from baton.frontend.settings import FrontendSettings
from baton.gateways.settings import GatewaySettings
from baton.settings.engine_args.legacy_names import RENAMED, RETIRED, SWITCHES, TENSORRT_ONLY
from baton.settings.runtime import RuntimeSettings
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WorkerSettings
from tests.support.flag_reference import settings_tables, unsupported_table

DOCS = Path(__file__).parents[2] / "docs"
MARKER = "<!-- Generated from here on, by `python -m tests.settings.test_docs`. -->\n"


def flags_page():
    prose = (DOCS / "flags.md").read_text().partition(MARKER)[0]
    shared = settings_of(RuntimeSettings)
    sections = {
        "Worker": settings_tables(settings_of(WorkerSettings)[len(shared) :]),
        "Frontend": settings_tables(settings_of(FrontendSettings)[len(shared) :]),
        "Balancer": settings_tables(e for e in settings_of(BalanceSettings) if e not in shared),
        "Worker, frontend and balancer": settings_tables(shared),
        "Gateway": settings_tables(settings_of(GatewaySettings)),
        "Refused worker flags": unsupported_table(WorkerSettings.unsupported_flags),
    }
    return prose + MARKER + "".join(f"\n## {name}\n\n{text}" for name, text in sections.items())


def test_the_flag_reference_equals_the_code():
    page = (DOCS / "flags.md").read_text()
    assert page == flags_page(), "run `python -m tests.settings.test_docs`"


def test_the_migration_page_lists_every_older_name():
    page = (DOCS / "migrating.md").read_text()
    names = [*RENAMED, *SWITCHES, *RETIRED, *TENSORRT_ONLY]
    assert [name for name in names if f"`{name}`" not in page] == []


if __name__ == "__main__":
    (DOCS / "flags.md").write_text(flags_page())
