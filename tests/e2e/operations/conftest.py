import pytest
import yaml

from tests.support.graphs import group, running_graph
from tests.support.processes import ROOT
from tests.support.stalls import STALLS


@pytest.fixture(scope="package")
def router_graph(tmp_path_factory, tiny_model):
    """graphs/disagg_router.yaml, with the tiny model and JSON logs."""
    shipped = yaml.safe_load((ROOT / "graphs" / "disagg_router.yaml").read_text())
    args = STALLS | {"num-kv-blocks": 512, "health-check-seconds": 0.5}
    args |= {"host-cache-gb": 0.05, "speculative-tokens": 2}  # the dashboard has panels for both
    workers = {name: group(args=args, **keys) for name, keys in shipped["workers"].items()}
    env = {"DYN_LOGGING_JSONL": "1", "BATON_LOG_REQUESTS": "1"}
    folder = tmp_path_factory.mktemp("router")
    with running_graph(folder, tiny_model, workers, shipped["frontend"], env) as graph:
        yield graph
