"""KServe's /infer, with the tensors of NeMo's TensorRT-LLM deployable."""

from typing import Any

import msgspec
from aiohttp import web

from baton.concurrency import map_concurrently
from baton.gateways.answerer import Answerer
from baton.gateways.bodies import json_reply
from baton.gateways.refusal import RefusalError
from baton.gateways.routes import COMPLETIONS
from baton.gateways.v2.metadata import INPUTS, MAX_PROMPTS, OUTPUT
from baton.gateways.v2.models import VERSION
from baton.gateways.v2.sampling import sampling_fields
from baton.gateways.v2.tensors import HEADER_LENGTH, Header, Tensor, pack_strings, parse_request

_DEFAULTS = {"max_length": 256, "max_batch_size": 128}
_ACCEPTED = {"BYTES": ("BYTES",), "INT64": ("INT", "UINT"), "FP32": ("FP",)}  # any width will do


async def infer(
    answerer: Answerer, request: web.Request, body: bytes, name: str, model: str
) -> web.Response:
    header, tensors = parse_request(body, request.headers.get(HEADER_LENGTH), MAX_PROMPTS)
    is_binary = _wants_binary(header)
    prompts, options = _prompts(tensors), _options(tensors)
    fields = {"model": model, "max_tokens": options["max_length"]} | sampling_fields(
        options.get("temperature"), options.get("top_k"), options.get("top_p")
    )

    async def complete(row: int) -> str:
        try:
            answer = await answerer.call(COMPLETIONS, fields | {"prompt": prompts[row]})
        except RefusalError as refusal:
            refusal.message = f"prompt {row}: {refusal.message}"
            raise
        return str(answer["choices"][0]["text"])

    sentences = await map_concurrently(complete, range(len(prompts)), options["max_batch_size"])
    output: dict[str, Any] = {
        "name": OUTPUT,
        "datatype": "BYTES",
        "shape": tensors["prompts"].shape,
    }
    reply = {"id": header.id} if header.id else {}
    reply |= {"model_name": name, "model_version": VERSION}
    if not is_binary:
        return json_reply({**reply, "outputs": [output | {"data": sentences}]})
    blob = pack_strings(sentences)
    output["parameters"] = {"binary_data_size": len(blob)}
    text = msgspec.json.encode({**reply, "outputs": [output]})
    return web.Response(
        body=text + blob,
        content_type="application/octet-stream",
        headers={HEADER_LENGTH: str(len(text))},
    )


def _wants_binary(header: Header) -> bool:
    is_binary = header.parameters.binary_data_output
    for output in header.outputs:
        asked = output.parameters
        if output.name != OUTPUT:
            raise RefusalError(400, f"unexpected output {output.name[:100]!r}; there is {OUTPUT}")
        if asked.shared_memory_region is not None or asked.classification:
            raise RefusalError(400, "shared memory and classification are not supported")
        if asked.binary_data is not None:
            is_binary = asked.binary_data
    return is_binary


def _prompts(tensors: dict[str, Tensor]) -> list[str]:
    for name, tensor in tensors.items():
        if name not in INPUTS:
            raise RefusalError(400, f"unexpected input {name[:100]!r}; use {', '.join(INPUTS)}")
        if not tensor.datatype.startswith(_ACCEPTED[INPUTS[name]]):
            raise RefusalError(400, f"input {name!r} is {tensor.datatype}, not {INPUTS[name]}")
    if "prompts" not in tensors or not tensors["prompts"].values:
        raise RefusalError(400, "input 'prompts' is required, with at least one element")
    return tensors["prompts"].values


def _options(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Clients repeat a setting on every row."""
    options: dict[str, Any] = dict(_DEFAULTS)
    for name in tensors.keys() - {"prompts"}:
        values = tensors[name].values
        if len(values) not in (1, len(tensors["prompts"].values)):
            raise RefusalError(400, f"input {name!r} needs one value, or one for each prompt")
        if len(set(values)) > 1:
            raise RefusalError(400, f"input {name!r} must be the same for every prompt")
        if name in _DEFAULTS and values[0] < 1:
            raise RefusalError(400, f"input {name!r} is {values[0]}; it must be at least 1")
        options[name] = values[0]
    return options
