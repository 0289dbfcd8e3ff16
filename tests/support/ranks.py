"""Processes that form a real group of ranks, and run whatever function a test gives them."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import psutil

FOLLOWER = "baton.engines.builtin.ranks.follower_main"
# Tiny, and fit for 2, 4 and 8 ranks. From 4 on, the KV heads are repeated.
WIDE_SHAPE = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2}

_group = None


def _join(store, rank, size, device, shares_device):
    global _group
    os.environ["TQDM_DISABLE"] = "1"
    import torch

    from baton.engines.builtin.executor.device import choose_device
    from baton.engines.builtin.ranks.collectives import join

    torch.set_num_threads(1)
    _group = join(store, rank, size, choose_device(device), True, shares_device)


def _call(function, arguments, options):
    import torch

    with torch.inference_mode():
        return function(_group, *arguments, **options)


@contextlib.contextmanager
def rank_processes(folder, size, device="cpu", shares_device=False):
    """Yields `run(function, ...)`, which gives each rank's result of `function(group, ...)`."""
    context = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, context) for _ in range(size)]
    pids = [future.result() for future in [pool.submit(os.getpid) for pool in pools]]

    def run(function, *arguments, **options):
        futures = [pool.submit(_call, function, arguments, options) for pool in pools]
        return [future.result(120) for future in futures]

    try:
        joins = [
            pool.submit(_join, folder / "store", rank, size, device, shares_device)
            for rank, pool in enumerate(pools)
        ]
        for future in joins:
            future.result(120)
        run.size = size
        yield run
    finally:
        for pid, pool in zip(pids, pools, strict=True):  # a rank may wait for one that failed
            psutil.Process(pid).kill()
            pool.shutdown()


def followers_of(pid):
    """The processes of the ranks from 1 on under that one, by rank."""
    found = {}
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if FOLLOWER in (words := child.cmdline()):
                found[child] = int(words[words.index(FOLLOWER) + 1])
    return sorted(found, key=found.get)


def sharded_logits(group, folder, prompts, chunk_sizes=(1, 1, 7, 40), **options):
    """Every position's logits, and the model's fingerprint."""
    import torch

    from baton.engines.builtin.models.loader import load_model
    from baton.engines.builtin.options import BuiltinOptions
    from tests.support.paged import paged_logits

    options = {"device": "cpu", "dtype": "float32", "tensor_parallel_size": group.size} | options
    model = load_model(BuiltinOptions(str(folder), **options), ranks=group)
    logits = torch.cat(paged_logits(model, prompts, chunk_sizes=chunk_sizes))
    return logits.numpy(), model.fingerprint


def sums_of_rows(group, counts, device="cpu"):
    """For each count, the sum of every rank's first that many rows. Also this rank's rows."""
    import torch

    generator = torch.Generator().manual_seed(group.rank)
    rows = torch.randn(max(counts), 1024, generator=generator)
    sums = [group.sum(rows[:count].to(device, copy=True)).cpu().numpy() for count in counts]
    return sums, rows.numpy()


def replayed_collectives(group):
    """The backend, and the mean of each collective's result for inputs of 1, 2 and 3."""
    import torch

    from baton.engines.builtin.ranks.collectives import MAX_GATHERED_BYTES

    small, large = (torch.zeros(size, device="cuda") for size in (1024, MAX_GATHERED_BYTES))

    def step():
        group.broadcast(copy := small.clone())
        sums = (group.sum(small + 0), group.sum(large + 0), group.sum_in_any_order(small + 0))
        return torch.stack([each.mean() for each in (copy, *sums, group.gather(small))])

    graph, results = torch.cuda.CUDAGraph(), []
    step()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        means = step()
    for value in (1, 2, 3):
        small.fill_(value)
        large.fill_(value)
        graph.replay()
        group.gather(small)  # the engine mixes graphs with calls outside them
        results.append(means.tolist())
    return torch.distributed.get_backend(), results


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
