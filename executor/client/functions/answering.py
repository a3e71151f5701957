"""Runs each function that one execution calls, once, and brings the answer to the server."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grpc

from executor.client.errors import (
    BadRequestError,
    ConnectionFailedError,
    ExecutorError,
    NotServingError,
    ServerBusyError,
)
from executor.v1 import executor_pb2 as pb

from .function import Function, raised, returned

_AT_ONCE = 32  # as many as the server lets the code call at once
_PAUSE_SECONDS = 0.2
_LARGE_BYTES = 64 << 10
# The last two are how gRPC reports a closed channel.
_FAILURES = (ExecutorError, ValueError, grpc.aio.UsageError)


class _Answering:
    def __init__(
        self, functions: dict[str, Function], send: Callable[[pb.AnswerToolCallRequest], Any]
    ) -> None:
        self._functions, self._send = functions, send
        self._seen: set[str] = set()
        self._threads = ThreadPoolExecutor(_AT_ONCE, "executor-tool")
        self._running: set[asyncio.Task[None] | Future[Any]] = set()
        # Large answers go one at a time: each costs the server memory, even if it is refused.
        self._sending, self._sending_async = threading.Lock(), asyncio.Lock()
        self._closed = False

    def take(self, call: pb.ToolCall) -> None:
        """After a broken connection the server sends again what it has no answer to."""
        if call.id not in self._seen:
            self._seen.add(call.id)
            self._start(call)

    def close(self) -> None:
        """Cancels each `async def`. A `def` cannot be stopped, and runs to its end."""
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for running in list(self._running):
            running.cancel()

    def _start(self, call: pb.ToolCall) -> None:
        raise NotImplementedError

    def _keep(self, running: "asyncio.Task[None] | Future[Any]") -> None:
        self._running.add(running)
        running.add_done_callback(self._running.discard)

    def _next_to_send(
        self, failure: Exception, call: pb.ToolCall, answer: pb.AnswerToolCallRequest
    ) -> pb.AnswerToolCallRequest | None:
        """What to send next. An answer is tried for as long as its execution goes on."""
        if isinstance(failure, BadRequestError) and not answer.HasField("error"):
            return raised(call, ValueError(str(failure)))
        transient = isinstance(failure, ConnectionFailedError | NotServingError | ServerBusyError)
        return answer if transient and not self._closed else None


class SyncAnswering(_Answering):
    def _start(self, call: pb.ToolCall) -> None:
        self._threads.submit(contextvars.copy_context().run, self._answer, call)

    def _answer(self, call: pb.ToolCall) -> None:
        answer: pb.AnswerToolCallRequest | None
        try:
            value = self._functions[call.name].bind(call.arguments_json)()
            if inspect.isawaitable(value):
                running = asyncio.run_coroutine_threadsafe(_awaited(value), _loop(os.getpid()))
                self._keep(running)
                value = running.result()
            answer = returned(call, value)
        except BaseException as error:
            answer = raised(call, error)
        with self._sending if _is_large(answer) else contextlib.nullcontext():
            while answer is not None and not self._closed:
                try:
                    self._send(answer)
                    return
                except _FAILURES as failure:
                    answer = self._next_to_send(failure, call, answer)
                    time.sleep(_PAUSE_SECONDS)


class AsyncAnswering(_Answering):
    def _start(self, call: pb.ToolCall) -> None:
        self._keep(asyncio.create_task(self._answer(call)))

    async def _answer(self, call: pb.ToolCall) -> None:
        answer: pb.AnswerToolCallRequest | None
        try:
            function = self._functions[call.name]
            bound = function.bind(call.arguments_json)
            if function.awaited:
                value = bound()
            else:
                running = self._threads.submit(_in_context, contextvars.copy_context(), bound)
                value = await asyncio.wrap_future(running)
            answer = returned(call, await value if inspect.isawaitable(value) else value)
        except (Exception, asyncio.CancelledError, SystemExit) as error:
            answer = raised(call, error)
        async with self._sending_async if _is_large(answer) else contextlib.nullcontext():
            while answer is not None and not self._closed:
                try:
                    await self._send(answer)
                    return
                except _FAILURES as failure:
                    answer = self._next_to_send(failure, call, answer)
                    await asyncio.sleep(_PAUSE_SECONDS)


def _is_large(answer: pb.AnswerToolCallRequest) -> bool:
    return answer.ByteSize() > _LARGE_BYTES


def _in_context(context: contextvars.Context, bound: Callable[[], object]) -> object:
    try:
        return context.run(bound)
    except StopIteration as error:  # which asyncio cannot pass on
        raise RuntimeError("the function raised StopIteration") from error


async def _awaited(value: Awaitable[object]) -> object:
    try:
        return await value
    except SystemExit as error:  # which would end the loop
        raise RuntimeError("the function raised SystemExit") from error


_making_loop = threading.Lock()


def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for the process, since what a function keeps between calls may be bound to its loop."""
    with _making_loop:
        return _new_loop(pid)


@functools.cache
def _new_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="executor-tools", daemon=True).start()
    return loop
