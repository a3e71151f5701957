"""Opens the TCP ports for HTTP and metrics. gRPC opens its own."""

import socket

from executor.sandbox.errors import HostError


def bind(flag: str, address: str) -> tuple[socket.socket, str]:
    """A listening socket, and its address with the port that it really has."""
    host, _, port = address.rpartition(":")
    ipv6 = host.startswith("[")
    try:
        listener = socket.create_server(
            (host.strip("[]"), int(port)),
            family=socket.AF_INET6 if ipv6 else socket.AF_INET,
            dualstack_ipv6=ipv6 and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise HostError(f"Cannot listen on {address} ({flag}): {cause}.") from None
    # Connections inherit these. A caller that has vanished is found out, and its code stopped.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 90_000)
    return listener, f"{host}:{listener.getsockname()[1]}"
