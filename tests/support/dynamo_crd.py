"""What Dynamo's CRD and its operator ask of the fields that Baton writes.

The schema is closed, so a field that Baton starts to write fails here until it has been looked up
too. The facts are from these commits of ai-dynamo/dynamo, under deploy/operator. None is known to
be the tag of 1.6.1: the CRD's mentions runtime 1.5.0, and the last is older.

006b6e1085b6  config/crd/bases/nvidia.com_dynamographdeployments.yaml, internal/dynamo/graph.go
003d1ee5de27  internal/webhook/validation/dynamographdeployment.go
028fa76368e1  internal/webhook/validation/shared_v1beta1.go
015d780ba9c3  internal/dynamo/backend_trtllm.go, for a worker that spans pods
"""

import jsonschema

_COMBINED_NAME_LENGTH = 45
_SHORTEST_GRAPH_NAME = 8  # the operator shortens a graph's name to fit, but no further


def _record(required, optional=None):
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
    }


def _int32(minimum):
    return {"type": "integer", "minimum": minimum, "maximum": 2**31 - 1}


def _text(pattern):
    return {"type": "string", "pattern": rf"\A(?:{pattern})\Z"}


# The rest of a pod is Kubernetes' own type, which has its own schemas.
_POD = {
    "required": ["containers"],
    "properties": {
        "containers": {
            "items": {"required": ["name", "image"], "properties": {"image": {"minLength": 1}}},
            "contains": {"properties": {"name": {"const": "main"}}},
        }
    },
}
_COMPONENT = _record(
    {
        "name": _text(r"(?!-)[A-Za-z0-9-]{1,63}(?<!-)"),
        "type": {"enum": ["frontend", "worker", "prefill", "decode"]},
        # Admission needs it unless the image's tag is a version of Dynamo.
        "runtimeVersionOverride": _text(r"\.".join([r"(0|[1-9]\d{0,3})"] * 3)),
        "podTemplate": _record({"spec": _POD}),
    },
    {
        "replicas": _int32(0),
        "sharedMemorySize": _text(r"\d+[KMGT]i"),
        "multinode": _record({"nodeCount": _int32(2)}),
    },
) | {"dependentSchemas": {"multinode": {"properties": {"type": {"not": {"const": "frontend"}}}}}}
_SPEC = {
    "backendFramework": {"enum": ["sglang", "trtllm", "vllm"]},
    "components": {"type": "array", "minItems": 1, "maxItems": 25, "items": _COMPONENT},
}
_DEPLOYMENT = _record(
    {
        "apiVersion": {"const": "nvidia.com/v1beta1"},
        "kind": {"const": "DynamoGraphDeployment"},
        "metadata": _record({"name": {"type": "string"}}, {"labels": {"type": "object"}}),
        "spec": _record(_SPEC),
    }
)


def check_deployment(deployment):
    jsonschema.Draft202012Validator(_DEPLOYMENT).validate(deployment)
    components = deployment["spec"]["components"]
    _check_unique([component["name"].lower() for component in components])
    for component in components:
        name = component["name"]
        names = [deployment["metadata"]["name"][:_SHORTEST_GRAPH_NAME], name]
        pod = component["podTemplate"]["spec"]
        _check_lists(pod)
        if "multinode" in component:
            names.append(f"{name}-ldr")
            [main] = [item for item in pod["containers"] if item["name"] == "main"]
            assert main["command"][0] == "python3", "the operator would drop the command"
        assert len("".join(names)) <= _COMBINED_NAME_LENGTH, f"too long: {names}"


def _check_lists(pod):
    """The CRD makes these lists maps, and so refuses a repeated key, which a Deployment takes."""
    _check_unique([container["name"] for container in pod["containers"]])
    _check_unique([volume["name"] for volume in pod.get("volumes", ())])
    for container in pod["containers"]:
        for field, key in (
            ("env", "name"),
            ("ports", "containerPort"),
            ("volumeMounts", "mountPath"),
        ):
            _check_unique([item[key] for item in container.get(field, ())])


def _check_unique(keys):
    assert len(set(keys)) == len(keys), f"repeated: {keys}"
