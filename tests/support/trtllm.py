"""The TensorRT-LLM adapter for a test: on each release of the fake, and on the real package."""

import contextlib
import functools
import importlib.util
import json
import os
import sys
import threading
from pathlib import Path
from unittest import mock

from baton.contract import EngineSpec
from baton.engines.trtllm.factory import create
from baton.settings import engine_choice
from baton.settings.resolve import resolve
from baton.settings.trtllm_probe import describe

FAKES = Path(__file__).parents[1] / "fakes"
CURRENT, LEGACY = RELEASES = ("1.3.0rc29", "1.2.1")
REAL = "installed"
HAS_REAL = importlib.util.find_spec("tensorrt_llm") is not None
EVERY_RELEASE = (*RELEASES, REAL) if HAS_REAL else RELEASES
# TensorRT-LLM has no kernels for the tiny model's shape.
REAL_MODEL = os.environ.get("TEST_TRTLLM_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")

_FLAGS = {"block_size": "kv_block_size", "num_blocks": "num_kv_blocks"}
_import_lock = threading.Lock()


class TrtllmKit:
    """An engine kit, as in `tests.support.engines`."""

    def __init__(self, release, folder):
        self._release = release
        self._model = REAL_MODEL if release == REAL else folder

    def spec(self, role="aggregated", **limits):
        limits = {"num_blocks": 256} | limits
        flags = [f"--{_FLAGS.get(name, name).replace('_', '-')}={v}" for name, v in limits.items()]
        args = {"enable_chunked_prefill": True}
        if "sampler_type" in (_installation(self._release).keywords or {}):
            args["sampler_type"] = "TRTLLMSampler"  # that release's default one ignores seeds
        flags.append(f"--override-engine-args={json.dumps(args)}")
        return worker_spec(self._release, self._model, role, *flags)


def worker_spec(release, model, role, *flags):
    """The engine that `python -m worker` would start with these flags, on this release."""
    mode = "agg" if role == "aggregated" else role
    argv = [
        "--engine=trtllm",
        f"--model-path={model}",
        f"--disaggregation-mode={mode}",
        "--dry-run",
    ]
    with mock.patch.object(engine_choice, "probe", return_value=_installation(release)):
        spec = resolve([*argv, *map(str, flags)], {}).spec
    if release == REAL:
        return spec
    return EngineSpec(f"{__name__}:create_on_fake", {"release": release, "options": spec.options})


@functools.cache
def _installation(release):
    """What a worker's probe finds, without the seconds that its child process takes each time."""
    if release == REAL:
        return engine_choice.probe(os.environ)
    with fake_package(release):
        keywords = describe(importlib.import_module("tensorrt_llm.llmapi").TorchLlmArgs)
    return engine_choice.Installation(version=release, keywords=keywords)


def create_on_fake(options, emit):
    with fake_package(options["release"]):
        return create(options["options"], emit)


def fake_environment(release):
    """The variables under which a new process imports this release."""
    if release == REAL:
        return {}
    path = os.pathsep.join(filter(None, [str(FAKES), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "FAKE_TRTLLM_RELEASE": release}


@contextlib.contextmanager
def fake_package(release):
    """Make the fake importable for a while only: other tests must not find it installed."""
    with _import_lock, mock.patch.dict(os.environ, FAKE_TRTLLM_RELEASE=release):
        installed = _unload()
        sys.path.insert(0, str(FAKES))
        try:
            yield
        finally:
            sys.path.remove(str(FAKES))
            _unload()
            sys.modules.update(installed)


def _unload():
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "tensorrt_llm"]
    return {name: sys.modules.pop(name) for name in names}
