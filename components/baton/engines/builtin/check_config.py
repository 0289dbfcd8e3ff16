"""Run in a process of its own: say why the engine would refuse a model's config."""

import json
import sys
from pathlib import Path
from typing import Any

from baton.contract import StartError
from baton.engines.builtin.models.registry import read_config, require_vision_tower


def refusal(folder: str, name: str, multimodal: bool, *arguments: Any) -> str | None:
    try:
        config = read_config(Path(folder), name, *arguments)
        if multimodal:
            require_vision_tower(config, name)
    except StartError as error:
        return str(error)
    return None


if __name__ == "__main__":
    # The answer is the last line, since libraries may print their own.
    print(f"\n{json.dumps(refusal(*json.load(sys.stdin)))}")
