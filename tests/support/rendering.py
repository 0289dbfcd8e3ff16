"""`baton render` for tests, and what a kubelet would make of its containers."""

import argparse
import contextlib
import io
import json
import re
from typing import NamedTuple

import kubernetes_validate
import yaml

from baton.cli import render as command
from tests.support.dynamo_crd import check_deployment

AWKWARD = "a b 'c' \"d\" $(touch owned) $(ETCD_ENDPOINTS) `id` $$ $HOME \\n #é\nEND_OF_GRAPH\nz"
SPANNING = {
    "nodes": {"a": {}, "b": {}},
    "workers": {"w": {"role": "decode", "gpus": 16, "nodes": ["a", "b"], "nodes-per-worker": 2}},
}


class Rendered(NamedTuple):
    text: str
    notes: str

    @property
    def manifests(self):
        return list(yaml.safe_load_all(self.text))

    def of_kind(self, kind):
        return {each["metadata"]["name"]: each for each in self.manifests if each["kind"] == kind}

    @property
    def pods(self):
        """Each pod's spec, by its component's name."""
        for deployment in self.of_kind("DynamoGraphDeployment").values():
            components = deployment["spec"]["components"]
            return {each["name"]: each["podTemplate"]["spec"] for each in components}
        templates = [each["spec"]["template"] for each in self.of_kind("Deployment").values()]
        key = "app.kubernetes.io/component"
        return {each["metadata"]["labels"][key]: each["spec"] for each in templates}


def write_graph(folder, **keys):
    path = folder / "graph.yaml"
    content = json.loads(json.dumps({"name": "demo", "model": "org/model"} | keys, default=str))
    path.write_text(yaml.safe_dump(content, sort_keys=False))
    return path


def render(graph, target, *flags):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    arguments = parser.parse_args([str(graph), f"--to={target}", *flags])
    arguments.state_dir = None
    output, notes = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(notes):
        command.run(arguments)
    return Rendered(output.buffer.getvalue().decode(), notes.getvalue())


def validate(manifest, version="1.33"):
    """Dynamo's own fields are held to its CRD, and its pods to Kubernetes' schemas."""
    if manifest["kind"] != "DynamoGraphDeployment":
        kubernetes_validate.validate(manifest, version, strict=True)
        return
    check_deployment(manifest)
    for component in manifest["spec"]["components"]:
        wrapped = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": manifest["metadata"]}
        validate(wrapped | {"template": component["podTemplate"]}, version)


def as_started(container, address="10.1.2.3", secrets=None, injected=None):
    """Its arguments and variables. `secrets` is by (name, key), and `injected` the operator's."""
    env = dict(injected or {})
    for variable in container.get("env", ()):
        source = variable.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            value = (secrets or {}).get((reference["name"], reference["key"]))
            assert value is not None or reference["optional"], f"no secret for {reference}"
        elif source:
            value = {"status.podIP": address}[source["fieldRef"]["fieldPath"]]
        else:
            value = _expanded(variable["value"], env)
        if value is not None:
            env[variable["name"]] = value
    return [_expanded(word, env) for word in container["args"]], env


def port_of(pod, name):
    ports = [port for container in pod["containers"] for port in container["ports"]]
    [number] = [port["containerPort"] for port in ports if port["name"] == name]
    return number


def _expanded(text, env):
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text
    )
