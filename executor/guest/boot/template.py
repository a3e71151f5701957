"""The template: pid 1 of the jail. It loads libraries once, then only forks and reaps.

It never sees a request. Its death ends all of its sandboxes, so it stays this simple.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from ..protocol import wire
from . import linux
from .keeper import Nursery

# Becomes a sealed worker, given the uid, bytes of disk, channel, cgroups and mount namespace.
Become = Callable[[int, int, int, list[int], int | None], NoReturn]


class Template:
    def __init__(self, server: socket.socket, nursery: Nursery, become: Become) -> None:
        self._server, self._nursery, self._become = server, nursery, become
        self._myself = os.pidfd_open(os.getpid())
        self._workers: dict[int, tuple[int, int]] = {}  # serial and keeper, by pid

    def serve(self) -> None:
        """Returns when the server's socket closes."""
        woken, waker = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        poller = select.poll()
        poller.register(woken, select.POLLIN)
        poller.register(self._server, select.POLLIN)
        self._server.send(b"ready")
        while True:
            for descriptor, _ in poller.poll():
                if descriptor == woken:
                    os.read(woken, 4096)
                    self._reap()
                    continue
                order, descriptors, _, _ = socket.recv_fds(self._server, wire.FORK.size, 8)
                if not order:
                    return
                self._fork(order, descriptors)

    def _fork(self, order: bytes, descriptors: list[int]) -> None:
        serial, uid, disk_bytes, count = wire.FORK.unpack(order)
        channel, *cgroups = descriptors[: 1 + count]
        mounts = descriptors[-1] if len(descriptors) > 1 + count else None
        keeper = None
        try:
            keeper, namespace = self._nursery.take()
            descriptors.append(namespace)
            linux.setns(namespace, linux.CLONE_NEWPID)
            pid = os.fork()
        except OSError:
            if keeper is not None:
                _kill(keeper)
            self._server.send(wire.ENDED.pack(serial, wire.NOT_FORKED))
        else:
            if pid == 0:
                try:
                    self._become(uid, disk_bytes, channel, cgroups, mounts)
                finally:
                    os._exit(1)
            self._workers[pid] = serial, keeper
        linux.setns(self._myself, linux.CLONE_NEWPID)
        for descriptor in descriptors:
            os.close(descriptor)

    def _reap(self) -> None:
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if pid == self._nursery.pid:
                sys.exit("the nursery of keepers has died")
            serial, keeper = self._workers.pop(pid)
            _kill(keeper)
            self._server.send(wire.ENDED.pack(serial, status))


def _kill(keeper: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(keeper, signal.SIGKILL)
    os.close(keeper)


def main() -> None:
    server = socket.socket(fileno=int(sys.argv[1]))
    config = json.loads(server.recv(1 << 18))
    nursery = Nursery()

    # Only now, so that the nursery stays small.
    from ..runtime import preload, worker
    from . import seal

    preload.load(config["libraries"])
    template = Template(server, nursery, worker.prepare(seal.prepare(config)))
    preload.settle_heap()
    template.serve()
    os._exit(0)


if __name__ == "__main__":
    main()
