"""Run in a process of its own: say why the engine would refuse a model's config."""

import json
import sys
from pathlib import Path
from typing import Any

from baton.contract import StartError
from baton.engines.builtin.models.registry import read_config, require_vision_tower


def refusal(
    folder: str, name: str, multimodal: bool, image_options: str, *arguments: Any
) -> str | None:
    """`image_options` is the JSON of `--mm-processor-kwargs`, or empty to leave them unchecked."""
    try:
        config = read_config(Path(folder), name, *arguments)
        if multimodal:
            require_vision_tower(config, name)
        if multimodal and image_options:
            _try_image_options(Path(folder), json.loads(image_options))
    except StartError as error:
        return str(error)
    return None


def _try_image_options(folder: Path, options: dict[str, Any]) -> None:
    # These would slow down the check of every other model.
    from transformers import AutoConfig

    from baton.engines.builtin.vision.processor import ImageProcessor

    ImageProcessor(folder, folder, AutoConfig.from_pretrained(folder), options).sample()


if __name__ == "__main__":
    # The answer is the last line, since libraries may print their own.
    print(f"\n{json.dumps(refusal(*json.load(sys.stdin)))}")
