"""The `mpirun` command of a worker that spans nodes, with one rank for each GPU.

Open MPI starts a rank on another node with little more than a login's variables. So every rank
begins in `mpi_rank`, which applies its node's setup. That setup travels in a variable, which keeps
secrets off command lines.
"""

import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from baton.errors import BatonError
from baton.graph.plan import mpi_rank
from baton.graph.plan.context import PlanContext
from baton.graph.plan.launch import Launch
from baton.graph.plan.secret_scope import private_variables
from baton.graph.spec.graph import Group, Node
from baton.graph.ssh.messages import forwarded_variables

# The interpreter may need these before it can apply the rest.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
# With those that the ssh launcher forwards, they are what the engine and its libraries read.
_RANK_PREFIXES = (
    *_SEARCH_PATHS,
    *("LD_PRELOAD", "LIBRARY_PATH", "CPATH", "XDG_CACHE_HOME", "HF_", "TRANSFORMERS_"),
    *("PYTHON", "TORCH", "PYTORCH_", "TRITON_", "FLASHINFER_", "OMP_", "CUDA_", "CUBLAS_"),
    *("FI_", "GLOO_", "NVSHMEM_", "UCC_"),
)


def under_mpirun(context: PlanContext, group: Group, launch: Launch) -> Launch:
    """TensorRT-LLM's launcher runs the worker on rank 0, and an engine on every rank."""
    nodes = [context.graph.nodes[name] for name in launch.nodes]
    # Given its whole path, `mpirun` looks for its daemon in the same place on the other nodes.
    mpirun = shutil.which("mpirun", path={**context.environ, **launch.env}.get("PATH", ""))
    # Containers run as root, and a Slurm job of one task a node has fewer slots than GPUs.
    options = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
    first = _node_arguments(context, launch, 0, (sys.executable,))
    others: list[str] = []
    for index, node in enumerate(nodes[1:], 1):
        # The launcher is given a command on every rank, though it runs only that of rank 0.
        others += (":", *_node_arguments(context, launch, index, _interpreter(node)), "true")
    setups = {
        f"{mpi_rank.SETUP_PREFIX}{index}": _setup(context, group, node, nodes).encode()
        for index, node in enumerate(nodes)
    }
    wrapper = (mpirun or "mpirun", *options, *first)
    return replace(launch, wrapper=wrapper, wrapper_end=tuple(others), wrapper_env=setups)


def _node_arguments(
    context: PlanContext, launch: Launch, index: int, python: Sequence[str]
) -> tuple[str, ...]:
    """The words that start the ranks of one node."""
    assert launch.gpus
    slots = launch.gpus // len(launch.nodes)
    address = context.graph.nodes[launch.nodes[index]].address
    variable = f"{mpi_rank.SETUP_PREFIX}{index}"
    names = [name for name in _SEARCH_PATHS if name in context.environ or name in launch.env]
    return (
        *("-n", str(slots), "--host", f"{address}:{slots}"),
        *(word for name in (*names, variable) for word in ("-x", name)),
        *(*python, "-P", "-m", mpi_rank.__name__, variable, "trtllm-llmapi-launch"),
    )


def _interpreter(node: Node) -> tuple[str, ...]:
    if node.python and node.python.startswith("~/"):  # only that node knows its home
        return "/bin/sh", "-c", 'exec "$HOME/$0" "$@"', node.python.removeprefix("~/")
    return (node.python or sys.executable,)


def _setup(
    context: PlanContext, group: Group, node: Node, nodes: Sequence[Node]
) -> mpi_rank.RankSetup:
    first = nodes[0]
    environment = context.environment(node.name).overridden_by(group.env, group.secrets)
    if node is first:
        # Its ranks inherit all that the worker is given, but `mpirun` reorders the search paths.
        given = context.environ_with(environment)
        paths = {name: given[name] for name in _SEARCH_PATHS if name in given}
        return mpi_rank.RankSetup(node.name, node.address, paths, {})
    for secret in environment.secrets.values():
        if secret.problem and context.runs_here(first.name) and secret in node.secrets.values():
            raise BatonError(secret.problem)
    private = private_variables(context.graph, environment.secrets.values())
    exported = {name: value for name, value in context.environ.items() if name not in private}
    # Under Slurm every rank inherits the first node's variables, so the other nodes undo them.
    undo = {name: (value, exported.get(name)) for name, value in first.env.items()}
    default_devices = {} if context.environ.get("UCX_NET_DEVICES") else {"UCX_NET_DEVICES": ""}
    variables = default_devices | _shared(exported) | environment.values
    return mpi_rank.RankSetup(node.name, node.address, variables, undo, node.workdir)


def _shared(environ: Mapping[str, str]) -> dict[str, str]:
    """The exported variables that hold for the ranks of every node."""
    return forwarded_variables(environ) | {
        name: value
        for name, value in environ.items()
        if name.startswith(_RANK_PREFIXES) and name != "CUDA_VISIBLE_DEVICES"
    }
