import contextlib

import pytest

from tests.support.networks import Network


@pytest.fixture(scope="module")
def network():
    with contextlib.closing(Network()) as network:
        yield network
