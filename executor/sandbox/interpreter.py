"""The server's hold on one worker and its keeper. All that comes from them is hostile."""

import asyncio
import contextlib
import functools
import mmap
import os
import select
import signal
import socket
from collections.abc import Callable, Collection
from typing import Protocol

from executor.guest.protocol import wire
from executor.guest.protocol.wire import Kind

from . import processes
from .errors import SandboxError
from .jail import Jail

STDOUT, STDERR = 0, 1
_SEAL_SECONDS = 120
_PIPE_BYTES = 16 * mmap.PAGESIZE  # all that a pipe holds, as seccomp forbids growing one
_IDLE_FRAME_BYTES = 1 << 10
_MOST_FRAMES = 2 * wire.MOST_DISPLAYS


class Listener(Protocol):
    def on_output(self, stream: int, data: bytes) -> None: ...
    def on_frame(self, kind: Kind, fields: list[bytes]) -> None:
        """Raises ValueError for a frame that makes no sense."""

    def on_end(self) -> None: ...


class _Reader:
    """Reads a descriptor as data comes. A flood is paced, so it cannot take over the server."""

    _AT_ONCE = 16

    def __init__(self, descriptor: int, on_data: Callable[[bytes], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._descriptor, self._on_data = descriptor, on_data
        self._open = True
        self.reads = 0
        self.pause_seconds = 0.0
        os.set_blocking(descriptor, False)
        self._watch()

    def read(self) -> None:
        if not self._open:
            return
        try:
            data = os.read(self._descriptor, _PIPE_BYTES)
        except BlockingIOError:
            return
        if data:
            self._on_data(data)
        else:
            self.stop()

    def stop(self) -> None:
        if self._open:
            self._open = False
            self._loop.remove_reader(self._descriptor)

    def _watch(self) -> None:
        if self._open:
            self._loop.add_reader(self._descriptor, self._on_readable)

    def _on_readable(self) -> None:
        self.read()
        self.reads += 1
        if self._open and self.reads > self._AT_ONCE:
            self._loop.remove_reader(self._descriptor)
            self._loop.call_later(self.pause_seconds, self._watch)


class Worker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener: Listener | None = None
        self._decoder = wire.Decoder(_IDLE_FRAME_BYTES)
        self._frames = 0
        self._pipes: list[_Reader] = []
        self._frame_pipe: _Reader | None = None
        self._descriptors: list[int] = []
        self._keeper = self._pidfd = -1
        self._closed = False
        self.ended = asyncio.Event()
        # Once ended: its wait status, or None if the jail went down.
        self.status: int | None = None
        self.killed = False
        self.broke_protocol = False

    async def start(
        self, jail: Jail, uid: int, disk_bytes: int, cgroups: list[int], mounts: int | None
    ) -> tuple[int, int]:
        """Returns descriptors of the workspace and the mount namespace, once the seal is whole."""
        self._channel, theirs = socket.socketpair()
        with theirs:
            passed = [theirs.fileno(), *cgroups, *([] if mounts is None else [mounts])]
            jail.fork(uid, disk_bytes, len(cgroups), passed, self._on_end)
        self._channel.setblocking(False)
        channel = self._channel.fileno()
        answered = asyncio.Event()
        self._loop.add_reader(channel, answered.set)
        patience = self._loop.call_later(_SEAL_SECONDS, answered.set)
        try:
            await answered.wait()
        finally:
            patience.cancel()
            self._loop.remove_reader(channel)
        greeting, self._descriptors, _, _ = socket.recv_fds(self._channel, 1 << 10, 7)
        if greeting != wire.encode(Kind.READY) or len(self._descriptors) != 7:
            said = [text for _, fields in self._decoder.feed(greeting) for text in fields]
            raise SandboxError(b"".join(said).decode() or "a worker ended before it was sealed")
        self._channel.shutdown(socket.SHUT_RD)  # so that the code can send no descriptor
        *self._descriptors, workspace, mounts = self._descriptors
        stdout, stderr, frames, self._keeper, self._pidfd = self._descriptors
        self._pipes = [
            _Reader(stdout, functools.partial(self._on_output, STDOUT)),
            _Reader(stderr, functools.partial(self._on_output, STDERR)),
        ]
        self._frame_pipe = _Reader(frames, self._on_frames)
        return workspace, mounts

    def listen(self, listener: Listener | None, *, frame_bytes: int | None = None) -> None:
        """Without `frame_bytes` the worker counts as idle, and may cost the server little."""
        self._listener = listener
        self._frames = 0
        self._decoder.limit = frame_bytes or _IDLE_FRAME_BYTES
        self._on_frames(b"")  # checks a frame that is under way against the new limit
        for reader in (*self._pipes, self._frame_pipe):
            if reader:
                reader.reads, reader.pause_seconds = 0, 0.001 if frame_bytes else 0.02

    def send_now(self, data: bytes) -> memoryview:
        """Returns what did not fit into the socket. Sending to a dead worker does nothing."""
        try:
            return memoryview(data)[self._channel.send(data) :]
        except BlockingIOError:
            return memoryview(data)
        except OSError:
            return memoryview(b"")

    async def send(self, data: bytes | memoryview) -> None:
        with contextlib.suppress(OSError):
            await self._loop.sock_sendall(self._channel, data)

    def hang_up(self) -> None:
        """Tells an idle worker to tidy up and end."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def read_output(self) -> None:
        """Takes in all that has been written so far."""
        for pipe in self._pipes:
            pipe.read()

    @functools.cached_property
    def pids(self) -> list[int]:
        """The worker and the keeper, beneath which is every other process of the sandbox."""
        return [processes.host_pid(self._pidfd), processes.host_pid(self._keeper)]

    @functools.cached_property
    def namespace(self) -> str | None:
        found = processes.namespace(self.pids[0])
        # Only a worker that is still there vouches for its id.
        return found if processes.host_pid(self._pidfd) == self.pids[0] else None

    def interrupt(self) -> None:
        for number in (signal.SIGINT, signal.SIGCONT):
            self._signal(self._pidfd, number)

    def signal_others(self, number: signal.Signals, *, sparing: Collection[int]) -> bool:
        """Signals what the code has started. Returns whether anything was alive."""
        if self._closed or self.ended.is_set():
            return False
        others = processes.descendants(self.pids, sparing)
        alive = [pid for pid in others if not processes.is_zombie(pid)]
        for pid in alive:
            processes.send(pid, number, within=self.namespace)
        return bool(alive)

    def kill(self) -> None:
        """Kills the keeper, and so every process in its namespace."""
        self.killed = True
        self._signal(self._keeper, signal.SIGKILL)

    def close(self) -> Callable[[], None]:
        """Kills it. Returns the rest of the work, which blocks until all its processes are gone."""
        self.kill()
        self._closed = True
        for reader in (*self._pipes, self._frame_pipe):
            if reader:
                reader.stop()
        if hasattr(self, "_channel"):
            self._channel.close()
        return self._bury

    def _bury(self) -> None:
        if self._keeper >= 0:
            gone = select.poll()
            gone.register(self._keeper, select.POLLIN)
            gone.poll(30_000)
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _signal(self, pidfd: int, number: signal.Signals) -> None:
        if pidfd >= 0 and not self._closed:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, number)

    def _on_output(self, stream: int, data: bytes) -> None:
        if self._listener:
            self._listener.on_output(stream, data)

    def _on_frames(self, data: bytes) -> None:
        try:
            for kind, fields in self._decoder.feed(data):
                self._frames += 1
                if self._frames > _MOST_FRAMES:
                    raise wire.FrameError("too many frames")
                if self._listener:
                    self._listener.on_frame(kind, fields)
        except (wire.FrameError, ValueError):
            self.broke_protocol = True
            self._decoder = wire.Decoder(0)
            self.kill()
            if self._frame_pipe:
                self._frame_pipe.stop()

    def _on_end(self, status: int | None) -> None:
        if self._frame_pipe:
            self._frame_pipe.read()  # its last frames
        self.status = status
        self.ended.set()
        if self._listener:
            self._listener.on_end()
