"""The probe runs for real, on small packages that stand where TensorRT-LLM and torch would."""

import re
import sys

import pytest

from baton.errors import BatonError
from baton.settings.resolve import resolve
from tests.support.plans import by_name, plan_of
from tests.support.processes import run_module

LLM_ARGS = """
import enum
from pathlib import Path
from typing import Literal, Optional
from pydantic import BaseModel, PositiveInt

class Policy(enum.StrEnum):
    FRESH = "FRESH"

class Moe(BaseModel):
    backend: Literal["CUTLASS", "WIDEEP"] = "CUTLASS"

class Unlisted(BaseModel):
    known: int = 0

class TorchLlmArgs(BaseModel):
    revision: str | Path | None = None
    brand_new: Optional[PositiveInt] = None
    sizes: list[PositiveInt] = []
    policy: Policy = Policy.FRESH
    sampler_type: str = "auto"
    moe_config: Optional[Moe] = None
    unlisted: Unlisted = Unlisted()
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(gpus=1, init="print('a banner', end=''); __version__ = '9.9'", llm_args=""):
        (tmp_path / "tensorrt_llm" / "llmapi").mkdir(parents=True)
        (tmp_path / "tensorrt_llm" / "__init__.py").write_text(init)
        (tmp_path / "tensorrt_llm" / "llmapi" / "llm_args.py").write_text(llm_args)
        (tmp_path / "torch.py").write_text(f"class cuda:\n  device_count = lambda: {gpus}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "tensorrt_llm", raising=False)

    return write


@pytest.mark.parametrize(
    ("installed", "engine", "reason"),
    [
        ({}, "trtllm", "TensorRT-LLM 9.9 imports, and a GPU is visible"),
        ({"gpus": 0}, "builtin", "no GPU is visible"),
        ({"init": "raise OSError('no libmpi')"}, "builtin", "does not import (OSError: no libmpi)"),
        ({"init": "import os; os._exit(7)"}, "builtin", "with status 7"),
    ],
)
def test_auto_says_which_engine_and_why(install, installed, engine, reason):
    install(**installed)
    resolved = resolve(["--model", "m"], {})
    assert resolved.engine == engine
    assert reason in resolved.engine_reason
    assert "tensorrt_llm" not in sys.modules


@pytest.mark.parametrize(
    ("init", "error"),
    [
        ("raise OSError('no libmpi')", "OSError: no libmpi"),
        ("import a_missing_module", "No module named 'a_missing_module'"),
        (
            "import os; os.write(2, b'MPI_Init failed\\n-----\\n'); os._exit(7)",
            "7: MPI_Init failed",
        ),
    ],
)
def test_a_package_that_does_not_import_is_never_passed_over_in_silence(install, init, error):
    install(init=init)
    [warning] = resolve(["--model", "m"], {}).notices
    assert error in warning and "built-in engine" in warning
    with pytest.raises(BatonError, match=error):
        resolve(["--model", "m", "--engine", "trtllm"], {})
    worker = by_name(plan_of("workers: {d: {role: decode, gpus: 2}}", gpus="01"))["d-0"].worker
    assert (worker.engine, worker.notices) == ("builtin", resolve(["--model", "m"], {}).notices)


def test_the_worker_logs_that_warning(install, tmp_path):
    install(init="raise OSError('no libmpi')")
    result = run_module("worker", "--model=m", "--dry-run", env={"PYTHONPATH": tmp_path})
    assert re.search("WARN.*OSError: no libmpi", result.stderr)


def test_a_package_that_is_absent_gets_no_warning(worker):
    assert not [notice for notice in worker(engine="auto").notices if "TensorRT-LLM" in notice]


def test_auto_on_the_cpu_is_the_built_in_engine(install):
    install()
    assert resolve(["--model", "m", "--device", "cpu"], {}).engine == "builtin"


def test_auto_with_exact_numerics_is_the_built_in_engine(install):
    install()
    resolved = resolve(["--model", "m"], {"BATON_NUMERICS": "exact"})
    assert (resolved.engine, resolved.engine_args["numerics"]) == ("builtin", "exact")
    assert resolved.engine_reason == "--numerics is exact, which TensorRT-LLM does not offer"
    assert resolve(["--model", "m", "--numerics", "fast"], {}).engine == "trtllm"


def test_tensorrt_llm_refuses_exact_numerics_and_takes_the_others(worker, refusal):
    assert refusal("--numerics", "exact").startswith("--numerics exact: TensorRT-LLM")
    assert worker("--numerics", "fast").spec == worker("--numerics", "auto").spec == worker().spec


def test_the_code_of_transformers_needs_the_built_in_engine(install, refusal):
    install()
    resolved = resolve(["--model", "m", "--model-impl", "transformers"], {})
    assert (resolved.engine, resolved.engine_args["model_impl"]) == ("builtin", "transformers")
    assert "use --engine builtin" in refusal("--model-impl", "transformers")


def test_a_limit_on_pauses_needs_the_built_in_engine_and_a_host_cache_does_not(install):
    install()
    resolved = resolve(["--model", "m", "--max-pause-ms", "25"], {})
    assert resolved.engine == "builtin"
    assert resolved.engine_reason == "--max-pause-ms is 25, which TensorRT-LLM does not offer"
    assert resolve(["--model", "m", "--host-cache-gb", "1"], {}).engine == "trtllm"
    with pytest.raises(BatonError, match=r"^--max-pause-ms 12\.5: TensorRT-LLM"):
        resolve(["--model", "m", "--engine", "trtllm", "--max-pause-ms", "12.5"], {})


def test_without_the_package_only_a_dry_run_can_ask_for_it(worker, refusal):
    assert worker(engine="auto").engine_reason == "TensorRT-LLM is not installed"
    assert worker().engine == "trtllm"
    assert "TensorRT-LLM is not installed; install it" in refusal("--no-dry-run")


def test_the_installed_release_overrules_the_listing(install, tmp_path):
    install(llm_args=LLM_ARGS)
    file = tmp_path / "engine.yaml"
    argv = ["--model", "m", "--extra-engine-args", str(file)]
    file.write_text(
        "{brand_new: '3', sizes: ['1'], policy: fresh, sampler_type: TorchSampler, revision: 1.10,"
        " moe_config: {backend: WIDEEP}, unlisted: {anything: 1}}"
    )
    expected = {
        "brand_new": 3,
        "sizes": [1],
        "policy": "FRESH",
        "sampler_type": "TorchSampler",
        "revision": "1.10",
        "moe_config": {"backend": "WIDEEP"},
        "unlisted": {"anything": 1},
    }
    args = resolve(argv, {}).engine_args
    assert {key: args[key] for key in expected} == expected
    file.write_text("print_iter_log: true")
    with pytest.raises(BatonError, match="unknown key 'print_iter_log'"):
        resolve(argv, {})
