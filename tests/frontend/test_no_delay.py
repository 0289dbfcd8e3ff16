import socket

from baton.frontend.no_delay import send_without_delay


def accepts_without_delay(listener):
    with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
        return bool(accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))


def test_only_the_named_listeners_connections_lose_their_delay():
    with socket.create_server(("127.0.0.1", 0)) as named:
        with socket.create_server(("127.0.0.1", 0)) as other:
            send_without_delay(named.getsockname()[1])
            assert not accepts_without_delay(other)
        assert accepts_without_delay(named)
