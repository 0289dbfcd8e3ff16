"""Loads a model with `transformers`, and turns it into one that runs on the paged cache."""

import dataclasses
import inspect
import logging
from pathlib import Path
from typing import Any

import msgspec
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.contract import StartError
from baton.engines.builtin.executor.kv_cache import KV_LAYOUT
from baton.engines.builtin.layers.backend import Backend
from baton.engines.builtin.layers.lm_head import LMHead
from baton.engines.builtin.layers.rotary import FIXED_FREQUENCIES
from baton.engines.builtin.models.checkpoint import DummyCheckpoint, Fingerprint
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.fallback import trial
from baton.engines.builtin.models.fallback.attention import PAGED, SURVEY, Survey, attending
from baton.engines.builtin.models.fallback.config import FallbackConfig
from baton.engines.builtin.models.fallback.model import TransformersModel
from baton.engines.builtin.models.fallback.modules import (
    HeadTap,
    UnevenCalls,
    other_matrix,
    use_backend,
)
from baton.engines.builtin.models.unsupported import UnsupportedModelError
from baton.engines.builtin.models.weight_files import refuse_unused, stored_tensors

logger = logging.getLogger(__name__)

_CHANGING_ROPES = ("dynamic", "longrope")
# The fields of a config in which the workers of one model may differ.
INCIDENTAL_FIELDS = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}


@torch.inference_mode()
def load_fallback(
    config: ModelConfig,
    folder: Path,
    is_dummy: bool,
    device: torch.device,
    dtype: torch.dtype,
    backend: Backend,
) -> TransformersModel:
    assert isinstance(config, FallbackConfig)
    logger.info("The model runs on its code in transformers, as %s", config.reason)
    module = _dummy(folder, device, dtype) if is_dummy else _pretrained(folder, dtype).to(device)
    try:
        return _adapt(module.eval(), config, backend, dtype)
    except (UnsupportedModelError, StartError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # its code does something with a mask or a weight that is unforeseen
        logger.debug("The model failed its first steps", exc_info=True)
        raise UnsupportedModelError(
            "its code needs more of attention than the paged cache gives, such as a mask to edit, "
            f"and fails with {error!r}; TensorRT-LLM may have this model"
        ) from None


def _pretrained(folder: Path, dtype: torch.dtype) -> Any:
    stored_tensors(folder)  # transformers would take either of two copies that differ
    try:
        module, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
        )
    except Exception as error:  # the types depend on the format of the weights
        raise StartError(f"transformers cannot load the weights in {folder}: {error}") from None
    if missing := report["missing_keys"]:  # transformers has filled them with random numbers
        raise StartError(f"the weights in {folder} lack the tensor {min(missing)}")
    refuse_unused(folder, report["unexpected_keys"])
    for parameter in module.parameters():
        parameter.data = parameter.data.clone()  # it may be a view of a file that can change
    return module


def _dummy(folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        module = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder), dtype=dtype, attn_implementation="eager"
        )
    checkpoint = DummyCheckpoint(device, dtype)
    for name, parameter in module.named_parameters():
        parameter.copy_(checkpoint.tensor(name, *parameter.shape or (1,)).view(parameter.shape))
    return module


def _adapt(
    module: Any, config: ModelConfig, backend: Backend, dtype: torch.dtype
) -> TransformersModel:
    device, head = module.device, module.get_output_embeddings()
    fingerprint = fingerprint_of(module, config.max_model_len)
    is_tied = head.weight is module.get_input_embeddings().weight
    _fix_frequencies(module, config.max_model_len)
    token_ids = torch.tensor([trial.trial_tokens(config)], device=device)
    inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    expected = module(**inputs, use_cache=False).logits[0]

    tap, survey = HeadTap(head.weight.data), Survey(config.max_model_len)
    module.set_output_embeddings(tap)
    module.config._attn_implementation = SURVEY
    with attending(survey):
        scale, cap = tap.scale_and_cap(module(**inputs, use_cache=False).logits)
    if not survey.layers:
        raise UnsupportedModelError("its code never calls the attention function that it is given")
    module.config._attn_implementation = PAGED
    by_row = backend.exact and device.type == "cpu"
    use_backend(module, backend, by_row)

    matrix, bias = other_matrix(module), None if head.bias is None else head.bias.data
    model = TransformersModel(
        config=msgspec.structs.replace(
            config,
            hidden_size=head.weight.shape[1],
            num_hidden_layers=len(survey.layers),
            num_key_value_heads=survey.layers[0].num_kv_heads,
            head_dim=survey.layers[0].head_size,
        ),
        device=device,
        dtype=dtype,
        kv_dtype=dtype,  # for the trial, which FP8's rounding would fail
        lm_head=LMHead(backend.linear(head.weight.data, bias), scale, cap, backend),
        backend=backend,
        fingerprint=fingerprint,
        is_tied=is_tied,
        inexact_part=matrix and f"transformers multiplies by {matrix} with PyTorch's kernels",
        module=module,
        attention_layers=survey.layers,
        tap=tap,
        takes_cache_position="cache_position" in inspect.signature(module.forward).parameters,
    )
    with UnevenCalls() as calls:
        trial.check_logits(model, expected)
    if by_row and calls.names and not matrix:
        problem = f"its code calls PyTorch's {min(calls.names)}, whose bits follow the batch"
        model = dataclasses.replace(model, inexact_part=problem)
    return dataclasses.replace(model, waits_for_device=trial.waits_for_device(model))


def _changing_rotaries(module: Any) -> list[Any]:
    return [
        each
        for each in module.modules()
        if any(kind in str(getattr(each, "rope_type", "")) for kind in _CHANGING_ROPES)
    ]


def _fix_frequencies(module: Any, max_len: int) -> None:
    """Keep RoPE at the frequencies of the longest sequence."""
    if not (rotaries := _changing_rotaries(module)):
        return
    last = torch.tensor([[max_len - 1]], device=module.device)
    module(input_ids=torch.zeros_like(last), position_ids=last, use_cache=False)
    for rotary in rotaries:
        kinds = rotary.rope_type
        rotary.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
    logger.info(FIXED_FREQUENCIES, f"{max_len:,}")


def fingerprint_of(module: Any, max_len: int) -> str:
    """Of a module as `transformers` has loaded it."""
    rope_length = max_len if _changing_rotaries(module) else None
    fingerprint = Fingerprint()
    for parameter in module.parameters():
        fingerprint.add(parameter.data)
    fields = module.config.to_diff_dict()
    config = {name: repr(fields[name]) for name in fields.keys() - INCIDENTAL_FIELDS}
    return fingerprint.of(config=config, rope_length=rope_length, kv_layout=KV_LAYOUT)
