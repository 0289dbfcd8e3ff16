"""Every key of a graph file. Reading, checking and the JSON Schema all follow from these models.

A model's docstring is the description that editors show.
"""

from collections.abc import Callable
from typing import Any, Literal, Self, get_args

from pydantic import model_validator

from baton.balance.settings import BalanceSettings
from baton.frontend.settings import FrontendSettings
from baton.gateways.settings import GatewaySettings
from baton.graph.spec.fields import (
    Environment,
    Keys,
    choice,
    named,
    number,
    secret,
    section_or_off,
    text,
    words,
)
from baton.graph.spec.graph import MAX_GPUS, MAX_REPLICAS, Secret
from baton.graph.spec.quoting import split_arguments
from baton.graph.spec.variables import NAME
from baton.settings.schema.validators import SchemaAsWritten
from baton.settings.schema.values import to_float
from baton.settings.worker import Role, WorkerSettings

RestartPolicy = Literal["on-failure", "always", "never"]
Words = tuple[str, ...] | None

_LABEL = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
_LABEL_RULE = "name has up to 63 letters, digits, '-' and '_'"
_NOT_A_VARIABLE = "this is not the name of an environment variable"
_STATE_DIR = {"state-dir": "`baton up --state-dir`"}


def _env(whose: str) -> Any:
    return named(f"Environment variables for {whose}.", NAME, _NOT_A_VARIABLE)


class SecretKeys(Keys):
    """Where Kubernetes keeps it. A name alone is the Secret's."""

    short_form = "name"

    name: str | None = text("The Secret.", r"[a-z0-9][a-z0-9.-]*", "a name in lower case")
    key: str | None = text("Its key. By default the variable's name.", r"[\w.-]+", "a Secret's key")


class NodeKeys(Keys):
    """One machine."""

    address: str | None = text(
        "The IP address or host name by which other nodes reach it. By default its name.",
        r"[A-Za-z0-9_][A-Za-z0-9_.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*",
        "an IP address or a host name, with no port",
    )
    gpus: int | None = number(None, "How many GPUs to use there. By default all.", 0, MAX_GPUS)
    ssh: str | None = text(
        "What to give `ssh`. By default the address.", r"[^-\s]\S*", "[USER@]HOST"
    )
    ssh_options: Words = words("More arguments for `ssh`.", split_arguments)
    python: str | None = text("The interpreter that has Baton there.")
    workdir: str | None = text("The folder to start in there.")
    env: Environment = _env("its processes")


class NatsKeys(Keys):
    """Where NATS is. A URL alone is its `address`."""

    short_form = "address"

    address: Words = words("Its URL, or a list of them, if it already runs.")
    node: str | None = text("The node on which Baton starts it. By default the first frontend's.")
    port: int | None = number(None, "Its port. By default 4222.", 1, 65535)


class EtcdKeys(NatsKeys):
    """Where etcd is. A URL alone is its `address`."""

    # The three ports after it are the defaults for its peers and for the event broker.
    port: int | None = number(None, "Its port for clients. By default 2379.", 1, 65535 - 3)
    peer_port: int | None = number(None, "Its port for peers. By default the next one.", 1, 65535)


class DiscoveryKeys(Keys):
    """How the processes find each other."""

    etcd: EtcdKeys | None = None
    nats: NatsKeys | None = None
    events_port: int | None = number(
        None, "The first of the event broker's two. By default etcd's + 2.", 1, 65535 - 1
    )


class FrontendKeys(Keys):
    """The frontend's flags, without the dashes, and where it runs."""

    settings = FrontendSettings
    set_elsewhere = _STATE_DIR | {"inner-port": "`port`, and Baton chooses the one behind it"}

    node: Words = words("The node that the frontends run on.")
    nodes: Words = words("The nodes that the frontends go round.")
    replicas: int | None = number(
        None, "How many. By default one for each node named here.", 1, MAX_REPLICAS
    )
    env: Environment = _env("the frontends")


class GatewayKeys(Keys):
    """The gateway's flags, without the dashes. One runs on each node that has a frontend."""

    settings = GatewaySettings
    set_elsewhere = _STATE_DIR | {
        "frontend-url": "the graph's own `frontend`",
        "open": "the frontend's port, which has an open gateway",
        "no-open": "`gateway: off`",
    }

    api_key: Secret | None = secret("The key that clients must send. By default BATON_API_KEY.")


class BalanceKeys(Keys):
    """The balancer's flags, without the dashes."""

    settings = BalanceSettings
    set_elsewhere = _STATE_DIR


class ArgsKeys(Keys):
    """The worker's flags, without the dashes."""

    settings = WorkerSettings
    set_elsewhere = _STATE_DIR | {
        "model": "the group's or the graph's own `model`",
        "model-path": "the group's or the graph's own `model`",
        "disaggregation-mode": "the group's `role`",
        "dry-run": "`python -m worker --dry-run`",
    }


class GroupKeys(Keys):
    """Workers that are alike."""

    role: Role | None = choice(None, "Which part of a request they compute.", Role)
    model: str | None = text("Their model, in place of the graph's.")
    replicas: int | None = number(
        None, "How many. By default enough for the nodes named here.", 0, MAX_REPLICAS
    )
    args: ArgsKeys = ArgsKeys.model_construct()
    env: Environment = _env("the workers")
    restart: RestartPolicy = choice(
        "on-failure", "When one that ended is started again.", RestartPolicy
    )
    node: Words = words("The node that the workers run on.")
    nodes: Words = words("The nodes that the workers go round.")
    gpus: int | None = number(
        None, "The GPUs that each worker has to itself. 0 is the CPU.", 0, MAX_GPUS
    )
    nodes_per_worker: int = number(1, "The nodes that one TensorRT-LLM worker spans.", 1, 256)
    image: str | None = text("Their container image, in place of the graph's.")

    @model_validator(mode="wrap")
    @classmethod
    def _require_role(cls, item: Any, handler: Callable[..., Self], info: Any) -> Self:
        """Only if the group has no other mistake, which may be a misspelt `role`."""
        known = len(info.context)
        group = handler(item)
        if group.role is None and len(info.context) == known:
            problem = f"the group needs a role, one of {', '.join(get_args(Role))}"
            info.context.add(item.section, item.key, problem)
        return group


class GraphKeys(Keys):
    """Models, their frontends and their workers, on one machine or on several."""

    other_keys = ", and any that starts with x-, to hold anchors"

    name: str | None = text("Shown in the log. By default the file's name.")
    model: str | None = text("A Hugging Face name or a folder, for groups that name no model.")
    image: str | None = text("The container image, for Kubernetes.")
    secrets: dict[str, SecretKeys] = named(
        "Variables that hold secrets. Every process gets them, and no file or command line does.",
        NAME,
        _NOT_A_VARIABLE,
        takes_list=True,
    )
    env: Environment = _env("every process")
    nodes: dict[str, NodeKeys] = named(
        "The machines, by name. Without any, the graph runs on this one.",
        _LABEL,
        f"a node's {_LABEL_RULE}",
    )
    discovery: DiscoveryKeys = DiscoveryKeys.model_construct()
    frontend: FrontendKeys = FrontendKeys.model_construct()
    gateway: GatewayKeys | None = section_or_off(
        "A guarded port beside the frontend's. `off` leaves the frontend with no gateway at all."
    )
    balance: BalanceKeys | None = None
    workers: dict[str, GroupKeys] = named(
        "The groups of workers, by name.", _LABEL, f"a group's {_LABEL_RULE}"
    )
    heartbeat_seconds: float = number(
        5, "A process that stands still for this long is killed. 0 watches none.", 0, 3600, to_float
    )
    start_seconds: float = number(
        3600,  # a large model loads and compiles for many minutes
        "A process that is not ready after this long is killed. 0 is no limit.",
        0,
        86400,
        to_float,
    )

    @property
    def gateway_is_off(self) -> bool:
        """An empty `gateway` reads as a section, so only `off` leaves a written key without one."""
        return self.gateway is None and "gateway" in self.model_fields_set


def json_schema() -> dict[str, Any]:
    schema = GraphKeys.model_json_schema(schema_generator=SchemaAsWritten)
    schema["properties"]["$schema"] = {"type": "string"}
    schema["$defs"]["GroupKeys"] |= {"type": "object", "required": ["role"]}
    return {
        "$schema": SchemaAsWritten.schema_dialect,
        "title": "A Baton graph",
        **schema,
        "type": "object",
        "required": ["workers"],
        "patternProperties": {"^x-": {"description": "Ignored: a place for anchors."}},
    }
