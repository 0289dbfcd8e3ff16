"""The planner subclasses the engine's scheduler and pool, which a linter cannot hold to account."""

import re
from pathlib import Path

from baton import planner
from baton.engines.builtin import core


def source_of(package):
    return "".join(path.read_text() for path in Path(package.__file__).parent.rglob("*.py"))


def test_the_planner_uses_only_the_public_interface_of_the_core():
    assert set(re.findall(r"baton\.engines[\w.]*", source_of(planner))) == {core.__name__}
    subclasses = Path(planner.__file__).with_name("fast_forward.py").read_text()
    assert subclasses.count("(Scheduler)") == source_of(planner).count("(Scheduler)") == 1
    assert subclasses.count("(BlockPool)") == source_of(planner).count("(BlockPool)") == 1
    private = r"(?:\.|def )(_[a-z]\w*)"
    assert not set(re.findall(private, subclasses)) & set(re.findall(private, source_of(core)))
