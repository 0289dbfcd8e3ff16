"""Run in a process of its own: say why an engine would refuse these logits processors."""

import json
import os
import sys
from collections.abc import Sequence

from baton.contract import StartError
from baton.engines.logits_processors import resolve_factories


def refusal(names: Sequence[str]) -> str | None:
    try:
        resolve_factories(names)
    except StartError as error:
        return str(error)
    except SystemExit:
        return "--logits-processor: a module exits as it is imported"
    return None


if __name__ == "__main__":
    # The answer is the last line, since the user's code may print its own, even at the exit.
    print(f"\n{json.dumps(refusal(sys.argv[1:]))}", flush=True)
    os._exit(0)
