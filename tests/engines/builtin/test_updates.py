"""Updates below the Python API: every kind of layer, the GPU's backend, and the engine's part."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from baton.contract import Layout
from baton.engines.builtin.layers.triton_backend import TritonBackend
from baton.engines.builtin.models.loader import load_model
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.ranks.group import RankGroup
from baton.engines.builtin.updates.staging import tensors_in
from baton.engines.builtin.updates.updater import WeightUpdater, update_refusal
from tests.support.engines import BuiltinKit, answer, outcome, request, running, ticket_for
from tests.support.paged import paged_logits
from tests.support.tiny_families import FALLBACK, NATIVE
from tests.support.tiny_models import edit_weights
from tests.support.updates import PROMPT, save_pair, trainer

QUICK = ("gpt_oss", "granitemoe", "olmo2", "gpt2")
FP8_CHECKPOINTS = Path(__file__).with_name("fp8_checkpoints")


def loaded(folder, backend=None, **options):
    options = BuiltinOptions(str(folder), device="cpu", **options)
    model = load_model(options, backend)
    return model, WeightUpdater(options, model)


def update(model, updater, folder):
    return updater.update(str(folder), Layout("builtin", model.fingerprint, "float32", 16))


def logits(model):
    with torch.inference_mode():
        return paged_logits(model, [PROMPT[:5]])[0]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in NATIVE | FALLBACK
    ],
)
def test_a_state_dict_reaches_every_tensor_of_the_family(tmp_path, name):
    old, new = save_pair(tmp_path, name)
    tensors = {key: each.contiguous().clone() for key, each in trainer(new).state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model, updater = loaded(old)
    assert update(model, updater, tmp_path).refusal is None
    assert torch.equal(logits(model), logits(loaded(new)[0]))


def test_the_layers_of_a_gpu_keep_their_addresses(tmp_path):
    old, new = save_pair(tmp_path, "mixtral")
    options = {"backend": TritonBackend(exact=True), "quantization": "fp8"}
    (model, updater), (fresh, _) = loaded(old, **options), loaded(new, **options)
    addresses = [each.data_ptr() for _, each in tensors_in(model)]
    assert update(model, updater, new).layout.model == fresh.fingerprint
    assert [each.data_ptr() for _, each in tensors_in(model)] == addresses
    rows = torch.randn(1, 96)
    assert torch.equal(model.layers[1].mlp(rows), fresh.layers[1].mlp(rows))
    assert torch.equal(model.lm_head(rows), fresh.lm_head(rows))


def test_an_fp8_checkpoint_takes_another_of_its_kind(tmp_path):
    old = FP8_CHECKPOINTS / "modelopt-static"
    new = shutil.copytree(old, tmp_path / "new")
    edit_weights(new, lambda tensors: [tensors[n].mul_(2) for n in tensors if "_scale" in n])
    model, updater = loaded(old, kv_cache_dtype="fp8")
    before = logits(model)
    assert update(model, updater, new).refusal is None
    assert torch.equal(logits(model), logits(loaded(new, kv_cache_dtype="fp8")[0]))
    assert not torch.equal(logits(model), before)


def test_a_value_that_overflows_the_models_type_is_refused(tmp_path):
    old, new = save_pair(tmp_path, "llama")
    edit_weights(new, lambda tensors: tensors["model.norm.weight"].fill_(3.4e38))
    refusal = update(*loaded(old, dtype="bfloat16"), new).refusal
    assert refusal == "model.norm.weight has values that are infinite in torch.bfloat16"


def test_no_rank_changes_if_another_has_a_problem(tmp_path):
    class OtherRankFails(RankGroup):
        def gather(self, tensor):
            theirs = torch.zeros_like(tensor)
            theirs[:7] = torch.tensor([*b"no room"])
            return torch.stack([tensor, theirs])

    old, new = save_pair(tmp_path, "llama")
    options = BuiltinOptions(old, device="cpu", tensor_parallel_size=2)
    model = load_model(options, ranks=OtherRankFails(0, 2))
    before = model.embed_tokens.weight.clone()
    assert update(model, WeightUpdater(options, model), new).refusal == "no room"
    assert torch.equal(model.embed_tokens.weight, before)


async def test_an_open_request_refuses_an_update_and_an_aborted_one_does_not(tmp_path):
    old, new = save_pair(tmp_path, "llama")
    async with running(BuiltinKit(new).spec()) as fresh:
        expected, layout = outcome(await answer(fresh, request(PROMPT))), fresh.info.layout
    async with running(BuiltinKit(old, overlap=True).spec()) as client:
        stream = client.submit(request(PROMPT, 1900))
        await anext(stream)
        assert "a request is open" in (await client.update_weights(new)).refusal
        stream.abort()
        assert (await client.update_weights(new)).refusal is None
        response = await answer(client, request(PROMPT))
        assert (outcome(response), response.cached_tokens) == (expected, 0)
        assert (await ticket_for(client, request(PROMPT))).layout == client.info.layout == layout
    assert "shut down" in (await client.update_weights(new)).refusal


def test_an_engine_with_peers_or_a_tower_takes_no_update():
    assert "transfers KV cache" in update_refusal(BuiltinOptions("model"))
    assert "vision tower" in update_refusal(BuiltinOptions("model", handoff=False, multimodal=True))
