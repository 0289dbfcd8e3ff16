"""Stages new weights for a model of `transformers`, which loads them into the host's memory."""

import copy
import re
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from baton.engines.builtin.models.checkpoint import FLOAT_TYPES
from baton.engines.builtin.models.fallback.loader import INCIDENTAL_FIELDS, fingerprint_of
from baton.engines.builtin.models.fallback.model import TransformersModel
from baton.engines.builtin.models.fallback.modules import RowWise, on_backend
from baton.engines.builtin.models.weight_files import stored_tensors
from baton.engines.builtin.updates import checks
from baton.engines.builtin.updates.staging import StagedWeights

# A trainer may change these fields of a config, and no logit depends on them.
_TRAINING_FIELD = re.compile(r"_token_id$|drop|_loss_coef$|^output_|^architectures$|checkpointing")


def stage_module(
    model: TransformersModel, folder: Path, has_config: bool, staged: StagedWeights
) -> str:
    """Return the new fingerprint."""
    config = copy.deepcopy(model.module.config)
    if has_config:
        running, config = config, AutoConfig.from_pretrained(folder)
        checks.require_same_model(folder, _architecture(running), _architecture(config))
    new = _load(model, folder, config)
    head, tensors = new.get_output_embeddings(), new.state_dict()
    for name, tensor in tensors.items():
        checks.require_finite(name, tensor, tensor.dtype)
    if model.is_tied:
        names = {module: f"{name}.weight" for name, module in new.named_modules()}
        checks.require_tied(
            {names[each]: each.weight for each in (head, new.get_input_embeddings())}
        )
    for name, running in model.module.named_modules():
        if running is model.tap:
            bias = None if head.bias is None else head.bias.data.to(model.device)
            linear = model.backend.linear(head.weight.data.to(model.device), bias)
            staged.add(name, model.lm_head.linear, linear)
        elif isinstance(running, RowWise):
            on_device = copy.deepcopy(new.get_submodule(name)).to(model.device)
            replacement = on_backend(on_device, model.backend)
            staged.add(name, running.function, replacement and replacement.function)
    for name, target in model.module.state_dict().items():
        name = name.replace("._activation.", ".")  # `use_backend` may have wrapped one
        staged.add(name, target, tensors[name].clone())  # it may be a view of a file
    return fingerprint_of(new, model.config.max_model_len)


def _load(model: TransformersModel, folder: Path, config: Any) -> Any:
    given = stored_tensors(folder)
    new, report = type(model.module).from_pretrained(
        folder,
        config=config,
        generation_config=model.module.generation_config,
        dtype=model.dtype,
        attn_implementation="eager",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that the report names them
    )
    if missing := report["missing_keys"]:
        checks.refuse_missing(min(missing), given)
    if mismatched := report["mismatched_keys"]:
        checks.refuse_shape(*min(mismatched))
    checks.require_known(folder, report["unexpected_keys"])
    for name, _ in new.named_parameters():  # transformers would convert any type
        if name in given:
            checks.require_type(name, given[name](), FLOAT_TYPES)
    return new.eval()


def _architecture(config: Any) -> dict[str, object]:
    return {"model_type": config.model_type} | {
        name: value
        for name, value in config.to_dict().items()
        if name not in INCIDENTAL_FIELDS and not _TRAINING_FIELD.search(name)
    }
