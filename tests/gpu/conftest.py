import pytest
import torch


@pytest.fixture(autouse=True, scope="package")
def _needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
