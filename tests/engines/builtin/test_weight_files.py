"""Weights as fine-tunes and older releases have saved them."""

import argparse

import pytest
import torch

from baton.contract import StartError
from tests.support.folders import copy_model, save_shards, take_tensors
from tests.support.paged import decoder_for
from tests.support.tiny_models import edit_config, edit_weights, save_tiny_model

BIN = "pytorch_model.bin"
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return copy_model(tiny_model, tmp_path / "model")


def weights_of(folder):
    return decoder_for(folder).fingerprint


def halves(tensors):
    items = list(tensors.items())
    return [dict(items[::2]), dict(items[1::2])]


def add_tensor(folder, name):
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(2)}))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_bin_file(tiny_model, folder, is_zip):
    torch.save(take_tensors(folder), folder / BIN, _use_new_zipfile_serialization=is_zip)
    assert weights_of(folder) == weights_of(tiny_model)


def test_bin_shards_beside_an_index_of_safetensors_that_are_gone(tiny_model, folder):
    save_shards(folder, halves(take_tensors(folder)), BIN)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    assert weights_of(folder) == weights_of(tiny_model)


def test_safetensors_come_before_a_bin_file(tiny_model, folder):
    (folder / BIN).write_bytes(b"never read")
    assert weights_of(folder) == weights_of(tiny_model)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"arguments": argparse.Namespace()}, "holds more than tensors"),
        ({"state_dict": {}, "epoch": 3}, "not a state dict"),
        (b"PK\x03\x04 cut short", "cannot read the weights"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["object", "nested", "cut", "pointer"],
)
def test_a_bin_file_that_is_not_weights_is_refused(folder, content, words):
    (folder / "model.safetensors").unlink()
    if isinstance(content, bytes):
        (folder / BIN).write_bytes(content)
    else:
        torch.save(content, folder / BIN)
    with pytest.raises(StartError, match=words):
        decoder_for(folder)


def test_a_missing_shard_is_named(folder):
    save_shards(folder, halves(take_tensors(folder)))
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(StartError, match=r"model-1\.safetensors is missing"):
        decoder_for(folder)


def test_a_tensor_may_be_in_two_shards_if_the_copies_agree(tiny_model, folder):
    tensors = take_tensors(folder)
    first, second = halves(tensors)
    save_shards(folder, [first | {NORM: tensors[NORM]}, second | {NORM: tensors[NORM]}])
    assert weights_of(folder) == weights_of(tiny_model)
    save_shards(folder, [first | {NORM: tensors[NORM]}, second | {NORM: tensors[NORM] + 1}])
    with pytest.raises(StartError, match=f"{NORM} is in .* other values"):
        decoder_for(folder)


@pytest.mark.parametrize(
    "name",
    [
        "v_head.summary.weight",
        "mtp.fc.weight",
        "model.layers.2.eh_proj.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
    ],
)
def test_a_tensor_that_no_answer_depends_on_is_left_out(tiny_model, folder, name):
    edit_config(folder, num_nextn_predict_layers=1)
    add_tensor(folder, name)
    assert weights_of(folder) == weights_of(tiny_model)


@pytest.mark.parametrize(
    "name",
    ["lm_head.bias", "model.layers.3.eh_proj.weight", "model.layers.0.mlp.up_proj.lora_A.weight"],
)
def test_any_other_tensor_is_refused(folder, name):
    edit_config(folder, num_nextn_predict_layers=1)
    add_tensor(folder, name)
    with pytest.raises(StartError, match=f"does not account for, such as {name}"):
        decoder_for(folder)


@pytest.mark.parametrize(
    "names", [(EMBEDDING, "lm_head.weight"), ("lm_head.weight",)], ids=["both", "head"]
)
def test_a_tied_matrix_under_either_name_or_both(folder, names):
    edit_config(folder, tie_word_embeddings=True)
    tensors = take_tensors(folder)
    matrix = tensors.pop(EMBEDDING)
    torch.save(tensors | dict.fromkeys(names, matrix), folder / BIN)
    model, hidden = decoder_for(folder), torch.eye(matrix.shape[1])
    assert torch.equal(model.embed_tokens.weight, matrix)
    assert torch.equal(model.lm_head(hidden), matrix.T)


def test_the_same_rules_hold_for_a_model_that_transformers_loads(tmp_path):
    save_tiny_model(tmp_path, "gpt_neox")
    original = weights_of(tmp_path)
    torch.save(take_tensors(tmp_path) | {"v_head.weight": torch.ones(2)}, tmp_path / BIN)
    assert weights_of(tmp_path) == original
    edit_config(tmp_path, num_hidden_layers=1)
    with pytest.raises(StartError, match=r"does not account for, such as gpt_neox\.layers\.1"):
        decoder_for(tmp_path)
