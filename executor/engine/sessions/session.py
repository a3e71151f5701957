"""A session: a lasting record, whose calls take turns in its sandbox."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator

from executor.api.reasons import Reason
from executor.engine.refusal import Refusal, no_session
from executor.engine.report.changes import Changes
from executor.engine.run import recovery
from executor.engine.run.background import Background
from executor.engine.run.call import Call
from executor.engine.run.place import Lease
from executor.sandbox.errors import SandboxError
from executor.sandbox.sandbox import Sandbox
from executor.v1 import executor_pb2 as pb

from .replays import Replays

_MOST_CALLS = 64
_THROTTLE_AFTER_SECONDS = 1.0


class Session:
    def __init__(
        self,
        description: pb.Session,
        *,
        tenant: str,
        env: dict[str, str],
        idle_seconds: float,
        replays: Replays,
        on_end: Callable[["Session"], None],
    ) -> None:
        self.id, self.limits, self._description = description.id, description.limits, description
        self.tenant, self.env, self.replays = tenant, env, replays
        self.rollback = True
        self.upload_turns = asyncio.Semaphore(4)
        self._idle_seconds, self._on_end = idle_seconds, on_end
        self._live: Lease | None = None
        self._ended = False
        self._calls: list[Call] = []  # the first has the sandbox
        self._users = 0  # transfers, which do not wait for calls
        self._idle_since = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def move_into(self, sandbox: Sandbox) -> None:
        background = Background(sandbox)
        self._live = Lease(sandbox, Changes(sandbox, lasting=True), background)
        sandbox.interpreter.on_output = background.on_output
        sandbox.jail.on_loss.add(self._end_unless_called)
        sandbox.on_close.append(lambda: sandbox.jail.on_loss.discard(self._end_unless_called))
        if self.rollback:
            sandbox.keep_checkpoints()
        self._note_use()

    @property
    def goes_on(self) -> bool:
        return not (self._ended or (self._live and self._live.sandbox.jail.ended.is_set()))

    @property
    def busy(self) -> bool:
        return bool(self._users or self._calls)

    @property
    def description(self) -> pb.Session:
        left = self._idle_seconds - (0 if self.busy else time.monotonic() - self._idle_since)
        self._description.expires_at.FromNanoseconds(time.time_ns() + int(left * 1e9))
        return self._description

    def describe(self) -> pb.Session:
        """Restarts the idle clock."""
        self._idle_since = time.monotonic()
        return self.description

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Lease]:
        """Its sandbox. Meanwhile the session does not expire, and has its whole share of CPU."""
        if self._live is None or not self.goes_on:
            raise no_session()
        self._users += 1
        try:
            self._live.sandbox.unthrottle()
            yield self._live
        finally:
            self._users -= 1
            self._note_use()

    def interrupt(self, request_id: str) -> None:
        self._idle_since = time.monotonic()
        if call := next((c for c in self._calls if request_id in ("", c.job.request_id)), None):
            call.interrupt()
        elif request_id:
            self.replays.interrupt_early(request_id)

    async def close(self) -> None:
        """Calls in progress are answered first, as interrupted."""
        self.end()
        for call in list(self._calls):
            await call.answered.wait()

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self._on_end(self)
            for call in self._calls:
                call.interrupt()
        if self._timer:
            self._timer.cancel()
        if self._live:
            self._live.sandbox.interpreter.kill()
        if not self._calls:
            self.replays.forget_last()
            if self._live:
                self._live.sandbox.close()

    # As the place of its calls.

    def enter(self, call: Call) -> None:
        if len(self._calls) >= _MOST_CALLS:
            raise Refusal(Reason.SERVER_BUSY, f"the session has {_MOST_CALLS} calls waiting")
        self._calls.append(call)
        self.replays.add(call)

    async def wait_for_earlier(self, call: Call) -> None:
        while place := self._calls.index(call):
            await self._calls[place - 1].answered.wait()

    @contextlib.asynccontextmanager
    async def lend(self, tenant: str) -> AsyncIterator[Lease]:
        async with self.use() as live:
            await live.changes.let_clock_tick()
            if not live.sandbox.interpreter.alive:
                with self.making("cannot replace the interpreter"):
                    await recovery.revive(live)
            yield live

    def leave(self, call: Call) -> None:
        self._calls.remove(call)
        self.replays.finish(call)
        if not self.goes_on:
            self._end_unless_called()

    @contextlib.contextmanager
    def making(self, problem: str) -> Iterator[None]:
        """Around work that needs a new worker, which there may be no room or no template for."""
        try:
            yield
        except (SandboxError, OSError) as error:
            if not self.goes_on:
                raise no_session() from None
            raise Refusal(Reason.SERVER_BUSY, f"{problem}: {error}") from None

    def _end_unless_called(self) -> None:
        """Calls find out for themselves what has happened, and the last to leave comes here."""
        if not self._calls:
            self.end()

    def _note_use(self) -> None:
        """One timer serves many calls: it looks at the clock when it fires."""
        self._idle_since = time.monotonic()
        soon = min(_THROTTLE_AFTER_SECONDS, self._idle_seconds)
        if self._timer is None or self._timer.when() > asyncio.get_running_loop().time() + soon:
            self._set_timer(soon)

    def _set_timer(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._ended:
            self._timer = asyncio.get_running_loop().call_later(max(delay, 0.001), self._on_timer)

    def _on_timer(self) -> None:
        left = self._idle_since + self._idle_seconds - time.monotonic()
        if self.busy:
            self._set_timer(_THROTTLE_AFTER_SECONDS)
        elif left <= 0:
            self.end()
        else:
            self._set_timer(left)
            if self._live:
                self._live.sandbox.throttle()
