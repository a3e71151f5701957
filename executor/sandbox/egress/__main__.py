"""The proxy's process. It holds no secret, and ends when the server's socket closes.

Each packet on that socket is a JSON object. The server sends "open" with a sandbox's socket, and
"close". Each gets an answer with its id. Packets with no id are lines for the log.
"""

import asyncio
import contextlib
import encodings.idna  # noqa: F401 - now, while the files are sure to be readable
import functools
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from executor.guest.boot import linux

from . import hosts
from .accepting import Acceptor
from .egress import PACKET_BYTES
from .relay import Grant, Relay

_AT_ONCE, _IN_ALL = 64, 5000  # connections of one execution
_NOBODY = 65534


class Proxy:
    def __init__(self, server: socket.socket) -> None:
        self._server = server
        self._open: dict[int, tuple[Grant, Acceptor, socket.socket]] = {}

    async def serve(self) -> None:
        loop, orders = asyncio.get_running_loop(), asyncio.Event()
        # For name look-ups, which cannot be cancelled.
        loop.set_default_executor(ThreadPoolExecutor(4 * _AT_ONCE))
        loop.add_reader(self._server, orders.set)
        while await orders.wait():
            orders.clear()
            try:
                data, passed, _, _ = self._server.recvmsg(
                    PACKET_BYTES, socket.CMSG_LEN(4), socket.MSG_DONTWAIT
                )
            except BlockingIOError:
                continue
            if not data:
                os._exit(0)
            order = json.loads(data)
            if "hosts" in order:
                descriptors = [int.from_bytes(each[2], sys.byteorder) for each in passed]
                notes = self._start(order, descriptors)
            else:
                notes = await self._stop(order["id"])
            self._send({"id": order["id"], "notes": notes})

    def _start(self, order: dict[str, Any], descriptors: list[int]) -> list[str]:
        if not descriptors:
            return ["No host can be reached: the proxy has too many connections."]
        allowed, listed = (
            [hosts.Destination(*each) for each in order[key]] for key in ("hosts", "listed")
        )
        log = functools.partial(self._log, order["labels"])
        grant = Grant(allowed, listed, order["bytes"], log)
        listener = socket.socket(fileno=descriptors[0])
        count = 0

        async def handle(connection: socket.socket) -> None:
            nonlocal count
            if (count := count + 1) > _IN_ALL:
                grant.note(f"This call has made the {_IN_ALL:,} connections that it may.")
                acceptor.stop_listening()
            else:
                await Relay(grant, await asyncio.open_connection(sock=connection)).run()

        try:
            acceptor = Acceptor(listener, order["port"], handle, _AT_ONCE)
        except OSError as error:
            listener.close()
            return [f"No host can be reached: port {order['port']}: {error.strerror}."]
        self._open[order["id"]] = grant, acceptor, listener
        return []

    async def _stop(self, id: int) -> list[str]:
        if id not in self._open:
            return []
        grant, acceptor, listener = self._open.pop(id)
        with listener:
            await acceptor.close()
        return grant.notes

    def _log(self, labels: dict[str, str], details: dict[str, object]) -> None:
        self._send(details | labels)

    def _send(self, packet: dict[str, object]) -> None:
        with contextlib.suppress(ConnectionError):
            self._server.send(json.dumps(packet).encode())


def main() -> None:
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):  # a user namespace may not have that id
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)
    linux.drop_capabilities()
    asyncio.run(Proxy(socket.socket(fileno=0)).serve())


if __name__ == "__main__":
    main()
