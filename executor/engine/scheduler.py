"""Bounds the work that the server takes on, and refuses the rest at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from executor.api.reasons import Reason
from executor.sandbox.errors import SandboxError
from executor.sandbox.host.setup import Host
from executor.sandbox.sandbox import Sandbox
from executor.v1 import executor_pb2 as pb

from . import limits
from .refusal import Refusal
from .service import Caller

# Of requests that have been let in and not yet answered.
_MOST_HELD_BYTES = 256 << 20


class Scheduler:
    def __init__(
        self, host: Host, *, running: int, queued: int, sessions: int, memory_bytes: int
    ) -> None:
        self._host = host
        self._most, self._most_sessions = running + queued, sessions
        self._sessions = 0
        self._slots = asyncio.Semaphore(running)
        self._held_bytes = 0
        # Headroom, so that what runs already can grow.
        self._memory_bytes = memory_bytes - min(memory_bytes // 8, 1 << 30)
        self.admitted = 0
        self.running = 0

    def admit(self, caller: Caller, size: int) -> "Ticket":
        """Takes a place in the queue for a request of `size` bytes."""
        if self.admitted >= self._most or self._held_bytes + size > _MOST_HELD_BYTES:
            raise Refusal(Reason.SERVER_BUSY, "the server's queue is full")
        self.admitted += 1
        self._held_bytes += size
        return Ticket(self, size)

    def check_memory(self, tenant: str, size: int = 0) -> None:
        """Goes by what is in use, since few sandboxes come near their limits."""
        most = self._memory_bytes - size
        if self._host.enforcer.memory_bytes(exact_above=most) > most:
            raise Refusal(Reason.SERVER_BUSY, "the server's sandboxes are using all of its memory")

    async def take_sandbox(
        self, tenant: str, template: str, allowed: pb.Limits, *, patient: bool = True
    ) -> Sandbox:
        """The caller must `discard` or close it."""
        self.check_memory(tenant)
        try:
            return await self._host.pool.take(template, limits.allowance(allowed), patient=patient)
        except SandboxError as error:
            raise Refusal(Reason.NOT_SERVING, f"cannot make a sandbox: {error}"[:1000]) from None

    async def take_lasting_sandbox(self, tenant: str, template: str, allowed: pb.Limits) -> Sandbox:
        """For a session. It counts as one until it is closed."""

        def give_back() -> None:
            self._sessions -= 1

        if self._sessions >= self._most_sessions:
            raise Refusal(Reason.SERVER_BUSY, f"the server has its {self._most_sessions} sessions")
        self._sessions += 1
        try:
            sandbox = await self.take_sandbox(tenant, template, allowed, patient=False)
        except BaseException:
            give_back()
            raise
        sandbox.on_close.append(give_back)
        return sandbox

    def discard(self, sandbox: Sandbox) -> None:
        self._host.pool.discard(sandbox)


class Ticket:
    """One request's place, from its admission until `release`."""

    def __init__(self, scheduler: Scheduler, size: int) -> None:
        self._scheduler, self._size = scheduler, size

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Waits for a turn to run. A request may take several, one after another or at once."""
        async with self._scheduler._slots:
            self._scheduler.running += 1
            try:
                yield
            finally:
                self._scheduler.running -= 1

    def release(self) -> None:
        self._scheduler.admitted -= 1
        self._scheduler._held_bytes -= self._size
