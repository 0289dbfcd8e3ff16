"""The vision tower of `transformers`, loaded without its language model."""

import contextlib
from typing import Any

import torch
import transformers

from baton.engines.builtin.layers.onednn_linear import OneDnnLinear
from baton.engines.builtin.models.checkpoint import Checkpoint


class Tower:
    """Use it from one thread at a time. On a GPU it has a stream of its own, so steps go on."""

    def __init__(self, config: Any, checkpoint: Checkpoint) -> None:
        self.device, self.dtype = checkpoint.device, checkpoint.dtype
        self.width: int = config.text_config.hidden_size
        on_gpu = self.device.type == "cuda"
        self.tiles_at_once = 4 if on_gpu else 1
        with torch.device("meta"):
            model = transformers.Idefics3Model(config)
        self._vision, self._connector = (
            _load(getattr(model, name), f"model.{name}", checkpoint)
            for name in ("vision_model", "connector")
        )
        checkpoint.close()
        self.fingerprint = checkpoint.fingerprint(
            dtype=str(self.dtype), scale_factor=config.scale_factor
        )
        self._stream = torch.cuda.Stream() if on_gpu else None  # type: ignore[no-untyped-call]
        if on_gpu:
            torch.cuda.synchronize()  # the weights were written on another stream
        if on_gpu and self.dtype == torch.float32:
            torch.backends.cudnn.enabled = False  # its convolutions round to 10 bits

    @torch.inference_mode()
    def embed(self, pixels: torch.Tensor) -> torch.Tensor:
        """[tile, channel, height, width] to [token, width], both in the host's memory."""
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            patches = self._vision(pixel_values=pixels.to(self.device, self.dtype))
            rows: torch.Tensor = self._connector(patches.last_hidden_state).flatten(0, 1)
            return rows.cpu()

    def warm_up(self, pixels: torch.Tensor) -> None:
        """Take the GPU memory of the largest call before the KV cache is sized."""
        if self.device.type == "cuda":
            for count in range(self.tiles_at_once, 0, -1):
                self.embed(pixels[:1].expand(count, -1, -1, -1))


class _PackedLinear(torch.nn.Module):
    """Packed weights nearly halve the tower's time on a CPU."""

    def __init__(self, plain: torch.nn.Linear) -> None:
        super().__init__()
        bias = None if plain.bias is None else plain.bias.data
        self._linear = OneDnnLinear(plain.weight.data, bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._linear(inputs.flatten(0, -2)).view(*inputs.shape[:-1], -1)


def _load(module: torch.nn.Module, prefix: str, checkpoint: Checkpoint) -> torch.nn.Module:
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    tensors = {
        name: checkpoint.tensor(f"{prefix}.{name}", *shape) for name, shape in shapes.items()
    }
    module.load_state_dict(tensors, assign=True)
    if checkpoint.device.type == "cpu":
        for parent in list(module.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, torch.nn.Linear):
                    setattr(parent, name, _PackedLinear(child))
    return module.eval()
