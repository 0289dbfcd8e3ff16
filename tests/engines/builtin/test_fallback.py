"""Models that run on their code in `transformers`, and those that cannot."""

import logging

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gemma.modeling_gemma import GemmaMLP

from baton.contract import InProcessClient, StartError
from baton.engines.builtin.models.registry import read_config
from tests.support import exactness
from tests.support.engines import BuiltinKit, answer, outcome, request, running, split_answer
from tests.support.paged import decoder_for, paged_logits, random_prompts
from tests.support.tiny_families import (
    FALLBACK,
    LONGROPE,
    error_against_transformers,
    save_named_model,
)
from tests.support.tiny_models import VOCAB_SIZE, edit_config, edit_weights, save_tiny_model

TOLERANCE = 1e-5


@pytest.mark.parametrize("name", FALLBACK)
def test_logits_equal_those_of_transformers(tmp_path, caplog, name):
    caplog.set_level(logging.INFO, "baton")
    assert error_against_transformers(save_named_model(tmp_path, name)) < TOLERANCE
    assert "The model runs on its code in transformers, as " in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", FALLBACK)
async def test_a_split_answer_is_that_of_transformers_cold_and_warm(tmp_path, name):
    from transformers import AutoModelForCausalLM

    folder, (prompt,) = save_named_model(tmp_path, name), random_prompts([70], VOCAB_SIZE)
    reference, token_ids = AutoModelForCausalLM.from_pretrained(folder), list(prompt)
    with torch.no_grad():
        for _ in range(6):
            token_ids.append(int(reference(torch.tensor([token_ids])).logits[0, -1].argmax()))
    kit = BuiltinKit(folder)
    async with running(kit.spec("prefill")) as prefill, running(kit.spec("decode")) as decode:
        for _ in range(2):
            [(tokens, _)] = outcome(await split_answer(prefill, decode, request(prompt, 6)))
            assert list(tokens) == token_ids[70:]
        assert prefill.load.prompt_tokens["cached"] == 64
        assert decode.load.prompt_tokens["computed"] == 0


def test_frequencies_that_change_with_the_length_are_fixed(tmp_path):
    folder = save_named_model(tmp_path, "phi3", **LONGROPE, hidden_act="gelu")
    assert error_against_transformers(folder, (1, 17, 64), max_seq_len=64) < TOLERANCE
    assert error_against_transformers(folder, (65, 150)) < TOLERANCE


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks(tmp_path, name):
    folder = save_named_model(tmp_path, name, hidden_act="gelu", hidden_activation="gelu")
    assert not decoder_for(folder).config.is_native
    assert error_against_transformers(folder) < TOLERANCE


def test_a_native_family_can_be_asked_to_take_this_path(tmp_path):
    folder = save_tiny_model(tmp_path)
    assert not decoder_for(folder, model_impl="transformers").config.is_native
    assert error_against_transformers(folder, model_impl="transformers") < TOLERANCE


def test_the_fingerprint_follows_the_weights_and_the_config(tmp_path):
    folder = save_named_model(tmp_path, "phi")
    prints = [decoder_for(folder).fingerprint, decoder_for(folder, load_format="dummy").fingerprint]
    edit_config(folder, transformers_version="9.9")
    assert decoder_for(folder, max_seq_len=99).fingerprint == prints[0]
    assert decoder_for(folder, load_format="dummy").fingerprint == prints[1]
    edit_config(folder, layer_norm_eps=0.01)
    prints.append(decoder_for(folder).fingerprint)
    edit_weights(folder, lambda tensors: tensors["model.layers.1.mlp.fc1.weight"].mul_(1.01))
    assert len({*prints, decoder_for(folder).fingerprint}) == 4


class TestNumerics:
    async def test_it_is_exact_where_the_check_shows_it(self, tmp_path):
        kit = BuiltinKit(save_named_model(tmp_path, "starcoder2", hidden_act="relu"))
        async with running(kit.spec(numerics="exact")) as engine:
            assert engine.info.numerics.exact and engine.info.numerics.transformers
        requests = exactness.draw_requests(0, lengths=(2, 40, 130))
        expected = await exactness.alone(kit, requests)
        assert await exactness.crowded(kit, requests, 0) == [expected, expected]

    async def refuses_exact(self, folder, words):
        kit = BuiltinKit(folder)
        async with running(kit.spec()) as engine:
            assert not engine.info.numerics.exact
            assert outcome(await answer(engine, request([5, 6, 7], 2)))
        with pytest.raises(StartError, match=f"--numerics exact: .*{words}"):
            await InProcessClient.start(kit.spec(numerics="exact"))

    async def test_not_if_its_bits_follow_the_batch(self, tmp_path, monkeypatch):
        forward = GemmaMLP.forward
        monkeypatch.setattr(GemmaMLP, "forward", lambda mlp, x: forward(mlp, x) + 1e-8 * x.shape[1])
        await self.refuses_exact(save_named_model(tmp_path, "gemma"), "other bits in chunks")

    def test_however_threads_divide_an_activation(self, tmp_path):
        model = decoder_for(save_named_model(tmp_path, "cohere2", intermediate_size=8192))
        prompts, num_threads = random_prompts([22], VOCAB_SIZE), torch.get_num_threads()
        torch.set_num_threads(4)
        try:
            with torch.inference_mode():
                (single,), (chunked,) = (paged_logits(model, prompts, 16, [n]) for n in (1, 11))
        finally:
            torch.set_num_threads(num_threads)
        assert torch.equal(single, chunked) and model.inexact_part is None

    async def test_not_if_its_code_calls_an_activation_itself(self, tmp_path, monkeypatch):
        forward = GemmaMLP.forward
        monkeypatch.setattr(GemmaMLP, "forward", lambda mlp, x: forward(mlp, x).sigmoid())
        await self.refuses_exact(save_named_model(tmp_path, "gemma"), "PyTorch's sigmoid")

    async def test_not_if_pytorch_multiplies_by_its_experts(self, tmp_path):
        await self.refuses_exact(save_named_model(tmp_path, "olmoe"), "with PyTorch's kernels")


@pytest.mark.parametrize(
    ("model_type", "architecture", "words"),
    [
        ("mamba", "MambaForCausalLM", "recurrent state|layers of the type"),
        ("rwkv", "RwkvForCausalLM", "recurrent state"),
        ("qwen3_next", "Qwen3NextForCausalLM", "layers of the type linear_attention"),
        ("llama4_text", "Llama4ForCausalLM", "layers of the type chunked_attention"),
        ("deepseek_v3", "DeepseekV3ForCausalLM", "latent attention"),
        ("t5", "T5ForConditionalGeneration", "an encoder and a decoder"),
        ("bart", "BartForCausalLM", "an encoder and a decoder"),
        ("bert", "BertForMaskedLM", "not a decoder"),
        ("bert", "BertLMHeadModel", "bidirectional"),
        ("llava", "LlavaForConditionalGeneration", "more than a language model"),
        ("xlnet", "XLNetLMHeadModel", "takes no attention function"),
    ],
)
def test_what_cannot_work_is_refused_by_its_config(tmp_path, model_type, architecture, words):
    AutoConfig.for_model(model_type, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(
        StartError, match=f"cannot run it: its architecture is {architecture}"
    ) as no:
        read_config(tmp_path, "it")
    assert no.match(words)


@pytest.mark.parametrize(
    ("model_type", "fields", "words"),
    [("falcon", {"alibi": True}, "ALiBi"), ("gemma4_text", {}, "heads of several sizes")],
)
def test_so_is_attention_of_another_kind(tmp_path, model_type, fields, words):
    AutoConfig.for_model(model_type, **fields).save_pretrained(tmp_path)
    with pytest.raises(StartError, match=words):
        read_config(tmp_path, "it")


def test_yarn_stretches_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    folder = save_named_model(tmp_path, "gemma", max_position_embeddings=64, rope_scaling=yarn)
    assert error_against_transformers(folder, max_seq_len=200) < TOLERANCE


def test_tokens_that_meet_outside_attention_are_found_out(tmp_path, monkeypatch):
    forward = GemmaMLP.forward
    monkeypatch.setattr(GemmaMLP, "forward", lambda mlp, x: forward(mlp, x + x.cumsum(1) * 0.1))
    with pytest.raises(StartError, match="depend on each other through more than attention"):
        decoder_for(save_named_model(tmp_path, "gemma"))


def test_attention_in_chunks_is_found_out_by_its_mask(tmp_path, monkeypatch):
    from transformers import masking_utils

    def in_chunks(_):
        return lambda batch, head, query, key: (key <= query) & (key // 100 == query // 100)

    monkeypatch.setattr(masking_utils, "sliding_window_causal_mask_function", in_chunks)
    with pytest.raises(StartError, match="neither causal nor a sliding window"):
        decoder_for(save_named_model(tmp_path, "starcoder2"))


def test_a_missing_tensor_is_not_made_up(tmp_path):
    folder = save_tiny_model(tmp_path, "phi")
    edit_weights(folder, lambda tensors: tensors.pop("model.layers.1.mlp.fc1.weight"))
    with pytest.raises(StartError, match=r"lack the tensor model\.layers\.1\.mlp\.fc1\.weight"):
        decoder_for(folder)
