"""`--set path=value`."""

from typing import Any

from baton.errors import BatonError
from baton.graph.spec.variables import escape
from baton.settings.schema.flags import other_names
from baton.settings.schema.suggestions import suggestion
from baton.settings.schema.yaml_file import MAX_DEPTH, Section
from baton.settings.worker import WorkerSettings


def apply_override(top: Section, assignment: str) -> None:
    """The value is plain text. An empty one removes the key, unless that is in an `env`."""
    path, equals, value = assignment.partition("=")
    keys = path.split(".")
    if not equals or not all(keys):
        raise BatonError(f"--set {path}: expected PATH=VALUE, as in workers.decode.replicas=2")
    if len(keys) > MAX_DEPTH:
        raise BatonError(f"--set {path}: nested more than {MAX_DEPTH} levels deep")
    place, section, name = f"--set {path}", top, ""
    removes = not value and keys[-2:-1] != ["env"]
    for depth in range(len(keys)):
        key = _key(section, keys[depth])
        if depth == 1 and name in ("nodes", "workers") and section and key not in section:
            hint = suggestion(key, map(str, section))
            raise BatonError(f"{place}: the graph has no {key!r} under `{name}`{hint}")
        if depth == 3 and name == "args" and key == "trtllm":  # these flags have dots of their own
            key = ".".join(keys[depth:])
            break
        if depth == len(keys) - 1:
            break
        if section.get(key) is None:
            if removes:
                return
            section[key], section.places[key] = Section(place), place
        if not isinstance(section[key], Section):
            raise BatonError(f"{place}: {key} has no keys below it; set it as a whole")
        section, name = section[key], keys[depth]
    # A group's or a frontend's `node` and `nodes` say the same, so either one replaces both.
    is_placement = key in ("node", "nodes") and section is not top
    same = other_names(WorkerSettings, key, section) if name == "args" else []
    for replaced in ("node", "nodes") if is_placement else (key, *same):
        section.pop(replaced, None)
        section.spellings.pop(replaced, None)
    if not removes:
        section[key], section.places[key] = escape(value), place


def _key(section: Section, name: str) -> Any:
    """The file's own key, which is a number in `nodes: {1: ...}`."""
    return next((key for key in section if str(key) == name), name)
