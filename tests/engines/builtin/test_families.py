"""Each native family against `transformers`, and bit for bit against itself."""

import json
import logging
from importlib.metadata import version

import msgspec
import pytest
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3ForConditionalGeneration
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from baton.contract import StartError
from baton.engines.builtin.models.registry import FAMILIES, read_config
from tests.support import exactness
from tests.support.engines import BuiltinKit
from tests.support.paged import decoder_for
from tests.support.tiny_families import (
    GEMMA3,
    LONGROPE,
    NATIVE,
    error_against_transformers,
    save_named_model,
    with_mxfp4_experts,
)
from tests.support.tiny_models import TINY_SHAPE, edit_config

TOLERANCE = 1e-5


@pytest.mark.parametrize("name", NATIVE)
def test_logits_equal_those_of_transformers(tmp_path, name):
    folder = save_named_model(tmp_path, name)
    assert decoder_for(folder).config.is_native
    assert error_against_transformers(folder) < TOLERANCE
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == ("sharded" in name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "llama"])
async def test_answers_keep_their_bits_in_a_batch_from_the_cache_and_split(tmp_path, name):
    kit = BuiltinKit(save_named_model(tmp_path, name), dtype="bfloat16")
    requests = exactness.draw_requests(0, lengths=(2, 40, 130))
    expected = await exactness.alone(kit, requests)
    assert await exactness.crowded(kit, requests, 0) == [expected, expected]
    assert await exactness.split(kit, requests) == expected


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_familys_defaults_are_those_of_transformers(model_type):
    ours = FAMILIES[model_type].config_class(model_type=model_type)
    theirs = AutoConfig.for_model(model_type).to_dict()
    ropes = theirs.get("rope_parameters") or {}
    theirs |= ropes.get("full_attention", ropes)
    # transformers fills these in from other fields.
    derived = {"num_key_value_heads": ours.num_kv_heads, "head_dim": ours.head_size}
    derived |= {"partial_rotary_factor": ours.ropes[0].partial_rotary_factor}
    key = "original_max_position_embeddings"
    derived[key] = getattr(ours, key) or getattr(ours.ropes[0], key)
    fields = msgspec.structs.asdict(ours) | derived
    lists = {"rope_parameters", "rope_scaling", "layer_types", "no_rope_layers", "mlp_only_layers"}
    if routing := ours.routing:
        fields["num_local_experts"] = routing.num_experts
    names = {name for name in fields.keys() & theirs.keys() - lists if theirs[name] is not None}
    assert len(names) > 9
    assert {name: fields[name] for name in names} == {name: theirs[name] for name in names}
    kinds = theirs.get("layer_types") or ["sliding_attention"] * ours.num_hidden_layers
    window = theirs.get("sliding_window")
    assert ours.windows == [window if kind == "sliding_attention" else None for kind in kinds]


@pytest.mark.parametrize("name", ["gemma2", "gemma3_text", "gpt_oss", "qwen2", "smollm3"])
def test_a_config_that_lists_no_layers_has_the_same_windows_and_ropes(tmp_path, name):
    folder = save_named_model(tmp_path, name)
    fingerprint = decoder_for(folder).fingerprint
    older = {"layer_types": None, "no_rope_layers": None}
    if name == "gemma3_text":
        older |= GEMMA3 | {"rope_parameters": None}
    edit_config(folder, **older)
    assert decoder_for(folder).fingerprint == fingerprint


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe"])
def test_experts_that_were_saved_as_transformers_holds_them(tmp_path, name):
    if name == "granitemoe" and version("transformers").startswith("5.5."):
        pytest.skip("this release holds them under the names that it saves")
    folder = save_named_model(tmp_path, name)
    model = AutoModelForCausalLM.from_pretrained(folder)
    tensors = {key: each.clone() for key, each in model.state_dict().items()}
    assert any(key.endswith("experts.gate_up_proj") for key in tensors)
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    assert error_against_transformers(folder, reference=model) < TOLERANCE


def test_gpt_oss_in_mxfp4(tmp_path):
    folder = save_named_model(tmp_path, "gpt_oss")
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for name, (blocks, scales) in with_mxfp4_experts(folder).items():
        reference.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    assert error_against_transformers(folder, reference=reference) < TOLERANCE


def test_the_text_of_a_multimodal_gemma(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
    text = json.loads(json.dumps(TINY_SHAPE | GEMMA3))
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    model = Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    assert error_against_transformers(tmp_path, reference=model) < TOLERANCE


class TestFrequenciesThatChangeWithTheLength:
    @pytest.mark.parametrize(("max_seq_len", "lengths"), [(64, (1, 17, 64)), (None, (65, 150))])
    def test_longrope_is_fixed_by_the_context(self, tmp_path, caplog, max_seq_len, lengths):
        caplog.set_level(logging.INFO, "baton")
        folder = save_named_model(tmp_path, "phi3", **LONGROPE)
        assert error_against_transformers(folder, lengths, max_seq_len=max_seq_len) < TOLERANCE
        assert f"those for {max_seq_len or 2048:,} tokens, which --max-seq-len sets" in caplog.text

    def test_only_workers_with_the_same_ones_share_a_fingerprint(self, tmp_path):
        folder = save_named_model(tmp_path, "phi3", **LONGROPE)
        prints = [decoder_for(folder, max_seq_len=n).fingerprint for n in (32, 64, 65, 2048)]
        assert prints[0] == prints[1] != prints[2] == prints[3]

    def test_dynamic_scaling_stretches_the_context(self, tmp_path):
        rope = {"rope_type": "dynamic", "factor": 4.0}
        folder = save_named_model(tmp_path, "llama", rope_scaling=rope, max_position_embeddings=50)
        assert error_against_transformers(folder, [50]) < TOLERANCE
        assert error_against_transformers(folder, [150], max_seq_len=150) < TOLERANCE
        with pytest.raises(StartError, match="--max-seq-len is 201, but its context is 200"):
            decoder_for(folder, max_seq_len=201)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma2", {"attn_logit_softcapping": 9.0}),
        ("granite", {"residual_multiplier": 0.5}),
        ("mistral", {"sliding_window": 21}),
        ("mixtral", {"num_experts_per_tok": 2}),
    ],
    ids=str,
)
def test_the_fingerprint_follows_a_familys_own_fields(tmp_path, name, change):
    folder = save_named_model(tmp_path, name)
    before = decoder_for(folder).fingerprint
    edit_config(folder, **change)
    assert decoder_for(folder).fingerprint != before


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_dummy_weights_need_only_a_config(tmp_path, name):
    folder = save_named_model(tmp_path, name)
    (tmp_path / "model.safetensors").unlink()
    first, second = (decoder_for(folder, load_format="dummy") for _ in range(2))
    assert first.fingerprint == second.fingerprint


YARN_OF_128 = {"rope_type": "yarn", "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["LLaMAForCausalLM"]},
        {"original_max_position_embeddings": 64, "rope_scaling": YARN_OF_128 | {"factor": 4.0}},
        {"rope_scaling": YARN_OF_128 | {"factor": None}},
    ],
    ids=["old-spelling", "outer-context", "no-factor"],
)
def test_a_config_as_older_tools_wrote_it(tmp_path, changes):
    folder = save_named_model(tmp_path, "llama")
    edit_config(folder, rope_parameters=None, rope_theta=10000.0, **changes)
    assert decoder_for(folder).config.is_native
    assert error_against_transformers(folder) < 1e-5


def test_gpt_oss_as_published_names_no_type_and_is_in_bfloat16(tmp_path):
    config = '{"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}'
    (tmp_path / "config.json").write_text(config)
    assert read_config(tmp_path, "it").checkpoint_dtype == "bfloat16"
