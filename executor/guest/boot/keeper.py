"""Keepers: each is pid 1 of one sandbox, which ends with it.

A keeper only collects orphans. It is forked from a nursery, a copy of the template from before
anything was loaded, because a fork costs by the size of the process.

It lives while the far end of its lifeline, a socket, is open. That goes through the template and
the seal to the server, so a keeper that is lost on the way ends by itself.
"""

import _socket
import os
import select
import signal
import socket
from typing import NoReturn

from . import linux


class Nursery:
    """Supplies keepers, always one ahead of need."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _serve(theirs)
            finally:
                os._exit(1)
        theirs.close()
        # A keeper that is killed before it reports must not hang the template.
        self._socket.settimeout(5)
        self._socket.send(b"+")

    def is_alert(self) -> bool:
        """Whether the keeper that was asked for last has come."""
        return bool(select.select([self._socket], [], [], 0)[0])

    def take(self) -> list[int]:
        """Returns the lifeline and the pid namespace of a keeper that no one has used."""
        try:
            descriptors = socket.recv_fds(self._socket, 1, 2)[1]
        finally:
            self._socket.send(b"+")
        if len(descriptors) != 2:
            raise ChildProcessError("no keeper could be forked")
        return descriptors


def _serve(template: socket.socket) -> None:
    linux.close_all_but(template.fileno())
    linux.set_dumpable(False)
    # Keepers inherit all of this. Pid 1 is deaf to each signal that it does not handle, and
    # with SIGCHLD ignored the kernel reaps for it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    myself = linux.pidfd_open(os.getpid())
    while template.recv(1):
        try:
            linux.unshare(linux.CLONE_NEWPID)
            if linux.bare_fork() == 0:
                _keep(template)
        except OSError:
            template.send(b"-")
        linux.setns(myself, linux.CLONE_NEWPID)


def _keep(template: socket.socket) -> NoReturn:
    try:
        os.setsid()
        linux.drop_capabilities()
        namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
        near, far = _socket.socketpair()  # `socket`'s own would touch more pages
        socket.send_fds(template, [b"+"], [far.fileno(), namespace])
        linux.close_all_but(near.fileno())
        near.recv(1)
    finally:
        os._exit(1)
