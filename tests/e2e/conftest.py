"""Graphs that the whole session shares. A test leaves them as it found them."""

import pytest

from tests.support.graphs import SMOL, running_graph, split, unsplit


@pytest.fixture(scope="session")
def split_graph(tmp_path_factory):
    with running_graph(tmp_path_factory.mktemp("split"), SMOL, split()) as graph:
        yield graph


@pytest.fixture(scope="session")
def unsplit_graph(tmp_path_factory):
    with running_graph(tmp_path_factory.mktemp("unsplit"), SMOL, unsplit()) as graph:
        yield graph


@pytest.fixture(scope="session")
def tiny_graph(tmp_path_factory, tiny_model):
    """A split graph for tests that need no sensible text."""
    with running_graph(tmp_path_factory.mktemp("tiny"), tiny_model, split()) as graph:
        yield graph
