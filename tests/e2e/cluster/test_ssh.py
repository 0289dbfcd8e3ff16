"""A launcher in a fourth namespace starts the three nodes through real ssh servers."""

import re
import shlex
import shutil
import signal

import psutil
import pytest
import yaml

from tests.support.clusters import Cluster, ssh_servers
from tests.support.graphs import READY
from tests.support.networks import NODES
from tests.support.processes import wait_until, wait_until_gone
from tests.support.programs import program

AWKWARD = "a 'b' \"c\" $(touch owned) `d` ${E} \\ *\nf"
SECRET = f"s3cret {AWKWARD}"


@pytest.fixture(scope="module")
def ssh_options(network, tmp_path_factory):
    program("etcd", "etcd-server")
    with ssh_servers(network, tmp_path_factory.mktemp("ssh")) as options:
        yield options


@pytest.fixture
def cluster_of(network, ssh_options, tmp_path):
    def cluster_of(model, **top):
        options = shlex.join([*ssh_options, "-o", "ConnectionAttempts 1"])
        keys = {"ssh-options": options, "workdir": str(tmp_path)}
        cluster = Cluster(network, tmp_path, model, node_keys=keys, **top)
        cluster.state_dir = tmp_path / "hub"
        return cluster

    return cluster_of


def processes_of(cluster):
    """On the nodes: each supervisor with all below it. They are no children of the launcher."""

    def pids():
        with cluster.network.on("hub"):
            members = cluster.members().values()
        by_node = {member.node: member.pid for member in members if member.pid}
        return len(by_node) == len(NODES) and by_node.values()

    supervisors = [psutil.Process(pid).parent() for pid in wait_until(pids, "all nodes", 60)]
    return [each for top in supervisors for each in (top, *top.children(recursive=True))]


def test_the_same_launch_over_ssh_ends_when_the_launcher_is_killed(
    cluster_of, tiny_model, tiny_graph, tmp_path
):
    program("nats-server", "nats-server")
    model = shutil.copytree(tiny_model, tmp_path / "my 'model' $(touch owned)")
    top = {"env": {"PLAIN": "${GIVEN}"}, "secrets": ["MY_KEY"], "discovery": {"nats": {}}}
    cluster = cluster_of(model, **top)
    variables = {"GIVEN": AWKWARD, "MY_KEY": SECRET, "BATON_ANY": AWKWARD, "PRIVATE": "mine"}
    variables |= {"BATON_PREFILL_KEY": "s3cret-prefill", "BATON_API_KEY": "s3cret-gateway"}
    variables["STORE"] = "http://me:s3cret-store@store"
    content = yaml.safe_load(cluster.path.read_text())
    content["workers"]["prefill"]["env"] = {"OWN": "${BATON_PREFILL_KEY}", "URL": "${STORE}"}
    cluster.path.write_text(yaml.safe_dump(content, sort_keys=False))
    with cluster.up("hub", env=variables) as launcher:
        launcher.wait_for_output(READY)
        family = processes_of(cluster)
        cluster.check_handoff(tiny_graph)
        cluster.check_recompute(tiny_graph)

        rows = cluster.rows("hub")
        assert {row["state"] for row in rows.values()} == {"ready"}
        assert rows.keys() == {"etcd", "nats", "frontend", "prefill-0", "decode-0"}
        assert cluster.command("hub", "clear-cache").stdout.count("cleared") == 2
        assert "to decode" in cluster.command("hub", "scale", "decode", 0).stderr
        assert re.search(r"^decode-0 +\| .*Serving", launcher.output, re.MULTILINE)
        assert launcher.output.count(READY) == 1
        assert cluster.command("hub", "logs", "decode").stdout.count("INFO Serving") == 1

        applied = cluster.command("hub", "apply", cluster.path, env=variables)
        assert "already matches" in applied.stdout, applied.stderr
        rotated = variables | {"BATON_PREFILL_KEY": "another"}
        refusal = cluster.command("hub", "apply", cluster.path, env=rotated).stderr
        assert "prefill did not start with this value of the secret BATON_PREFILL_KEY" in refusal

        environ = psutil.Process(rows["decode-0"]["pid"]).environ()
        arrived = [environ.get(name) for name in ("PLAIN", "MY_KEY", "BATON_ANY", "PRIVATE")]
        assert arrived == [AWKWARD, SECRET, AWKWARD, None]
        of_prefill = psutil.Process(rows["prefill-0"]["pid"]).environ()
        assert (of_prefill["OWN"], of_prefill["URL"]) == ("s3cret-prefill", variables["STORE"])
        assert "s3cret-gateway" not in str(of_prefill)
        for name in ("frontend", "decode-0"):
            assert "s3cret-" not in str(psutil.Process(rows[name]["pid"]).environ()), name
        assert not (tmp_path / "owned").exists()
        visible = launcher.output + str([each.cmdline() for each in family + launcher.family()])
        assert "s3cret" not in visible
        assert environ["BATON_CONTROL_TOKEN"] not in visible

        launcher.process.send_signal(signal.SIGKILL)
        wait_until_gone(family)


def test_a_link_that_goes_silent_stops_both_of_its_sides(cluster_of, tiny_model):
    cluster = cluster_of(tiny_model)
    with cluster.up("hub", "--ssh-timeout", 3) as launcher:
        family = processes_of(cluster)
        with cluster.network.cut("hub", "decode"):
            assert launcher.wait() == 1
            wait_until_gone(family)
    assert "no connection to the node decode" in launcher.output.splitlines()[-1]


def test_down_on_the_launcher_stops_every_node(cluster_of, tiny_model):
    cluster = cluster_of(tiny_model)
    with cluster.up("hub") as launcher:
        family = processes_of(cluster)
        assert cluster.command("hub", "down").returncode == 0
        assert launcher.wait(5) == 0
        wait_until_gone(family)


def test_a_launcher_whose_state_directory_is_deleted_stops_every_node(cluster_of, tiny_model):
    cluster = cluster_of(tiny_model)
    with cluster.up("hub") as launcher:
        family = processes_of(cluster)
        shutil.rmtree(cluster.state_dir, ignore_errors=True)
        assert launcher.wait() == 1
        wait_until_gone(family)
    assert f"directory {cluster.state_dir} was deleted" in launcher.output.splitlines()[-1]


def test_a_node_without_baton_is_named_with_the_fix(cluster_of, tiny_model):
    cluster = cluster_of(tiny_model)
    with cluster.up("hub", "--set", "nodes.prefill.python=/no such/python") as launcher:
        assert launcher.wait() == 1
    assert "set nodes.prefill.python" in launcher.output.splitlines()[-1]
