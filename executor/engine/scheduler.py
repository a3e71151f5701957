"""The one scheduler. It knows the tenant, and owns the queue, the turns, memory and CPU."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Hashable

from executor.api.reasons import Reason
from executor.engine.sharing.patrol import Patrol
from executor.engine.sharing.quotas import Quotas
from executor.engine.sharing.shares import Shares
from executor.sandbox.errors import SandboxError
from executor.sandbox.host.setup import Host
from executor.sandbox.sandbox import Sandbox
from executor.v1 import executor_pb2 as pb

from . import limits
from .refusal import Refusal
from .service import Caller

# Of the server's own memory, for requests that have been let in and for responses.
# Each lets one of the largest through, and a second for another tenant.
_REQUEST_BYTES, _RESPONSE_BYTES = 256 << 20, 304 << 20
_LARGE_BYTES = 4 << 20
# What a waiting call costs beside its content, which is held as a message and as a job.
_CALL_BYTES, _REQUEST_COPIES = 32 << 10, 2
_RESPONSE_COPIES = 3  # as a message, serialized, and in the transport
MOST_QUEUED = _REQUEST_BYTES // _CALL_BYTES
# A new sandbox waits this long for running ones to free memory.
_MEMORY_SECONDS = 30


class Scheduler:
    def __init__(
        self,
        host: Host,
        *,
        running: int,
        queued: int,
        sessions: int,
        memory_bytes: int,
        cores: float,
    ) -> None:
        self._host = host
        self.quotas = Quotas()
        self.turns = Shares(running, lambda tenant: self.quotas.of(tenant).running)
        self.places = Shares(running + queued)
        self.sessions = Shares(sessions, lambda tenant: self.quotas.of(tenant).sessions)
        self.request_bytes = Shares(_REQUEST_BYTES, large=_LARGE_BYTES)
        self.response_bytes = Shares(_RESPONSE_BYTES, large=_LARGE_BYTES)
        self.patrol = Patrol(
            host.enforcer, memory_bytes, cores, lambda tenant: self.quotas.of(tenant).memory
        )
        # Told the tenant that holds most, when memory or places for sessions are short.
        self.on_shortage = self.patrol.on_shortage
        # What a new sandbox needs to be worth starting.
        self._least_room = min(memory_bytes // 16, 64 << 20)
        self._passing = collections.Counter[str]()  # sandboxes that end with their call

    @property
    def admitted(self) -> int:
        return self.places.total

    @property
    def running(self) -> int:
        return self.turns.total

    def set_quotas(self, quotas: Quotas) -> None:
        self.quotas = quotas
        self.turns.serve()

    def admit(self, caller: Caller, size: int) -> "Ticket":
        """Takes a place in the queue for a request of `size` bytes."""
        size = _CALL_BYTES + _REQUEST_COPIES * size
        if self.places.try_take(caller.tenant):
            if self.request_bytes.try_take(caller.tenant, size):
                return Ticket(self, caller, size)
            self.places.give_back(caller.tenant)
        raise Refusal(Reason.SERVER_BUSY, "the server's queue is full")

    def check_memory(self, tenant: str, size: int = 0) -> None:
        """Goes by what is in use, since few sandboxes come near their limits."""
        try:
            self.patrol.measure(tenant)
        except OSError as error:
            raise Refusal(Reason.SERVER_BUSY, f"cannot measure memory: {error.strerror}") from None
        room, cause = self.patrol.room(tenant)
        quota = self.quotas.of(tenant).memory
        if room < size + min(self._least_room, quota // 16 if quota else self._least_room):
            raise Refusal(Reason.SERVER_BUSY, cause)

    async def take_sandbox(self, tenant: str, template: str, allowed: pb.Limits) -> Sandbox:
        """For one call, after which it must be given to `discard`."""
        deadline = time.monotonic() + _MEMORY_SECONDS
        while True:
            try:
                self.check_memory(tenant)
                break
            except Refusal:
                if not (self._passing.total() and time.monotonic() < deadline):
                    raise
            await asyncio.sleep(0.05)
        sandbox = await self._take(tenant, template, allowed, patient=True)
        self._passing[tenant] += 1
        sandbox.on_close.append(lambda: self._passing.subtract([tenant]))
        return sandbox

    async def take_lasting_sandbox(
        self, tenant: str, template: str, allowed: pb.Limits, *, patient: bool = False
    ) -> Sandbox:
        """For a session. It counts as one until it is closed."""
        if self.sessions.over_quota(tenant):
            most = self.quotas.of(tenant).sessions
            raise Refusal(Reason.SERVER_BUSY, f"the tenant has its quota of {most} sessions")
        if self.sessions.total >= self.sessions.most and self.sessions.held:
            for action in self.on_shortage:
                action(max(self.sessions.held, key=self.sessions.held.__getitem__))
        self.check_memory(tenant)
        if not self.sessions.try_take(tenant):
            raise Refusal(Reason.SERVER_BUSY, f"the server has its {self.sessions.most} sessions")
        try:
            sandbox = await self._take(tenant, template, allowed, patient=patient)
        except BaseException:
            self.sessions.give_back(tenant)
            raise
        sandbox.on_close.append(lambda: self.sessions.give_back(tenant))
        return sandbox

    def discard(self, sandbox: Sandbox) -> None:
        self._host.pool.discard(sandbox)

    async def _take(
        self, tenant: str, template: str, allowed: pb.Limits, *, patient: bool
    ) -> Sandbox:
        try:
            sandbox = await self._host.pool.take(
                template, limits.allowance(allowed), patient=patient
            )
        except SandboxError as error:
            raise Refusal(Reason.NOT_SERVING, f"cannot make a sandbox: {error}"[:1000]) from None
        self.patrol.watch(tenant, sandbox)
        return sandbox


class Ticket:
    """All that one request holds, from its admission until `release`."""

    def __init__(self, scheduler: Scheduler, caller: Caller, request_bytes: int) -> None:
        self._scheduler, self._tenant, self._connection = (
            scheduler,
            caller.tenant,
            caller.connection,
        )
        self._request_bytes, self._response_bytes = request_bytes, 0
        self._turns = self._lent = 0

    @contextlib.asynccontextmanager
    async def turn(self, line: Hashable = None) -> AsyncIterator[None]:
        """Waits for a turn to run. A request may take several, one after another or at once.

        A tenant's lines take turns, so that a backlog holds up only its own. By default, each
        connection is one.
        """
        await self._scheduler.turns.take(self._tenant, line=line or self._connection)
        self._turns += 1
        try:
            yield
        finally:
            self.take_turn_back()
            self._turns -= 1
            self._scheduler.turns.give_back(self._tenant)

    def lend_turn(self) -> None:
        """While the code only waits."""
        if self._turns and not self._lent:
            self._lent = 1
            self._scheduler.turns.give_back(self._tenant)

    def take_turn_back(self) -> None:
        if self._lent:
            self._lent = 0
            self._scheduler.turns.take_anyway(self._tenant)

    def try_hold(self, size: int) -> bool:
        """For part of a response, as it is gathered."""
        shares = self._scheduler.response_bytes
        if not (size := size * _RESPONSE_COPIES):
            return True
        if held := not (shares.contended and size > _LARGE_BYTES) and shares.try_take(
            self._tenant, size
        ):
            self._response_bytes += size
        return held

    async def hold(self, size: int) -> None:
        """For a whole response, in place of its parts. Waits until earlier ones have left."""
        # All is given back first, or two that each hold a part could wait for each other.
        self._release_response()
        await self._scheduler.response_bytes.take(self._tenant, size * _RESPONSE_COPIES)
        self._response_bytes = size * _RESPONSE_COPIES

    def release(self) -> None:
        self._release_response()
        self._scheduler.request_bytes.give_back(self._tenant, self._request_bytes)
        self._scheduler.places.give_back(self._tenant)

    def _release_response(self) -> None:
        size, self._response_bytes = self._response_bytes, 0
        if size:
            self._scheduler.response_bytes.give_back(self._tenant, size)
