"""Graphs and plans from text, with no file and no process."""

import textwrap
from pathlib import Path

from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch_plan import make_plan
from baton.graph.spec.loader import parse_graph

DECODE = "workers: {d: {role: decode}}\n"


def graph_of(text, environ=None, sets=()):
    """`model: m` is added at the end, so that the lines of `text` keep their numbers."""
    text = textwrap.dedent(text).lstrip("\n")
    return parse_graph(f"{text}\nmodel: m\n", Path("g.yaml"), environ or {}, sets)


def plan_of(text, environ=None, gpus="", **options):
    """`gpus` has a character for each GPU of this machine. None plans for no machine."""
    hardware = None if gpus is None else Hardware(8, tuple(gpus))
    return make_plan(graph_of(text, environ), hardware, environ or {}, **options)


def by_name(plan):
    return {launch.name: launch for launch in plan.launches}
