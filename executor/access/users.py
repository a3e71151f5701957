"""Asks Linux which user has the other end of a connection on loopback."""

import contextlib
import functools
import ipaddress
import socket
import struct
import sys

from .address import Address

_NETLINK_SOCK_DIAG, _BY_FAMILY, _ERROR, _LISTENING = 4, 20, 2, 10
# A netlink header, then inet_diag_req_v2: family, protocol and states, and the socket's two ends.
_QUESTION = struct.Struct("=IHHII BBxxI 2s2s16s16sIq")
_ANSWER = struct.Struct("=4xH10x xB 62x II")  # its kind; then state, user and inode


def connected_user(theirs: Address, ours: Address) -> int | None:
    """None if no process of this machine holds that socket."""
    if sys.platform != "linux":
        return None
    with contextlib.suppress(ValueError):
        near, far = _packed(theirs.host), _packed(ours.host)
        if len(near) == len(far):
            try:
                return _ask(near, theirs.port, far, ours.port)
            except OSError:  # the kernel lacks the module, or a container forbids it
                return _look_up(near, theirs.port, far, ours.port)
    return None


@functools.lru_cache(64)
def _packed(host: str) -> bytes:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).packed


@functools.cache
def _kernel() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)


def _ask(near: bytes, near_port: int, far: bytes, far_port: int) -> int | None:
    family = socket.AF_INET if len(near) == 4 else socket.AF_INET6
    ends = near_port.to_bytes(2), far_port.to_bytes(2), near, far, 0, -1
    header = _QUESTION.size, _BY_FAMILY, 1, 0, 0
    _kernel().send(_QUESTION.pack(*header, family, socket.IPPROTO_TCP, 0xFFFF, *ends))
    kind, state, user, inode = _ANSWER.unpack_from(_kernel().recv(4096).ljust(_ANSWER.size))
    if kind == _ERROR:
        raise OSError
    # A socket that has been closed has no inode, and is reported as root's.
    return int(user) if inode and state != _LISTENING else None


def _look_up(near: bytes, near_port: int, far: bytes, far_port: int) -> int | None:
    def written(packed: bytes, port: int) -> str:
        words = struct.unpack(f"={len(packed) // 4}I", packed)
        return "".join(f"{word:08X}" for word in words) + f":{port:04X}"

    mapped = bytes(10) + b"\xff\xff" if len(near) == 4 else b""
    for table, prefix in (("tcp6", mapped), ("tcp", b"")):
        wanted = [written(prefix + near, near_port), written(prefix + far, far_port)]
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as lines:
            for fields in map(str.split, lines):
                if fields[1:3] == wanted and fields[9] != "0":
                    return int(fields[7])
    return None
