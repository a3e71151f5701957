"""Where a server listens: HOST:PORT, [IPV6]:PORT or unix:PATH."""

import ipaddress
import re
import socket
from dataclasses import dataclass, replace
from typing import Self

_HOST_AND_PORT = re.compile(r"(?:\[([\w:.%]+)\]|([\w.-]{1,253})):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Address:
    host: str = ""  # without brackets
    port: int = 0
    path: str = ""  # of a Unix socket, which has no host or port

    @classmethod
    def parse(cls, text: str, *, unix: bool = False) -> Self:
        """Raises ValueError with what is wrong. Only with `unix` is unix:PATH accepted."""
        if unix and text.startswith("unix:"):
            if not 0 < len((path := text.removeprefix("unix:")).encode()) < 108:
                raise ValueError("must name a socket's path, of at most 107 bytes")
            return cls(path=path)
        match = _HOST_AND_PORT.fullmatch(text)
        if not match or match[2] == "unix" or int(match[3]) > 65535:
            raise ValueError("must be HOST:PORT, as in 127.0.0.1:50051 or [::1]:50051")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether other machines cannot reach it. No name is looked up: DNS can change."""
        if self.path or self.host.lower() == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def bind(self) -> tuple[socket.socket, Self]:
        """A listening TCP socket, and this address with the port that it really has."""
        ipv6 = ":" in self.host
        listener = socket.create_server(
            (self.host, self.port),
            family=socket.AF_INET6 if ipv6 else socket.AF_INET,
            dualstack_ipv6=ipv6 and socket.has_dualstack_ipv6(),
        )
        return listener, replace(self, port=listener.getsockname()[1])


def is_loopback(text: str) -> bool:
    """For an address, or a Host header, which may lack its port."""
    for candidate in (text, f"{text}:80"):
        try:
            return Address.parse(candidate).is_loopback
        except ValueError:
            continue
    return False
