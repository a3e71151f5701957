"""Opens the ports for HTTP and metrics, and looks ahead for gRPC, which opens its own."""

import contextlib
import errno
import socket

from executor.sandbox.errors import HostError


def is_taken(address: str) -> bool:
    """gRPC would replace a running server's socket, or settle for one of a name's addresses."""
    if address.startswith("unix:"):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(address.removeprefix("unix:")) == 0
    host, port = address.rsplit(":", 1)
    with contextlib.suppress(socket.gaierror, UnicodeError):  # gRPC will fail too
        for family, *_, place in socket.getaddrinfo(host.strip("[]"), port):
            try:
                socket.create_server(place, family=family).close()
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return True
    return False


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
