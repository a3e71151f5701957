"""A sandbox that serves one call after another."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Callable, Iterator

from executor.engine.refusal import Reason, Refusal, no_session
from executor.engine.report.changes import Changes
from executor.engine.report.output import Output
from executor.engine.run.call import Call
from executor.engine.scheduler import Admission
from executor.guest.protocol import wire
from executor.guest.protocol.wire import Kind
from executor.sandbox.errors import SandboxError
from executor.sandbox.sandbox import Sandbox
from executor.v1 import executor_pb2 as pb

_MOST_CALLS = 64
_REST_AFTER_SECONDS = 1.0
# Of what background processes write between calls, for the next call to return.
_IDLE_OUTPUT_BYTES = 16 << 10


class Session:
    def __init__(
        self,
        description: pb.Session,
        sandbox: Sandbox,
        *,
        owner: str,
        env: dict[str, str],
        idle_seconds: float,
        on_close: Callable[["Session"], None],
    ) -> None:
        self.id, self.limits, self._description = description.id, description.limits, description
        self.sandbox, self.owner, self.env = sandbox, owner, env
        self.changes = Changes(sandbox.workspace)
        self.upload_turns = asyncio.Semaphore(4)
        self.last_call: Call | None = None
        self._finished_ids: collections.deque[int] = collections.deque(maxlen=4 * _MOST_CALLS)
        # The request_id of an interrupt that found no call, and until when it stands.
        self._early_interrupt = 0, 0.0
        self._idle_seconds, self._on_close = idle_seconds, on_close
        self._calls: list[Call] = []  # running or queued
        self._turn = asyncio.Lock()  # first come, first served
        self._users = 0
        self._idle_since = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_is_far = False
        self._loss_known = False  # a response has dealt with the present worker's death
        self._loss_unreported = False  # no caller has heard of a death yet
        self._ending = False
        self._idle_output = _no_output()
        sandbox.worker.listen(self)
        self._plan_idling()

    @property
    def busy(self) -> bool:
        return self._users > 0

    def describe(self) -> pb.Session:
        """Restarts the idle clock."""
        self._idle_since = time.monotonic()
        self._description.expires_at.FromNanoseconds(time.time_ns() + int(self._idle_seconds * 1e9))
        return self._description

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Meanwhile the session does not expire, and has its whole share of CPU."""
        self._users += 1
        try:
            self.sandbox.rest(False)
            yield
        finally:
            self._users -= 1
            self._idle_since = time.monotonic()
            self._plan_idling()

    def find(self, request_id: str) -> Call | None:
        """The call that this one repeats."""
        for call in (*self._calls, self.last_call):
            if call and call.request_id == request_id:
                return call
        if hash(request_id) in self._finished_ids:
            message = "the call with this request_id has run, and its response is no longer kept"
            raise Refusal(Reason.SANDBOX_LOST, message)
        return None

    def check_room(self) -> None:
        if len(self._calls) >= _MOST_CALLS:
            raise Refusal(Reason.SERVER_BUSY, f"the session has {_MOST_CALLS} calls waiting")

    def submit(self, call: Call, admission: Admission) -> None:
        self._calls.append(call)
        call.start(self._run(call, admission))
        call.task.add_done_callback(lambda _: self._on_done(call))
        interrupted, until = self._early_interrupt
        if interrupted == hash(call.request_id) and time.monotonic() < until:
            call.interrupt()

    def interrupt(self, request_id: str) -> None:
        self._idle_since = time.monotonic()
        if call := next((c for c in self._calls if request_id in ("", c.request_id)), None):
            call.interrupt()
        elif request_id:  # it may have overtaken its call
            self._early_interrupt = hash(request_id), time.monotonic() + 10

    async def close(self) -> None:
        """Calls in progress are answered first, as interrupted."""
        self._end()
        for call in self._calls:
            if call.execution:
                call.execution.session_goes_on = False
            call.interrupt()
        self.sandbox.worker.kill()
        if self._calls:
            await asyncio.wait([call.task for call in self._calls])

    def on_output(self, stream: int, data: bytes) -> None:
        self._idle_output[stream].add(data)

    def on_frame(self, kind: Kind, fields: list[bytes]) -> None:
        """No call is there to show what a background thread displays."""

    def on_end(self) -> None:
        self.check_template()

    def check_template(self) -> bool:
        """Ends the session if its template has died. Returns whether it is still open."""
        if self.sandbox.jail.ended.is_set():
            self._end()
        return not self._ending

    async def _run(self, call: Call, admission: Admission) -> None:
        execution = call.execution
        assert execution is not None
        with self.in_use():
            async with self._turn, admission:
                await self.changes.let_clock_tick()
                await self._have_a_worker()
                call.has_turn = True
                for stream, output in enumerate(self._idle_output):
                    execution.take_earlier(stream, output)
                self._idle_output = _no_output()
                execution.outcome.lost_before = self._loss_unreported
                try:
                    await execution.run(self.sandbox, self.changes, self)
                    self._loss_unreported = call.response.state_lost and not call.callers
                    self._loss_known = execution.outcome.lost_now
                finally:
                    self.check_template()

    async def _have_a_worker(self) -> None:
        worker = self.sandbox.worker
        if not (worker.ended.is_set() or worker.killed):
            return
        self._loss_unreported |= not self._loss_known
        try:
            await self.sandbox.replace_worker()
        except SandboxError as error:
            if not self.check_template():
                raise no_session() from None
            raise Refusal(Reason.SERVER_BUSY, f"cannot replace the interpreter: {error}") from None
        self.sandbox.worker.send_now(wire.encode(Kind.CLAIM, wire.CALL_TAG))
        self._loss_known = False

    def _on_done(self, call: Call) -> None:
        self._calls.remove(call)
        # A call that was refused has not run, so a repeat of it should.
        failure = None if call.task.cancelled() else call.task.exception()
        refused = isinstance(failure, Refusal) and failure.reason is not Reason.SANDBOX_LOST
        if call.request_id and not refused:
            self.last_call = call
            self._finished_ids.append(hash(call.request_id))
        if self._ending and not self._calls:
            self.sandbox.close()

    def _plan_idling(self) -> None:
        """One timer serves many calls: it looks at the clock when it fires."""
        if not self._ending and (self._timer is None or self._timer_is_far):
            self._set_timer(min(_REST_AFTER_SECONDS, self._idle_seconds))

    def _set_timer(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_is_far = delay > _REST_AFTER_SECONDS
        self._timer = asyncio.get_running_loop().call_later(max(delay, 0.001), self._idle)

    def _idle(self) -> None:
        self._timer = None
        idle = time.monotonic() - self._idle_since
        if self._users:
            return
        if idle >= self._idle_seconds and not self._calls:
            self._end()
        else:
            self.sandbox.rest(True)
            self._set_timer(self._idle_seconds - idle)

    def _end(self) -> None:
        if not self._ending:
            self._ending = True
            if self._timer:
                self._timer.cancel()
            self._on_close(self)
        if not self._calls:
            self.sandbox.close()


def _no_output() -> tuple[Output, Output]:
    return Output(_IDLE_OUTPUT_BYTES), Output(_IDLE_OUTPUT_BYTES)
