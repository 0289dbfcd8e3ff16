"""What KServe clients are told of the server and of the model's tensors."""

import functools
from importlib import metadata
from typing import Any

from baton.gateways.v2.models import VERSION

MAX_PROMPTS = 1024
INPUTS = {
    "prompts": "BYTES",
    "max_length": "INT64",
    "max_batch_size": "INT64",
    "top_k": "INT64",
    "top_p": "FP32",
    "temperature": "FP32",
}
OUTPUT = "sentences"

_PLATFORM = "baton"


@functools.cache
def server() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "generate", "model_configuration", "model_repository"]
    try:
        version = metadata.version("baton-llm")
    except metadata.PackageNotFoundError:
        version = "unknown"
    return {"name": _PLATFORM, "version": version, "extensions": extensions}


def model(name: str) -> dict[str, Any]:
    def tensor(name: str, datatype: str) -> dict[str, Any]:
        return {"name": name, "datatype": datatype, "shape": [-1, -1]}

    return {
        "name": name,
        "versions": [VERSION],
        "platform": _PLATFORM,
        "inputs": [tensor(key, datatype) for key, datatype in INPUTS.items()],
        "outputs": [tensor(OUTPUT, "BYTES")],
    }


def config(name: str) -> dict[str, Any]:
    """Unlike metadata, a config spells types as Triton does, and leaves out the batch axis."""

    def tensor(name: str, datatype: str) -> dict[str, Any]:
        spelling = "STRING" if datatype == "BYTES" else datatype
        return {"name": name, "data_type": f"TYPE_{spelling}", "dims": [-1]}

    return {
        "name": name,
        "platform": _PLATFORM,
        "max_batch_size": MAX_PROMPTS,
        "input": [
            tensor(key, datatype) | {"optional": key != "prompts"}
            for key, datatype in INPUTS.items()
        ],
        "output": [tensor(OUTPUT, "BYTES")],
    }
