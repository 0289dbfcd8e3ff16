"""The device's roofline: its copy bandwidth, and a model's matrix products with nothing else."""

import functools
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch.nn import functional

from baton.bench.jobs import Roofline, RooflineJob, serve_job
from baton.engines.builtin.executor.device import choose_device, choose_dtype
from baton.engines.builtin.layers.cpu_linear import CpuLinear
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.registry import read_config
from baton.engines.builtin.models.sharding import Sharding
from baton.engines.builtin.ranks.group import RankGroup
from baton.runtime.hub import model_folder

_COPY_BYTES = {"cpu": 2**28, "cuda": 2**31}  # much larger than the last-level cache
_MIN_SECONDS = 0.5
_MIN_RUNS = 5

_Matmul = Callable[[torch.Tensor], torch.Tensor]


def matrix_shapes(config: ModelConfig, num_ranks: int = 1) -> list[tuple[int, int]]:
    """(outputs, inputs) of rank 0's products, with QKV and gate-up fused. The head is last."""
    share = Sharding(config, RankGroup(0, num_ranks))
    hidden, mlp = config.hidden_size, len(share.mlp(config.intermediate_size))
    queries = len(share.heads) * config.head_size
    keys = len(share.kv_heads) * config.head_size
    layer = [(queries + 2 * keys, hidden), (hidden, queries), (2 * mlp, hidden), (hidden, mlp)]
    return [*layer * config.num_hidden_layers, (len(share.vocabulary), hidden)]


class _Matrices:
    """Every layer has its own weights, so that they do not stay in the processor's caches."""

    def __init__(
        self, config: ModelConfig, num_ranks: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._device = device
        self._random = functools.partial(torch.randn, device=device, dtype=dtype)
        self._is_16_bit = config.checkpoint_dtype in ("bfloat16", "float16")
        shapes = matrix_shapes(config, num_ranks)
        self.num_bytes = sum(outputs * inputs for outputs, inputs in shapes) * dtype.itemsize
        self._matmuls = [(self._matmul(shape), shape[1]) for shape in shapes]

    def seconds(self, rows: int, *, head: bool) -> float:
        matmuls = self._matmuls if head else self._matmuls[:-1]
        inputs = {width: self._random(rows, width) for width in {width for _, width in matmuls}}

        def step() -> None:
            for matmul, width in matmuls:
                matmul(inputs[width])

        return _median_seconds(_in_cuda_graph(step) if self._device.type == "cuda" else step)

    def _matmul(self, shape: tuple[int, int]) -> _Matmul:
        weight = self._random(shape).mul_(shape[1] ** -0.5)
        if self._device.type == "cpu":
            return CpuLinear(weight.bfloat16().to(weight.dtype) if self._is_16_bit else weight)
        return functools.partial(functional.linear, weight=weight)


def _in_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    # cuBLAS sets itself up on first use in a stream, which it may not do during a capture.
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return _synchronized(graph.replay)


def _synchronized(launch: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        launch()
        torch.cuda.synchronize()

    return run


def _median_seconds(run: Callable[[], object]) -> float:
    run()
    times: list[float] = []
    deadline = time.perf_counter() + _MIN_SECONDS
    while (started := time.perf_counter()) < deadline or len(times) < _MIN_RUNS:
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _copy_rate(device: torch.device) -> float:
    source = torch.rand(_COPY_BYTES[device.type] // 4, device=device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    return (
        2 * source.nbytes / _median_seconds(_synchronized(copy) if device.type == "cuda" else copy)
    )


@torch.inference_mode()
def _run_job(job: RooflineJob, emit: Callable[[object], None]) -> None:
    model_options = job.model_options
    folder = model_folder(model_options.model, model_options.revision, weights=False)
    config = read_config(folder, model_options.model)
    is_fp8 = config.has_fp8_weights or model_options.quantization
    if is_fp8 or not config.is_native or config.routing is not None:
        return  # its products are not those of `matrix_shapes`
    device = choose_device(model_options.device)
    dtype = choose_dtype(model_options.dtype, config.checkpoint_dtype, device)
    rate = _copy_rate(device)
    matrices = _Matrices(config, job.tensor_parallel_size, device, dtype)
    matmuls = {batch: matrices.seconds(batch, head=True) * 1e3 for batch in job.batches}
    prefill_rate = job.prefill_tokens / matrices.seconds(job.prefill_tokens, head=False)
    method = "cuBLAS in a CUDA graph" if device.type == "cuda" else "packed as in the engine"
    emit(
        Roofline(
            copy_bytes_per_second=rate,
            weight_bytes=matrices.num_bytes,
            weights_read_ms=matrices.num_bytes / rate * 1e3,
            products_ms=matmuls,
            prefill_tokens=job.prefill_tokens,
            prefill_tokens_per_second=prefill_rate,
            method=method,
        )
    )


if __name__ == "__main__":
    sys.exit(serve_job(RooflineJob, _run_job))
