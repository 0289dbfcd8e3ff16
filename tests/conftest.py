"""Fixtures for every part of the suite. Running graphs are in e2e/conftest.py."""

import pytest

_LASTING_GRAPHS = {
    *("split_graph", "unsplit_graph", "split_parrot", "unsplit_parrot", "router_graph"),
    *("runpod_worker", "smol_llm"),
}


def pytest_collection_modifyitems(items):
    """Modules that share these graphs go last: even idle, they slow every other test's starts."""
    sharing = {item.path for item in items if _LASTING_GRAPHS.intersection(item.fixturenames)}
    items.sort(key=lambda item: item.path in sharing)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small random Llama, for tests in which the text does not matter."""
    from tests.support.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))
