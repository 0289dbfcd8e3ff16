"""Turns a tiny model's folder into the other forms that people have."""

import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer

from baton.settings.resolve import resolve
from baton.worker.frontend_files import frontend_folder
from baton.worker.model_files import model_and_tokenizer, read_model_files
from tests.support.tiny_models import edit_json


def copy_model(model, folder):
    return Path(shutil.copytree(model, folder))


def to_vocab_and_merges(folder):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(
        folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="<|pad|>"
    )


def take_tensors(folder):
    from safetensors.torch import load_file

    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def save_shards(folder, shards, whole="model.safetensors"):
    """`whole` is the file that the shards stand for."""
    import torch
    from safetensors.torch import save_file

    stem, suffix = whole.split(".")
    weight_map = {}
    for index, tensors in enumerate(shards):
        name = f"{stem}-{index}.{suffix}"
        (torch.save if suffix == "bin" else save_file)(tensors, folder / name)
        weight_map = dict.fromkeys(tensors, name) | weight_map
    (folder / f"{whole}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def settings_for(model, *flags):
    return resolve([f"--model={model}", "--engine=builtin", *flags], {}).settings


def model_files(settings):
    return read_model_files(*model_and_tokenizer(settings), settings)


def frontend_files(settings):
    return frontend_folder(model_files(settings))
