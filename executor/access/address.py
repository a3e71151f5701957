"""Tells the addresses that only this machine can reach."""

import ipaddress


def is_loopback(address: str) -> bool:
    """Whether `HOST:PORT`, `[IPV6]:PORT` or `unix:PATH` is out of other machines' reach."""
    return address.startswith("unix:") or is_loopback_host(address)


def is_loopback_host(authority: str) -> bool:
    """Whether `HOST` or `HOST:PORT` names this machine. No name is looked up: DNS can change."""
    host, colon, port = authority.rpartition(":")
    if not (colon and port.isdecimal()):
        host = authority
    if host.lower() == "localhost":
        return True
    try:
        if host.startswith("[") and host.endswith("]"):
            return ipaddress.IPv6Address(host[1:-1]).is_loopback
        return ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        return False
