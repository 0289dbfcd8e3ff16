"""From an image file to the tower's input and the prompt's tokens, by `transformers`."""

import json
import pkgutil
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import torch
import transformers

from baton.contract import StartError
from baton.media.pictures import open_picture

_NOT_OPTIONS = {"image_processor_type", "processor_class", "auto_map"}


class Tiles(NamedTuple):
    token_ids: tuple[int, ...]  # in place of the placeholder
    pixels: torch.Tensor  # [tile, channel, height, width]


def pillow_class() -> Any:
    """From its own module, since some releases' top level wrongly asks for torchvision."""
    prefix = "transformers.models.idefics3.image_processing"
    try:
        return pkgutil.resolve_name(f"{prefix}_pil_idefics3:Idefics3ImageProcessorPil")
    except ModuleNotFoundError:  # before it had a name of its own
        return pkgutil.resolve_name(f"{prefix}_idefics3:Idefics3ImageProcessor")


class ImageProcessor:
    def __init__(self, folder: Path, tokenizer: Path, config: Any, options: dict[str, Any]) -> None:
        self._patches_per_token = config.scale_factor**2
        self._patch_size = config.vision_config.patch_size
        self.image_token_id: int = config.image_token_id
        library: Any = transformers
        try:
            images = pillow_class().from_pretrained(folder)
            text_tokenizer = library.AutoTokenizer.from_pretrained(tokenizer)
        except (OSError, ValueError) as error:
            raise StartError(f"cannot load the image processor in {folder}: {error}") from None
        known = json.loads(images.to_json_string())
        known["image_seq_len"] = self._tokens_for(config.vision_config.image_size**2)
        known = {name: value for name, value in known.items() if name not in _NOT_OPTIONS}
        if unknown := sorted(options.keys() - known.keys()):  # `transformers` would only warn
            raise StartError(
                f"--mm-processor-kwargs: the processor has no option {unknown[0]!r}; "
                f"it has {', '.join(sorted(known))}"
            )
        self.description = json.dumps(known | options, sort_keys=True)
        self._options = options
        tile_tokens = (known | options)["image_seq_len"]  # some releases ignore it in a call
        self._processor = library.Idefics3Processor(images, text_tokenizer, tile_tokens)

    def tiles(self, data: bytes) -> Tiles:
        return self._process(open_picture(data))

    def sample(self) -> Tiles:
        """A plain picture's tiles, which show whether the options work at all."""
        try:
            return self._process(PIL.Image.new("RGB", (64, 64)))
        except Exception as error:  # a wrong value can fail anywhere in the processor
            raise StartError(
                f"the image processor fails with --mm-processor-kwargs "
                f"{json.dumps(self._options)}: {error}"
            ) from None

    def _process(self, picture: PIL.Image.Image) -> Tiles:
        output = self._processor(
            text=[str(self._processor.image_token)],
            images=[[picture]],
            add_special_tokens=False,
            return_tensors="pt",
            **self._options,
        )
        tiles = Tiles(tuple(output["input_ids"][0].tolist()), output["pixel_values"][0])
        count, _, height, width = tiles.pixels.shape
        rows = count * self._tokens_for(height * width)
        if rows != (places := tiles.token_ids.count(self.image_token_id)):
            raise ValueError(f"its tiles give {rows} embeddings, but it leaves room for {places}")
        return tiles

    def _tokens_for(self, pixels: int) -> int:
        return int(pixels // self._patch_size**2 // self._patches_per_token)
