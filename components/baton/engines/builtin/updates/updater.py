"""An update on one rank. No rank changes a tensor until every rank has all of its new ones."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from msgspec.structs import replace

from baton.contract import Layout, StartError, WeightsUpdated
from baton.engines.builtin.models.decoder import Decoder
from baton.engines.builtin.models.model import Model
from baton.engines.builtin.models.registry import read_config
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.updates import checks
from baton.engines.builtin.updates.native import stage_decoder
from baton.engines.builtin.updates.staging import StagedWeights
from baton.errors import BatonError

logger = logging.getLogger(__name__)

_MAX_PROBLEM_BYTES = 2048  # the ranks exchange their problems as tensors of one size


def update_refusal(options: BuiltinOptions) -> str | None:
    if options.multimodal:
        return "an engine that runs a vision tower cannot update its weights"
    if options.handoff:  # a ticket of the old weights could meet the new ones
        return "an engine that transfers KV cache cannot update its weights"
    return None


class WeightUpdater:
    def __init__(
        self, options: BuiltinOptions, model: Model, announce: Callable[[str], None] | None = None
    ) -> None:
        """Rank 0 calls `announce` with each folder, for the others to `update` too."""
        self._options = options
        self._model = model
        self._announce = announce
        self._fingerprint = model.fingerprint

    @torch.inference_mode()
    def update(self, folder: str, layout: Layout) -> WeightsUpdated:
        """Call it between steps. It raises only if the model may be left with mixed weights."""
        if self._announce is not None:
            self._announce(folder)
        staged, fingerprint, problem = StagedWeights(), "", ""
        try:
            fingerprint = self._stage(Path(folder), staged)
        except (BatonError, StartError) as error:
            problem = str(error)
        except Exception as error:  # such as a lack of memory; the model is still whole
            logger.debug("The new weights could not be loaded", exc_info=True)
            problem = f"the new weights could not be loaded: {type(error).__name__}: {error}"
        if not (problem := self._first_problem(problem)):
            staged.commit()
            layout = replace(layout, model=layout.model.replace(self._fingerprint, fingerprint))
            self._fingerprint = fingerprint
        if self._model.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # a trainer in another process may need what staging took
        return WeightsUpdated(layout, problem or None)

    def _stage(self, folder: Path, staged: StagedWeights) -> str:
        model, options, config = self._model, self._options, None
        if (folder / "config.json").exists():
            config = read_config(folder, str(folder), options.max_seq_len, options.model_impl)
            types = ({"model_type": each.model_type} for each in (model.config, config))
            checks.require_same_model(folder, *types)
        if isinstance(model, Decoder):
            return stage_decoder(model, options, folder, config, staged)
        # These import transformers.
        from baton.engines.builtin.models.fallback.model import TransformersModel
        from baton.engines.builtin.updates.fallback import stage_module

        assert isinstance(model, TransformersModel)
        return stage_module(model, folder, config is not None, staged)

    def _first_problem(self, own: str) -> str:
        """Of any rank's, or nothing."""
        model = self._model
        if model.ranks.size == 1:
            return own
        padded = own.encode(errors="replace")[:_MAX_PROBLEM_BYTES].ljust(_MAX_PROBLEM_BYTES, b"\0")
        rows = model.ranks.gather(torch.tensor([*padded], dtype=torch.uint8, device=model.device))
        problems = (bytes(row).rstrip(b"\0").decode(errors="replace") for row in rows.tolist())
        return next(filter(None, problems), "")
