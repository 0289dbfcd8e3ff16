"""Turns Nagle's algorithm off for Dynamo's HTTP server, which has no setting for it.

With it, the tokens after the first wait for the client's delayed acknowledgement: 40 ms.
"""

import socket

import psutil


def send_without_delay(port: int) -> None:
    """For this process's listener on that port. Each connection inherits the option from it."""
    for each in psutil.Process().net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port:
            with socket.fromfd(each.fd, each.family, each.type) as listener:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
