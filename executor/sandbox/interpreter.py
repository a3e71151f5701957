"""The server's hold on one worker and its keeper. All that comes from them is hostile."""

import asyncio
import contextlib
import functools
import os
import select
import signal
import socket
from collections.abc import Callable, Collection
from typing import Generic, Self, TypeVar

from executor.guest.boot import linux
from executor.guest.protocol import frames
from executor.guest.protocol.frames import FrameError, Message
from executor.guest.protocol.messages import MOST_DISPLAYS, Fork, Sealed, Unsealed

from . import processes
from .errors import SandboxError
from .jail import Jail
from .pipes import Reader, Writer

STDOUT, STDERR = 0, 1
_SEAL_SECONDS = 120
_HANDLES = {"stdout", "stderr", "messages", "keeper", "worker", "workspace", "mounts"}
_IDLE_FRAME_BYTES = 1 << 10
_MOST_MESSAGES = 2 * MOST_DISPLAYS  # about one order
_Answer = TypeVar("_Answer", bound=Message)

OnOutput = Callable[[int, bytes], None]
# Raises ValueError for a message that makes no sense.
OnMessage = Callable[[Message], None]


class Interpreter:
    """One worker. Its sandbox's files outlive it, and the next one has the next generation."""

    def __init__(self, generation: int) -> None:
        self.generation = generation
        self.on_output: OnOutput = lambda stream, data: None
        self.ended = asyncio.Event()
        # Once ended: its wait status, or None if the jail went down.
        self.wait_status: int | None = None
        self.broke_protocol = False
        self._killed = False
        self._handles: dict[str, int] = {}
        self._readers: dict[str, Reader] = {}
        self._decoder = frames.Decoder(_IDLE_FRAME_BYTES)
        self._exchange: Exchange[Message] | None = None
        self._last_id = self._messages = 0
        self._channel, self._far_end = socket.socketpair()
        self._channel.setblocking(False)
        self._writer = Writer(self._channel)

    @property
    def alive(self) -> bool:
        return not (self._killed or self.ended.is_set())

    async def start(self, jail: Jail, order: Fork, passed: dict[str, int]) -> tuple[int, int]:
        """Returns descriptors of the workspace and the mount namespace, once the seal is whole."""
        with self._far_end:
            jail.fork(order, {"channel": self._far_end.fileno(), **passed}, self._on_end)
        loop, answered = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(channel := self._channel.fileno(), answered.set)
        patience = loop.call_later(_SEAL_SECONDS, answered.set)
        try:
            await answered.wait()
        finally:
            patience.cancel()
            loop.remove_reader(channel)
        _, greeting, self._handles = frames.receive_with(self._channel)
        if isinstance(greeting, Unsealed):
            raise SandboxError(greeting.cause)
        if not isinstance(greeting, Sealed):
            raise SandboxError("a worker ended before it was sealed")
        if self._handles.keys() != _HANDLES:
            raise SandboxError("the server has run out of descriptors")
        self._channel.shutdown(socket.SHUT_RD)  # so that the code can send no descriptor
        takers: dict[str, Callable[[bytes], None]] = {
            "stdout": lambda data: self.on_output(STDOUT, data),
            "stderr": lambda data: self.on_output(STDERR, data),
            "messages": self._on_frames,
        }
        self._readers = {name: Reader(self._handles[name], take) for name, take in takers.items()}
        return self._handles.pop("workspace"), self._handles.pop("mounts")

    def exchange(
        self, answer: type[_Answer], on_message: OnMessage | None = None, frame_bytes: int = 0
    ) -> "Exchange[_Answer]":
        """Enter it, send orders, and wait for the answer. There is one at a time."""
        return Exchange(self, answer, on_message, frame_bytes or _IDLE_FRAME_BYTES)

    def tell(self, order: Message) -> None:
        """Sends an order without waiting. Telling a dead worker does nothing."""
        self._writer.write(frames.encode(self._last_id, order))

    def hang_up(self) -> None:
        """Tells an idle worker to tidy up and end."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def read_output(self) -> None:
        """Takes in all that has been written so far."""
        self._readers["stdout"].read()
        self._readers["stderr"].read()

    @functools.cached_property
    def pids(self) -> list[int]:
        """The worker and the keeper, beneath which is every other process of the sandbox."""
        return [processes.host_pid(self._handles[name]) for name in ("worker", "keeper")]

    @functools.cached_property
    def namespace(self) -> str | None:
        found = processes.namespace(self.pids[0])
        # Only a worker that is still there vouches for its id.
        return found if processes.host_pid(self._handles["worker"]) == self.pids[0] else None

    def interrupt(self) -> None:
        for number in (signal.SIGINT, signal.SIGCONT):
            self._signal("worker", number)

    def ask_to_flush(self) -> None:
        """A script writes out what it has buffered, even from within C. Others ignore this."""
        for number in (signal.SIGURG, signal.SIGCONT):
            self._signal("worker", number)

    def signal_others(self, number: signal.Signals, *, sparing: Collection[int]) -> bool:
        """Signals what the code has started. Returns whether anything was alive."""
        if not self.alive:
            return False
        others = processes.descendants(self.pids, sparing)
        alive = [pid for pid in others if not processes.is_zombie(pid)]
        for pid in alive:
            processes.send(pid, number, within=self.namespace)
        return bool(alive)

    def kill(self) -> None:
        """Kills the keeper, and so every process in its namespace."""
        self._signal("keeper", signal.SIGKILL)
        self._killed = True

    def distrust(self) -> None:
        """Kills a worker that has talked nonsense."""
        self.broke_protocol = True
        self._decoder = frames.Decoder(0)
        self._readers["messages"].stop()
        self.kill()

    def close(self) -> Callable[[], None]:
        """Kills it. Returns the rest of the work, which blocks until all its processes are gone."""
        self.kill()
        for reader in self._readers.values():
            reader.stop()
        self._writer.stop()
        self._channel.close()
        self._far_end.close()
        return self._bury

    def _bury(self) -> None:
        if "keeper" in self._handles:
            gone = select.poll()
            gone.register(self._handles["keeper"], select.POLLIN)
            gone.poll(30_000)
        while self._handles:
            os.close(self._handles.popitem()[1])

    def _signal(self, name: str, number: signal.Signals) -> None:
        if name in self._handles and not self._killed:
            with contextlib.suppress(ProcessLookupError):
                linux.pidfd_send_signal(self._handles[name], number)

    def _attend(self, exchange: "Exchange[Message] | None") -> None:
        """With no exchange the worker counts as idle, and may cost the server little."""
        self._exchange, self._messages = exchange, 0
        self._last_id = (self._last_id + 1) % (1 << 32)
        self._decoder.limit = exchange.frame_bytes if exchange else _IDLE_FRAME_BYTES
        self._on_frames(b"")  # checks a frame that is under way against the new limit
        for reader in self._readers.values():
            reader.pace(0.001 if exchange else 0.02)

    def _on_frames(self, data: bytes) -> None:
        try:
            for id, message in self._decoder.feed(data):
                self._messages += 1
                if self._messages > _MOST_MESSAGES:
                    raise FrameError("too many messages")
                if self._exchange and id == self._last_id:
                    self._exchange.take(message)
        except ValueError:
            self.distrust()

    def _on_end(self, wait_status: int | None) -> None:
        if "messages" in self._readers:
            self._readers["messages"].read()  # its last words
        self.wait_status = wait_status
        self.ended.set()
        self._writer.stop()
        if self._exchange:
            self._exchange.give_up()


class Exchange(Generic[_Answer]):
    """Orders that share an id, and what the worker says about them up to its answer."""

    def __init__(
        self,
        interpreter: Interpreter,
        answer: type[_Answer],
        on_message: OnMessage | None,
        frame_bytes: int,
    ) -> None:
        self._interpreter, self._kind, self._on_message = interpreter, answer, on_message
        self.frame_bytes = frame_bytes
        self._answer: _Answer | None = None
        self._over = asyncio.Event()

    def __enter__(self) -> Self:
        self._interpreter._attend(self)  # type: ignore[arg-type]
        if self._interpreter.ended.is_set():
            self.give_up()
        return self

    def __exit__(self, *_: object) -> None:
        self._interpreter._attend(None)

    @property
    def over(self) -> bool:
        return self._over.is_set()

    async def send(self, order: Message) -> None:
        """Waits until the worker has taken it, or has ended."""
        self._interpreter.tell(order)
        await self._interpreter._writer.drained.wait()

    async def answer(self) -> _Answer | None:
        """None if the worker has ended without one."""
        await self._over.wait()
        return self._answer

    def take(self, message: Message) -> None:
        if self.over:
            return
        if isinstance(message, self._kind):
            self._answer = message
            self._over.set()
        elif self._on_message:
            self._on_message(message)
        else:
            raise FrameError("a message out of turn")

    def give_up(self) -> None:
        self._over.set()
