"""The one owner of a call, from its admission until its response has left."""

import asyncio
import contextlib
import enum
import functools
import os
import time
from collections.abc import AsyncGenerator, Callable

from executor.api.reasons import Reason
from executor.engine.refusal import Refusal
from executor.engine.report import response
from executor.engine.report.changes import is_large, off_loop_if
from executor.engine.scheduler import Scheduler, Ticket
from executor.engine.service import Caller
from executor.guest.protocol.messages import TRACEBACK_BYTES, Done
from executor.sandbox.tasks import spawn
from executor.v1 import executor_pb2 as pb

from . import writing
from .collector import Collector
from .events import Events, started_event
from .execution import Execution
from .job import Job
from .place import Lease, Place

# Told of every call that reached a sandbox. One that was lost has no status.
Observer = Callable[[pb.ExecuteResponse, Caller], None]


class Phase(enum.IntEnum):
    QUEUED = enum.auto()  # behind its session's earlier calls, or for a turn and a sandbox
    WRITING = enum.auto()  # its files and stdin
    RUNNING = enum.auto()
    REPORTING = enum.auto()  # its changed files are read, and all is fitted into the response
    SENDING = enum.auto()  # until each caller who waits has the response, or has left
    DONE = enum.auto()


class Calls:
    """Those in progress."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._calls: set[Call] = set()
        self.observers: list[Observer] = []

    def start(self, job: Job, place: Place, caller: Caller, *, streamed: bool) -> "Call":
        """Each runs in a task of its own, so that no caller's leaving can cut it off midway."""
        call = Call(job, place, caller, streamed=streamed)
        ticket = self._scheduler.admit(caller, job.size)
        try:
            place.enter(call)
        except Refusal:
            ticket.release()
            raise
        call.attend(caller)
        self._calls.add(call)
        spawn(call.live(ticket, self.observers, self._calls.remove))
        return call

    async def shut_down(self) -> None:
        for call in self._calls:
            call.shut_down()
        for call in list(self._calls):
            await call.answered.wait()


class Call:
    def __init__(self, job: Job, place: Place, caller: Caller, *, streamed: bool) -> None:
        self.job, self._place, self._caller = job, place, caller
        self.phase = Phase.QUEUED
        self.response = pb.ExecuteResponse(id=_new_id(now := time.time_ns()))
        self.response.created_at.FromNanoseconds(now)
        self._clock_offset = now - time.monotonic_ns()  # so that the times never run backwards
        self.failure: Exception | None = None
        self._started, self.answered = asyncio.Event(), asyncio.Event()
        self._events = self._unread_events = (
            Events(job.limits.output_bytes, job.response_bytes) if streamed else None
        )
        self._callers, self._unattended = 0, asyncio.Event()
        # Stops the phase at hand. A phase that starts later looks at `_interrupted`.
        self._stop: Callable[[], None] | None = None
        self._interrupted = False

    async def live(
        self, ticket: Ticket, observers: list[Observer], on_done: Callable[["Call"], None]
    ) -> None:
        try:
            async with contextlib.AsyncExitStack() as held:
                if lease := await self._queue(ticket, held):
                    await self._use(lease)
                else:
                    self._never_started()
        except Exception as error:
            self.failure = error
        reached_sandbox, self.phase, self._stop = self.phase > Phase.QUEUED, Phase.SENDING, None
        try:
            self._place.leave(self)
        finally:
            self._announce()
            for observer in observers if reached_sandbox else ():
                # After the answer, and before any later request.
                asyncio.get_running_loop().call_soon(observer, self.response, self._caller)
            await self._unattended.wait()
            self.phase = Phase.DONE
            ticket.release()
            on_done(self)

    async def _queue(self, ticket: Ticket, held: contextlib.AsyncExitStack) -> Lease | None:
        """None if the call is interrupted first."""
        if self._interrupted:
            return None
        try:
            async with asyncio.timeout(None) as wait:
                self._stop = functools.partial(wait.reschedule, 0)
                await self._place.wait_for_earlier(self)
                await held.enter_async_context(ticket.turn())
                lease = await held.enter_async_context(self._place.lend(self._caller.tenant))
        except TimeoutError:
            return None
        finally:
            self._stop = None
        return None if self._interrupted else lease

    async def _use(self, lease: Lease) -> None:
        interpreter = lease.sandbox.interpreter
        collector = Collector(self.job, interpreter, self._events)
        try:
            execution = await self._write(lease) or await self._run(lease, collector)
            await self._report(lease, collector, execution)
        except OSError as error:  # such as no descriptor left with which to read the meter
            interpreter.kill()
            message = f"the server could not measure the sandbox: {error.strerror}"
            raise Refusal(Reason.SANDBOX_LOST, message) from None

    async def _write(self, lease: Lease) -> Execution | None:
        """Returns the execution of the writing, if the call has ended in it."""
        self.phase = Phase.WRITING
        if not self.job.inputs:
            return None
        execution = self._new_execution(lease, writing.limits_for(self.job.limits))
        written = await writing.write(execution, lease, self.job.inputs)
        if written and not self._interrupted:
            return None
        if self._interrupted:
            execution.verdict = execution.verdict or pb.STATUS_INTERRUPTED
        self.response.started_at.FromNanoseconds(self._now())
        return execution

    async def _run(self, lease: Lease, collector: Collector) -> Execution:
        self.phase = Phase.RUNNING
        interpreter, background = lease.sandbox.interpreter, lease.background
        self.response.started_at.FromNanoseconds(self._now())
        self._started.set()
        if self._events:
            self._events.add(started_event(self.response))
        if background:
            collector.take_earlier(background.take_output())
        execution = self._new_execution(lease, self.job.limits)
        frame_bytes = self.job.response_bytes + 4 * TRACEBACK_BYTES
        exchange = interpreter.exchange(Done, collector.on_message, frame_bytes)
        between_calls, interpreter.on_output = interpreter.on_output, collector.on_output
        try:
            await execution.run(exchange, [self.job.order(is_last=not background)])
            interpreter.read_output()
        finally:
            interpreter.on_output = between_calls
        return execution

    async def _report(self, lease: Lease, collector: Collector, execution: Execution) -> None:
        self.phase = Phase.REPORTING
        sandbox, outcome, reply = lease.sandbox, collector.outcome, self.response
        reply.status, reply.exit_code = execution.judge()
        reply.usage.wall_time.FromNanoseconds(execution.wall_ns)
        reply.usage.cpu_time.FromNanoseconds(execution.cpu_ns)
        reply.usage.peak_memory_bytes = sandbox.meter.peak_memory_bytes()
        outcome.broke_protocol = sandbox.interpreter.broke_protocol
        outcome.in_session = self._place.goes_on
        outcome.background_killed = execution.background_killed
        outcome.lost_before = sandbox.interpreter.generation != lease.known_generation
        outcome.lost_now = self._place.goes_on and not sandbox.interpreter.alive
        reply.state_lost = outcome.lost_before or outcome.lost_now
        outcome.notes, reply.rolled_back = list(lease.notes), lease.rolled_back
        fill = functools.partial(response.fill, reply, self.job, outcome, lease.changes)
        await off_loop_if(collector.size > 1 << 18 or is_large(sandbox.workspace), fill)
        reply.completed_at.FromNanoseconds(self._now())
        if self._callers and lease.background:  # or else the next caller is told too
            lease.known_generation = sandbox.interpreter.generation + outcome.lost_now
            lease.notes, lease.rolled_back = [], False
            lease.background.reported_kills = execution.memory_kills

    def _never_started(self) -> None:
        self.response.status, self.response.exit_code = pb.STATUS_INTERRUPTED, 130
        self.response.code_output = "[Interrupted before the code started.]\n"
        for moment in (self.response.started_at, self.response.completed_at):
            moment.FromNanoseconds(self._now())

    def _announce(self) -> None:
        self.job = self.job.without_content()  # a session keeps its last call
        if self._events:
            self._events.close()
            self._events = None
        self._started.set()
        self.answered.set()

    def _new_execution(self, lease: Lease, limits: pb.Limits) -> Execution:
        execution = Execution(lease.sandbox, limits, lease.background)
        self._stop = functools.partial(execution.stop, pb.STATUS_INTERRUPTED)
        return execution

    def _now(self) -> int:
        return time.monotonic_ns() + self._clock_offset

    # What callers do.

    def interrupt(self) -> None:
        if not self._interrupted and self._stop:
            self._stop()
        self._interrupted = True

    def shut_down(self) -> None:
        if self.phase is Phase.QUEUED:
            self.failure = Refusal(Reason.NOT_SERVING, "the server is stopping")
        elif self.phase <= Phase.RUNNING:
            self.failure = Refusal(Reason.SANDBOX_LOST, "the server stopped while the code ran")
        self.interrupt()

    def attend(self, caller: Caller) -> None:
        """Only a call with a request_id outlives its caller."""

        def on_leaving() -> None:
            self._callers -= 1
            if not self._callers:
                self._unattended.set()
            if not self.job.request_id:
                self.interrupt()

        self._callers += 1
        self._unattended.clear()
        caller.until_answered.callback(on_leaving)

    async def result(self) -> pb.ExecuteResponse:
        await self.answered.wait()
        if self.failure:
            raise self.failure
        return self.response

    async def events(self) -> AsyncGenerator[pb.ExecuteStreamResponse]:
        """Only the first caller gets output as it comes. A repeat finds it in `done`."""
        events, self._unread_events = self._unread_events, None
        if events:
            async for event in events:
                yield event
        else:
            await self._started.wait()
            if not self.failure:
                yield started_event(self.response)
        yield pb.ExecuteStreamResponse(done=await self.result())


def _new_id(now_ns: int) -> str:
    """A UUIDv7, which the standard library has only from Python 3.14."""
    bits = int.from_bytes(os.urandom(10)) & ~(0xF << 76 | 0x3 << 62) | 0x7 << 76 | 0x2 << 62
    return f"tool_exec_{now_ns // 1_000_000:012x}{bits:020x}"
