"""Every key of a graph file. Reading, checking and the JSON Schema all follow from these."""

from baton.balance.settings import BalanceSettings
from baton.frontend.settings import FrontendSettings
from baton.gateways.settings import GatewaySettings
from baton.graph.spec.graph import MAX_GPUS, MAX_REPLICAS, RESTART_POLICIES, ROLES
from baton.graph.spec.kinds import Choice, Kind, Number, Text, Words
from baton.graph.spec.sections import Named, Record
from baton.graph.spec.variables import NAME
from baton.settings.schema.json_schema import DEFINITIONS, Schema
from baton.settings.worker import WorkerSettings

_LABEL = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
_NOT_A_VARIABLE = "this is not the name of an environment variable"
_STATE_DIR = {"state-dir": "`baton up --state-dir`"}


def _port(help: str, spare: int = 0) -> Number:
    return Number(help, 1, 65535 - spare)


def _env(whose: str) -> Named:
    return Named(f"Environment variables for {whose}.", Text("Its value."), NAME, _NOT_A_VARIABLE)


def _placement(what: str) -> dict[str, Kind]:
    return {
        "node": Words(f"The node that {what} run on."),
        "nodes": Words(f"The nodes that {what} go round."),
    }


def _server(name: str, ports: dict[str, Kind]) -> Record:
    keys = {
        "address": Words(f"The URL of {name}, or a list of them, if it already runs."),
        "node": Text(f"The node on which Baton starts {name}. By default the first frontend's."),
    }
    return Record(f"Where {name} is. A URL alone is its `address`.", keys | ports, short="address")


SECRETS = Named(
    "Variables that hold secrets. Every process gets them, and no file or command line does.",
    Record(
        "Where Kubernetes keeps it. A name alone is the Secret's.",
        {
            "name": Text("The Secret.", r"[a-z0-9][a-z0-9.-]*", "a name in lower case"),
            "key": Text("Its key. By default the variable's name.", r"[\w.-]+", "a Secret's key"),
        },
        short="name",
    ),
    NAME,
    _NOT_A_VARIABLE,
    bare_names=True,
)
_NODE = Record(
    "One machine.",
    {
        "address": Text(
            "The IP address or host name by which other nodes reach it. By default its name.",
            r"[A-Za-z0-9_][A-Za-z0-9_.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*",
            "an IP address or a host name, with no port",
        ),
        "gpus": Number("How many GPUs to use there. By default all.", 0, MAX_GPUS),
        "ssh": Text("What to give `ssh`. By default the address.", r"[^-\s]\S*", "[USER@]HOST"),
        "ssh-options": Words("More arguments for `ssh`.", separator=r"\s+"),
        "python": Text("The interpreter that has Baton there."),
        "workdir": Text("The folder to start in there."),
        "env": _env("its processes"),
    },
)
_DISCOVERY = Record(
    "How the processes find each other.",
    {
        "etcd": _server(
            "etcd",
            {
                "port": _port("Its port for clients. By default 2379.", spare=3),
                "peer-port": _port("Its port for peers. By default the next one."),
            },
        ),
        "nats": _server("NATS", {"port": _port("Its port. By default 4222.")}),
        "events-port": _port(
            "The first of the event broker's two. By default etcd's + 2.", spare=1
        ),
    },
)
FRONTEND = Record(
    "The frontend's flags, without the dashes, and where it runs.",
    _placement("the frontends")
    | {
        "replicas": Number("How many. By default one for each node named here.", 1, MAX_REPLICAS),
        "env": _env("the frontends"),
    },
    FrontendSettings,
    _STATE_DIR,
)
GATEWAY = Record(
    "The gateway's flags, without the dashes. One runs on each node that has a frontend.",
    {"api-key": Text("The key that clients must send. By default BATON_API_KEY.")},
    GatewaySettings,
    _STATE_DIR | {"frontend-url": "the graph's own `frontend`"},
)
BALANCE = Record("The balancer's flags, without the dashes.", {}, BalanceSettings, _STATE_DIR)
ARGS = Record(
    "The worker's flags, without the dashes.",
    flags=WorkerSettings,
    elsewhere=_STATE_DIR
    | {
        "model": "the graph's own `model`",
        "model-path": "the graph's own `model`",
        "disaggregation-mode": "the group's `role`",
        "dry-run": "`python -m worker --dry-run`",
    },
)
_GROUP = Record(
    "Workers that are alike.",
    {
        "role": Choice("Which part of a request they compute.", ROLES),
        "replicas": Number(
            "How many. By default enough for the nodes named here.", 0, MAX_REPLICAS
        ),
        "args": ARGS,
        "env": _env("the workers"),
        "restart": Choice("When one that ended is started again.", RESTART_POLICIES),
        **_placement("the workers"),
        "gpus": Number("The GPUs that each worker has to itself. 0 is the CPU.", 0, MAX_GPUS),
        "nodes-per-worker": Number("The nodes that one TensorRT-LLM worker spans.", 1, 256),
        "image": Text("Their container image, in place of the graph's."),
    },
    required={"role": f"the group needs a role, one of {', '.join(ROLES)}"},
)
GRAPH = Record(
    "A model, its frontends and its workers, on one machine or on several.",
    {
        "name": Text("Shown in the log. By default the file's name."),
        "model": Text("A Hugging Face name or a folder."),
        "image": Text("The container image, for Kubernetes."),
        "secrets": SECRETS,
        "env": _env("every process"),
        "nodes": Named(
            "The machines, by name. Without any, the graph runs on this one.",
            _NODE,
            _LABEL,
            "a node's name has up to 63 letters, digits, '-' and '_'",
        ),
        "discovery": _DISCOVERY,
        "frontend": FRONTEND,
        "gateway": GATEWAY,
        "balance": BALANCE,
        "workers": Named(
            "The groups of workers, by name.",
            _GROUP,
            _LABEL,
            "a group's name has up to 63 letters, digits, '-' and '_'",
        ),
        "heartbeat-seconds": Number(
            "A process that stands still for this long is killed. 0 watches none.", 0, 3600, False
        ),
        "start-seconds": Number(
            "A process that is not ready after this long is killed. 0 is no limit.", 0, 86400, False
        ),
    },
    also=", and any that starts with x-, to hold anchors",
)


def json_schema() -> Schema:
    schema = GRAPH.schema()
    schema["properties"]["$schema"] = {"type": "string"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A Baton graph",
        **schema,
        "type": "object",
        "required": ["workers"],
        "patternProperties": {"^x-": {"description": "Ignored: a place for anchors."}},
        "$defs": DEFINITIONS,
    }
