"""Fixtures for every part of the suite. Running graphs are in e2e/conftest.py."""

import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small random Llama, for tests in which the text does not matter."""
    from tests.support.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))
