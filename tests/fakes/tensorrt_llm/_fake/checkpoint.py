"""A model's files, which the real package finds by a folder or by a name on the Hub."""

from pathlib import Path


def model_file(model, name):
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))
