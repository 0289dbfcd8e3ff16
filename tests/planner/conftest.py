import argparse
import json

import pytest

from baton.cli import plan
from baton.planner import command
from baton.planner.profile import find_profile


@pytest.fixture(autouse=True)
def keep_signal_handlers(monkeypatch):
    monkeypatch.setattr(command, "STOP_SIGNALS", ())


@pytest.fixture
def run_plan(capsys):
    def run(flags, *more):
        parser = argparse.ArgumentParser()
        plan.add_arguments(parser)
        plan.run(parser.parse_args(["--jobs", "1", *flags.split(), *map(str, more)]))
        return capsys.readouterr().out

    return run


@pytest.fixture
def made_up(tmp_path):
    """Writes step times of no real model: 40 ms to read the weights, and 0.2 ms for each token."""

    def write(size, name="made-up", blocks=None, engine=None, **settings):
        file = json.loads(find_profile("h100-llama-3.1-8b").read_text())
        file["settings"] |= {"shape": name, **settings}
        file["engine"] |= {"num_blocks": blocks or 2000 * size} | (engine or {})
        for step in file["decode"]:
            step["ms"] = 1 + (40 + step["batch"] * (0.05 + step["context"] * 1e-4)) / size
        for step in file["prompt_steps"]:
            step["ms"] = 1 + max(40, 0.2 * (step["tokens"] + step["streams"])) / size
        if size > 1:
            file["tensor_parallel_size"] = size
            file["share"] = {"layers": 32, "hidden_size": 4096, "vocab_size": 128_000}
            file["share"] |= {"dtype": "bfloat16", "kv_heads": 1, "kv_pool_bytes": 1}
        path = tmp_path / f"{name}-{size}-{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(file))
        return str(path)

    return write
