"""Set-up for every part of the suite. More running graphs are in e2e/conftest.py."""

import ctypes
import gc
import os

import pytest

from tests.support.serving import SERVING

# Several graphs and a reference model share the cores here. By default, a thread of PyTorch spins
# while it waits for its team, which makes a pass of a model several times as costly on a busy core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A parallel run keeps every core busy, and a team of threads is then slower than one thread.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

_LASTING_GRAPHS = {
    *("split_graph", "unsplit_graph", "split_parrot", "unsplit_parrot", "router_graph"),
    *("runpod_worker", "smol_llm", "tiny_graph"),
}


def _has_gpu():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # no driver, so a small run is spared the seconds that torch takes to load
        return False
    import torch

    return torch.cuda.is_available()


_HAS_GPU = _has_gpu()

# Triton reads this as it is imported, which any test module may cause: each model of
# `transformers` brings it in. Only this file is loaded before them all.
if not _HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


def _names_tests(config):
    """Whether the command line says which tests to run."""
    has_paths = config.args_source == pytest.Config.ArgsSource.ARGS
    return has_paths or any(config.getoption(name, None) for name in ("keyword", "markexpr", "lf"))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    # Starting a graph takes seconds, so such a test is slow unless it says otherwise.
    for item in items:
        if item.nodeid.startswith(SERVING) and not item.get_closest_marker("quick"):
            item.add_marker("slow")
    yield
    if not (config.getoption("all") or _names_tests(config)):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item)])
        items[:] = [item for item in items if not _is_slow(item)]
    _put_lasting_graphs_last(items)


def _is_slow(item):
    return item.get_closest_marker("slow") is not None


def _put_lasting_graphs_last(items):
    """Even idle, these graphs slow every other test's starts."""
    sharing = {item.path for item in items if _LASTING_GRAPHS.intersection(item.fixturenames)}
    items.sort(key=lambda item: item.path in sharing)


def pytest_collection_finish():
    """By now torch and transformers are loaded, whose objects every collection would visit."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """A few named tests start sooner in pytest's own process, and can show their output there."""
    return 0 if _names_tests(config) else 2


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from tests.support.parallel import ServingScheduling

    return ServingScheduling(config, log, _HAS_GPU)


def _restore_environment():
    """Engines and commands set variables, which every later test's processes would inherit."""
    before = dict(os.environ)
    yield
    # Only what differs is touched, since native threads may be reading the rest.
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())


_module_environment = pytest.fixture(autouse=True, scope="module")(_restore_environment)
_test_environment = pytest.fixture(autouse=True)(_restore_environment)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small random Llama, for tests in which the text does not matter."""
    from tests.support.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def tiny_graph(tmp_path_factory, tiny_model):
    """A split graph for tests that need no sensible text."""
    from tests.support.graphs import running_graph, split

    workers = split({"num-kv-blocks": 48})  # three quarters of the context
    with running_graph(tmp_path_factory.mktemp("tiny"), tiny_model, workers) as graph:
        yield graph
