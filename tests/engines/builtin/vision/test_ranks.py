"""Only rank 0 has the vision tower, and the other ranks get its embeddings."""

import pytest

from baton.contract import ChildProcessClient
from tests.support.engines import answer, running
from tests.support.tiny_vision import VisionKit, picture, reference_answer, save_tiny_vision_model


@pytest.mark.slow
async def test_two_ranks_answer_as_transformers_does(tmp_path):
    kit, text, files = VisionKit(save_tiny_vision_model(tmp_path)), "a<image>b", [picture(1)]
    spec = kit.spec(tensor_parallel_size=2, max_num_tokens=32, max_batch_size=4)
    async with running(spec, ChildProcessClient) as engine:
        response = await answer(engine, kit.request(text, files, 12))
    assert response.choices[0].token_ids == reference_answer(kit.folder, text, files, 12)[1]
