"""One execution: sends a job to a worker, holds it to its limits and gives the verdict.

Time, CPU, memory and the verdicts on them come from the server's clock and the sandbox's meter.
"""

import asyncio
import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable, Collection

from executor.engine.limits import seconds
from executor.engine.refusal import Reason, Refusal
from executor.engine.report import response
from executor.engine.report.changes import Changes, is_large, off_loop_if
from executor.engine.report.outcome import Outcome
from executor.engine.report.output import Output, as_utf8
from executor.guest.protocol import wire
from executor.guest.protocol.wire import Kind
from executor.sandbox import processes
from executor.sandbox.interpreter import STDOUT, Listener
from executor.sandbox.sandbox import Sandbox
from executor.v1 import executor_pb2 as pb

from . import writing
from .events import Events, started_event
from .job import Job

_INPUT_SECONDS = 60
_CHECK_SECONDS = 0.25
# After a stop. An interrupt that comes just before a blocking call is lost, so it is repeated.
_REPEAT_SECONDS = (0.3, 1.0)
# A session has variables to lose, so it gets longer to answer.
_GRACE_SECONDS, _SESSION_GRACE_SECONDS = 0.5, 2.0
_CORES = os.cpu_count() or 1


class Execution:
    def __init__(self, job: Job, *, in_session: bool, streamed: bool) -> None:
        self.job = job
        self._in_session = self.session_goes_on = in_session
        self.response = pb.ExecuteResponse(id=_new_id(now := time.time_ns()))
        self.response.created_at.FromNanoseconds(now)
        self._clock_offset = now - time.monotonic_ns()  # so that the times never run backwards
        output_bytes = min(job.limits.output_bytes, job.response_bytes)
        self.outcome = Outcome(Output(output_bytes), Output(output_bytes))
        self.events = Events(job.limits.output_bytes, job.response_bytes) if streamed else None
        self._loop = asyncio.get_running_loop()
        self._timers: dict[object, asyncio.TimerHandle] = {}
        self.begun, self._answered = asyncio.Event(), asyncio.Event()
        self._failure: OSError | None = None
        self._sandbox: Sandbox | None = None  # while the worker is busy with this
        self._sending: asyncio.Task[None] | None = None
        self._running = False
        self._verdict: pb.Status.ValueType | None = None
        self._saved: tuple[int, int] | None = None
        self._exit_code: int | None = None
        self._older_processes: Collection[int] = ()
        self._display_bytes = 0
        self._cpu_before = self._kills_before = 0

    async def run(self, sandbox: Sandbox, changes: Changes, next_listener: Listener | None) -> None:
        """Completes `response`. If this is cancelled, the caller must close the sandbox."""
        try:
            await self._supervise(sandbox, changes, next_listener)
            workspace = sandbox.workspace
            fill = functools.partial(
                response.fill, self.response, self.job, self.outcome, changes, workspace
            )
            size = self.outcome.stdout.size + self.outcome.stderr.size + self._display_bytes
            await off_loop_if(size > 1 << 18 or is_large(workspace), fill)
        except OSError as error:  # such as no descriptor left with which to read the meter
            sandbox.worker.kill()
            message = f"the server could not measure the sandbox: {error.strerror}"
            raise Refusal(Reason.SANDBOX_LOST, message) from None
        self.response.completed_at.FromNanoseconds(self._now())

    async def _supervise(
        self, sandbox: Sandbox, changes: Changes, next_listener: Listener | None
    ) -> None:
        worker, meter = sandbox.worker, sandbox.meter
        self._sandbox = sandbox
        worker.listen(self, frame_bytes=self.job.response_bytes + 4 * wire.TRACEBACK_BYTES)
        try:
            if self._in_session:
                self._older_processes = set(processes.children(worker.pids))
                self._kills_before = meter.memory_kills()
            if self.job.inputs:
                await self._write_inputs(sandbox, changes)
            self._cpu_before = meter.cpu_ns()
            self.response.started_at.FromNanoseconds(started := self._now())
            if self._verdict is None and not worker.ended.is_set():
                await self._run_code(sandbox)
            wall_ns = self._now() - started
            cpu_ns = meter.cpu_ns() - self._cpu_before
            self._check_limits(sandbox, cpu_ns)
            if self._verdict is not None and self._in_session:
                await self._end_new_processes(sandbox)
            worker.read_output()
        finally:
            self._sandbox = None
            worker.listen(next_listener)
            for waiting in (*self._timers.values(), self._sending):
                if waiting:
                    waiting.cancel()

        self.response.status, self.response.exit_code = self._judge(sandbox)
        self.response.usage.wall_time.FromNanoseconds(wall_ns)
        self.response.usage.cpu_time.FromNanoseconds(cpu_ns)
        self.response.usage.peak_memory_bytes = meter.peak_memory_bytes()
        self.outcome.lost_now = self.session_goes_on and (worker.ended.is_set() or worker.killed)
        self.response.state_lost = self.outcome.lost_before or self.outcome.lost_now
        self.outcome.broke_protocol = worker.broke_protocol

    def take_earlier(self, stream: int, output: Output) -> None:
        """Output from between a session's calls."""
        if output.size:
            text, cut = output.text(output.limit)
            self.on_output(stream, text)
            self.outcome.clipped |= cut
            self.response.stdout_truncated |= cut and stream == STDOUT

    def never_started(self) -> None:
        """Completes the response of a call that was interrupted as it queued."""
        self.response.status, self.response.exit_code = pb.STATUS_INTERRUPTED, 130
        self.response.code_output = "[Interrupted before the code started.]\n"
        for moment in (self.response.started_at, self.response.completed_at):
            moment.FromNanoseconds(self._now())

    def stop(self, verdict: pb.Status.ValueType) -> None:
        """Interrupts the code, and kills it if it has not answered after a grace."""
        if self._verdict is not None or self._exit_code is not None:
            return
        self._verdict = verdict
        if self._sandbox is None:
            return
        worker, older = self._sandbox.worker, self._older_processes

        def interrupt(for_the_others: signal.Signals) -> None:
            worker.interrupt()
            with contextlib.suppress(OSError):  # the kill is still to come
                worker.signal_others(for_the_others, sparing=older)

        if self._running:
            grace = _SESSION_GRACE_SECONDS if self._in_session else _GRACE_SECONDS
            self._after("kill", grace, worker.kill)
            for delay in _REPEAT_SECONDS:  # `cmd &` ignores SIGINT
                self._after(delay, delay, functools.partial(interrupt, signal.SIGKILL))
            interrupt(signal.SIGINT)

    async def _write_inputs(self, sandbox: Sandbox, changes: Changes) -> None:
        self._after("kill", _INPUT_SECONDS, sandbox.worker.kill)
        self._sending = asyncio.create_task(
            writing.send_all(sandbox.worker, self.job.input_frames())
        )
        if not sandbox.worker.ended.is_set():
            await self._answered.wait()
        self._timers.pop("kill").cancel()
        self._sending.cancel()
        paths = list(self.job.inputs)
        self.job.inputs.clear()  # a session keeps its last execution
        if self._saved and (refusal := writing.refusal_for(self._saved, "files", paths)):
            raise refusal
        await off_loop_if(len(paths) > 64, lambda: changes.expect(paths))

    async def _run_code(self, sandbox: Sandbox) -> None:
        self._running = True
        self._answered.clear()
        self.begun.set()
        if rest := sandbox.worker.send_now(self.job.run_frame(last=not self._in_session)):
            self._sending = asyncio.create_task(sandbox.worker.send(rest))
        if self.events:
            self.events.start(started_event(self.response))
        self._deadline = time.monotonic() + seconds(self.job.limits.timeout)
        self._plan_check(0)
        await self._answered.wait()
        self._running = False
        for timer in self._timers.values():
            timer.cancel()
        if self._failure:
            raise self._failure

    def _plan_check(self, cpu_ns: int) -> None:
        delay = min(_CHECK_SECONDS, self._deadline - time.monotonic())
        if budget := seconds(self.job.limits.cpu_time):
            # No sooner could the budget run out.
            delay = min(delay, max((budget - cpu_ns / 1e9) / _CORES, 0.01))
        self._after("check", max(delay, 0.001), self._check)

    def _check(self) -> None:
        assert self._sandbox is not None
        try:
            cpu_ns = self._sandbox.meter.cpu_ns() - self._cpu_before
            self._check_limits(self._sandbox, cpu_ns)
        except OSError as error:  # code that cannot be measured does not go on
            self._failure = error
            self._answered.set()
            return
        if time.monotonic() >= self._deadline:
            self.stop(pb.STATUS_TIME_LIMIT)
        if self._verdict is None:
            self._plan_check(cpu_ns)

    def _check_limits(self, sandbox: Sandbox, cpu_ns: int) -> None:
        if sandbox.meter.memory_kills() > self._kills_before:
            verdict = pb.STATUS_MEMORY_LIMIT
        elif 0 < seconds(self.job.limits.cpu_time) <= cpu_ns / 1e9:
            verdict = pb.STATUS_CPU_LIMIT
        else:
            return
        if self._running:
            self.stop(verdict)
        self._verdict = self._verdict or verdict

    async def _end_new_processes(self, sandbox: Sandbox) -> None:
        for attempt in range(30):
            if not sandbox.worker.signal_others(signal.SIGKILL, sparing=self._older_processes):
                return
            await asyncio.sleep(0.003 * attempt)
        sandbox.worker.kill()  # they fork faster than they can be found

    def _judge(self, sandbox: Sandbox) -> tuple[pb.Status.ValueType, int]:
        worker, exit_code = sandbox.worker, self._exit_code
        if exit_code is None and worker.ended.is_set():
            if worker.status is None:
                message = "the sandbox's template died while the code ran"
                raise Refusal(Reason.SANDBOX_LOST, message)
            exit_code = os.waitstatus_to_exitcode(worker.status)
        if self._verdict is not None:
            killed = self._verdict == pb.STATUS_MEMORY_LIMIT or exit_code == -signal.SIGKILL
            return self._verdict, 137 if killed else 130
        assert exit_code is not None
        if exit_code < 0:
            return pb.STATUS_CRASHED, 128 - exit_code
        return pb.STATUS_ERROR if exit_code else pb.STATUS_OK, exit_code

    def on_output(self, stream: int, data: bytes) -> None:
        (self.outcome.stdout, self.outcome.stderr)[stream].add(data)
        if self.events:
            self.events.add_output(stream, data)

    def on_frame(self, kind: Kind, fields: list[bytes]) -> None:
        if kind is Kind.SAVED and self._saved is None and not self._running:
            self._saved = writing.parse_saved(fields)
            self._answered.set()
        elif not self._running or self._exit_code is not None:
            return  # from a thread that an earlier call left
        elif kind is Kind.DONE:
            (code,) = (int(field[:10]) for field in fields)
            if not -signal.NSIG < code < 256:
                raise ValueError("no such exit code")
            self._exit_code = code
            self._answered.set()
        elif kind is Kind.RESULT:
            (text,) = fields
            self.outcome.result = self._text(text, self.job.limits.output_bytes)
        elif kind is Kind.ERROR:
            name, message, traceback = fields
            self.outcome.error = (
                self._text(name, wire.NAME_BYTES),
                self._text(message, self.job.limits.output_bytes),
                self._text(traceback, wire.TRACEBACK_BYTES),
            )
        elif kind in (Kind.DISPLAY, Kind.VALUE_DISPLAY):
            self._on_display(kind, fields)
        elif kind is Kind.CLIPPED:
            self.outcome.clipped = True
        elif kind is Kind.NOT_SHOWN:
            self.outcome.displays_left_out = True
        else:
            raise ValueError("not a worker's frame")

    def on_end(self) -> None:
        self._answered.set()

    def _on_display(self, kind: Kind, fields: list[bytes]) -> None:
        assert self._sandbox is not None
        size = sum(map(len, fields)) + 16 * len(fields)
        if self._display_bytes + size > self.job.response_bytes - 16:
            self.outcome.displays_left_out = True
            return
        self._display_bytes += size
        forms = zip(fields[::2], fields[1::2], strict=True)
        display = pb.Display(
            data={mime[:128].decode("ascii", "ignore"): form for mime, form in forms}
        )
        self.outcome.displays.append(display)
        if kind is Kind.VALUE_DISPLAY:
            self.outcome.value_display = display
        if self.events:
            self._sandbox.worker.read_output()  # what was printed before it comes before it
            self.events.add(pb.ExecuteStreamResponse(display=display))

    def _text(self, text: bytes, limit: int) -> bytes:
        self.outcome.clipped |= len(text) > limit
        return as_utf8(wire.clip(text, limit))

    def _after(self, name: object, delay: float, action: Callable[[], None]) -> None:
        self._timers[name] = self._loop.call_later(delay, action)

    def _now(self) -> int:
        return time.monotonic_ns() + self._clock_offset


def _new_id(now_ns: int) -> str:
    """A UUIDv7, which the standard library has only from Python 3.14."""
    bits = int.from_bytes(os.urandom(10)) & ~(0xF << 76 | 0x3 << 62) | 0x7 << 76 | 0x2 << 62
    return f"tool_exec_{now_ns // 1_000_000:012x}{bits:020x}"
