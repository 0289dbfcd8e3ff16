"""Turns Nagle's algorithm off for Dynamo's HTTP server, which has no setting for it.

With it, the tokens after the first wait for the client's delayed acknowledgement: 40 ms.
"""

import socket

import psutil


def send_without_delay(port: int) -> None:
    """For this process's listener on that port. Each connection inherits the option from it."""
    for connection in psutil.Process().net_connections("tcp"):
        if (
            connection.status == psutil.CONN_LISTEN
            and connection.laddr
            and connection.laddr.port == port
        ):
            with socket.fromfd(connection.fd, connection.family, connection.type) as listener:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
