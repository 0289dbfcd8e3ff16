import pytest

from tests.support.tiny_vision import VisionKit, save_tiny_vision_model


@pytest.fixture(scope="session")
def kit(tmp_path_factory):
    return VisionKit(save_tiny_vision_model(tmp_path_factory.mktemp("vision")))
