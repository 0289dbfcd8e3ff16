"""A logits processor that slows an engine down, so that a test can act in mid-request."""

import time

SLOW = {"logits-processor": "tests.support.slow_tokens:factory"}
A_LITTLE_SLOW = {"logits-processor": "tests.support.slow_tokens:a_little"}


def factory(info):
    return lambda *_: time.sleep(0.02)


def a_little(info):
    return lambda *_: time.sleep(0.008)
