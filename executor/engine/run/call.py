"""An execution on its way through the queue and a sandbox, and the callers who wait for it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine, Iterator
from typing import Any, NamedTuple

from executor.engine.refusal import Reason, Refusal
from executor.v1 import executor_pb2 as pb

from .events import started_event
from .execution import Execution


class Caller(NamedTuple):
    name: str  # of its token, or "" where there are none
    trace_id: str


class Call:
    """Runs in a task of its own, so that no caller's cancellation leaves it half done."""

    def __init__(self, execution: Execution, request_id: str) -> None:
        self.execution: Execution | None = execution
        self.request_id = request_id
        self.response = execution.response
        self.size = execution.job.size
        self.callers = 0
        self._done = asyncio.Event()
        # Once set, an interrupt stops the code. Until then it cancels the wait for a turn.
        self.has_turn = False
        self._events, self._begun = execution.events, execution.begun
        self._refusal: Refusal | None = None

    def start(self, work: Coroutine[Any, Any, object]) -> None:
        self.task = asyncio.create_task(work)
        self.task.add_done_callback(self._on_done)

    def interrupt(self) -> None:
        if self.execution and self.has_turn:
            self.execution.stop(pb.STATUS_INTERRUPTED)
        else:
            self.task.cancel()

    def shut_down(self) -> None:
        if self.has_turn:
            self._refusal = Refusal(Reason.SANDBOX_LOST, "the server stopped while the code ran")
        else:
            self._refusal = Refusal(Reason.NOT_SERVING, "the server is stopping")
        self.interrupt()

    async def wait(self) -> pb.ExecuteResponse:
        with self._attending():
            return await self._result()

    async def stream(self) -> AsyncGenerator[pb.ExecuteStreamResponse]:
        """Only the first caller gets output as it comes. A repeat finds it in `done`."""
        events, self._events = self._events, None
        with self._attending():
            if events:
                async for event in events:
                    yield event
            else:
                await self._begun.wait()
                if self.has_turn:
                    yield started_event(self.response)
            yield pb.ExecuteStreamResponse(done=await self._result())

    @contextlib.contextmanager
    def _attending(self) -> Iterator[None]:
        self.callers += 1
        try:
            yield
        finally:
            self.callers -= 1
            if not self.request_id:
                self.interrupt()

    async def _result(self) -> pb.ExecuteResponse:
        await self._done.wait()
        if not self.task.cancelled():
            self.task.result()
        if self._refusal and self.response.status == pb.STATUS_INTERRUPTED:
            raise self._refusal
        return self.response

    def _on_done(self, task: asyncio.Task[object]) -> None:
        assert self.execution is not None
        if task.cancelled():
            self.execution.never_started()
        else:
            task.exception()  # there may be no caller left to take it
        if self.execution.events:
            self.execution.events.close()
        self.execution = None  # only the response is kept
        self._begun.set()
        self._done.set()
