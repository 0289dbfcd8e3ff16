import shutil

import pytest
import zmq

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.runtime.addresses import free_port
from baton.runtime.environment import broker_addresses
from baton.runtime.state import StateDir
from baton.settings.schema.flags import parse
from tests.support.processes import Running, wait_until


def test_the_stock_frontends_flags_work():
    settings = parse(FrontendSettings, ["--http-port=9", "--http-host=localhost"], {})
    assert (settings.host, settings.port) == ("127.0.0.1", 9)
    with pytest.raises(BatonError, match="--host"):
        parse(FrontendSettings, ["--host=not an address"], {})


def test_a_second_frontend_takes_over_the_broker(tmp_path):
    def frontend():
        return Running("baton.frontend", "--port", free_port(), "--state-dir", tmp_path)

    def relays(message):
        publisher.send(message)
        return subscriber.poll(50) and subscriber.recv() == message

    context = zmq.Context()
    context.linger = 0
    with context, context.socket(zmq.PUB) as publisher, context.socket(zmq.SUB) as subscriber:
        inbound, outbound = broker_addresses(StateDir(tmp_path).sockets)
        publisher.connect(inbound)
        subscriber.connect(outbound)
        subscriber.subscribe(b"")
        with frontend() as first:
            wait_until(lambda: relays(b"first"), "the first broker")
            with frontend() as second:
                second.wait_for_output("Listening at")
                first.kill()
                wait_until(lambda: relays(b"second"), "the second broker")


def test_a_frontend_started_by_hand_ends_when_its_state_directory_is_deleted(tmp_path):
    state = tmp_path / "state"
    with Running("baton.frontend", "--port", free_port(), "--state-dir", state) as frontend:
        frontend.wait_for_output("Listening at")
        shutil.rmtree(state, ignore_errors=True)
        assert frontend.wait(30) == 1
    assert frontend.output.endswith(f"the state directory {state} was deleted\n")


@pytest.mark.parametrize("flag", ["--router-mode=random", "--no-router-kv-events"])
def test_conditional_disaggregation_is_refused_where_it_could_never_apply(flag):
    with pytest.raises(BatonError, match="--conditional-disagg needs"):
        parse(FrontendSettings, ["--conditional-disagg", flag], {})
