"""The frontend's memory under prompts that never repeat, beside workers that have no model.

python -m tests.frontend.memory TOKENIZER_FOLDER [--seconds S] [--rate R] [--chat] [FRONTEND FLAGS]
"""

import argparse
import json
import random
import string
import tempfile
import time

import psutil

from baton.runtime.fetch import fetch
from tests.support.toy_worker import MODEL, toy_frontend, toy_workers

_PROMPT_TOKENS = 400
_REPORTS = 24


def _send(url, chat, rng):
    if chat:  # a character is a token of the tests' tokenizer
        text = "".join(rng.choices(string.ascii_lowercase + " " * 5, k=_PROMPT_TOKENS))
        path, body = "chat/completions", {"messages": [{"role": "user", "content": text}]}
    else:
        path, body = "completions", {"prompt": rng.choices(range(5, 250), k=_PROMPT_TOKENS)}
    body = json.dumps(body | {"model": MODEL, "max_tokens": 1})
    status, text = fetch(f"{url}/v1/{path}", 60, body, {"Content-Type": "application/json"})
    assert status == 200, text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seconds", type=float, default=720)
    parser.add_argument("--rate", type=float, default=20, help="requests a second")
    parser.add_argument("--chat", action="store_true", help="send text in place of token ids")
    arguments, flags = parser.parse_known_args()
    rng, count = random.Random(0), int(arguments.seconds * arguments.rate)
    with (
        tempfile.TemporaryDirectory() as state,
        toy_workers(state, arguments.folder, ("prefill", "decode")),
        toy_frontend(state, *flags) as frontend,
    ):
        process, started = psutil.Process(frontend.process.pid), time.monotonic()
        print("seconds requests MiB")
        for sent in range(1, count + 1):
            time.sleep(max(0, started + sent / arguments.rate - time.monotonic()))
            _send(frontend.url, arguments.chat, rng)
            if sent % (count // _REPORTS) == 0:
                memory = process.memory_info()
                mib = (memory.rss - memory.shared) / 2**20
                print(f"{time.monotonic() - started:7.0f} {sent:8} {mib:.1f}", flush=True)


if __name__ == "__main__":
    main()
