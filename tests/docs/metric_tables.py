"""Every series of a worker, from a scrape of one whose engine reports all that an engine can."""

from typing import get_args, get_origin, get_type_hints

from prometheus_client.parser import text_string_to_metric_families

from baton.contract import LoadSnapshot
from baton.settings.worker import Role
from tests.docs.markdown import codes, sections, table
from tests.support.public import worker_metrics_page


def metrics() -> str:
    full = {
        name: dict.fromkeys(get_args(get_args(hint)[0]), 1)
        for name, hint in get_type_hints(LoadSnapshot).items()
        if get_origin(hint) is dict
    }
    families = text_string_to_metric_families(worker_metrics_page(LoadSnapshot(**full)))
    rows = sorted(map(_row, families))
    return sections({"A worker's series": table(("Name", "Type", "Labels", "Meaning"), rows)})


def _row(family) -> tuple[str, ...]:
    labels = {}
    for sample in family.samples:
        for label, value in sample.labels.items():
            if label not in ("model", "le"):
                labels.setdefault(label, []).append(value)
    if "role" in labels:  # one scrape shows one role
        labels["role"] = get_args(Role)
    name = family.name + ("_total" if family.type == "counter" else "")
    listed = "; ".join(f"`{label}`: {codes(values)}" for label, values in labels.items())
    return f"`{name}`", family.type, listed, family.documentation
