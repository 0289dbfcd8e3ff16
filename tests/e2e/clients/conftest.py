import pytest

from baton import LLM
from tests.support.graphs import SMOL
from tests.support.runpod_queue import running_worker


@pytest.fixture(scope="package")
def runpod_worker(tmp_path_factory):
    env = {"TRTLLM_MODEL": SMOL, "TRTLLM_MAX_SEQ_LEN": 4096, "MAX_CONCURRENCY": 4}
    with running_worker(tmp_path_factory.mktemp("runpod"), env) as worker:
        yield worker


@pytest.fixture(scope="package")
def smol_llm():
    with LLM(SMOL, device="cpu", num_kv_blocks=64) as llm:
        yield llm
