"""A logits processor by which a prompt's first token makes its steps slow, or endless."""

import time

STALLS = {"logits-processor": "tests.support.stalls:factory"}
SLOW_TOKEN, ENDLESS_TOKEN = 1, 2
_SECONDS = {SLOW_TOKEN: 0.05, ENDLESS_TOKEN: 3600}


def factory(info):
    return lambda prompt_ids, *_: time.sleep(_SECONDS.get(prompt_ids[0], 0))
