"""Finds and signals the processes of a sandbox, by their ids on the host."""

import contextlib
import os
import signal
from collections.abc import Collection, Iterable

# Any other error, such as no descriptor being left, must not pass for a process that has ended.
GONE = (FileNotFoundError, ProcessLookupError)


def read(path: str) -> bytes:
    """One of the kernel's small files. Path.read_bytes takes five times as long."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 14)
    finally:
        os.close(descriptor)


def host_pid(pidfd: int) -> int:
    """-1 once the process is gone."""
    return int(read(f"/proc/self/fdinfo/{pidfd}").split(b"Pid:")[1].split()[0])


def threads(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except GONE:
        return []


def children(parents: Iterable[int]) -> list[int]:
    found: list[int] = []
    for parent in parents:
        for thread in threads(parent):
            with contextlib.suppress(*GONE):
                found += map(int, read(f"/proc/{parent}/task/{thread}/children").split())
    return found


def descendants(roots: list[int], sparing: Collection[int] = ()) -> list[int]:
    """Parents come before their children. Those in `sparing` are left out with all of theirs."""
    found: dict[int, None] = {}
    while roots := [pid for pid in children(roots) if pid not in sparing and pid not in found]:
        found.update(dict.fromkeys(roots))
    return list(found)


def namespace(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return None


def is_zombie(pid: int) -> bool:
    try:
        state, *fields = read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
    except (*GONE, ValueError):
        return True
    threads = int(fields[16])  # the first may have ended before the rest
    return state == b"Z" and threads <= 1


def send(pid: int, number: signal.Signals, *, within: str | None) -> None:
    """Signals a process only if it is in this pid namespace, since its id may have been reused."""
    with contextlib.suppress(OSError):
        pidfd = os.pidfd_open(pid)
        try:
            if within is not None and namespace(pid) == within:
                signal.pidfd_send_signal(pidfd, number)
        finally:
            os.close(pidfd)
