"""What only asyncio needs. sync/runtime.py has the same names for threads."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, cast

import grpc

from executor.client.endpoint import Endpoint
from executor.client.files.transfer import Upload
from executor.client.local import LocalServer
from executor.v1 import executor_pb2 as pb
from executor.v1.executor_pb2_grpc import ExecutorServiceStub

if TYPE_CHECKING:
    from executor.v1.executor_pb2_grpc import ExecutorServiceAsyncStub

P = ParamSpec("P")
T = TypeVar("T")
Closable = TypeVar("Closable", bound=AbstractAsyncContextManager[Any, None])

Cancellation = asyncio.CancelledError
ChannelClosedError = grpc.aio.UsageError
FairLock = asyncio.Lock
closing = contextlib.aclosing
in_thread = asyncio.to_thread
sleep = asyncio.sleep


class Connection:
    """A channel to the server, which closes only once its shielded calls have ended."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._shielded: set[asyncio.Task[object]] = set()

    # Not opened in __init__, which may run before there is a loop to bind the channel to.
    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        return self._endpoint.async_channel()

    @functools.cached_property
    def stub(self) -> "ExecutorServiceAsyncStub":
        return cast("ExecutorServiceAsyncStub", ExecutorServiceStub(self._channel))

    async def upload(self, upload: Upload) -> pb.UploadFileResponse:
        # On a blocking channel, because when a write fails grpc.aio now and then reports an
        # internal error in place of the server's refusal or the broken connection.
        with self._endpoint.channel() as channel:
            method = ExecutorServiceStub(channel).UploadFile
            call = method.future(upload.messages(), metadata=self._endpoint.metadata)
            try:
                return await asyncio.to_thread(call.result)
            finally:
                call.cancel()

    async def shield(self, action: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Carry `action` through, even if the caller is cancelled."""
        # A task of its own, since anyio cancels every further await of a cancelled task.
        task = asyncio.create_task(action())
        self._shielded.add(task)
        task.add_done_callback(self._forget)
        await asyncio.shield(task)

    def _forget(self, task: asyncio.Task[object]) -> None:
        self._shielded.discard(task)
        if not task.cancelled():
            task.exception()  # A cancelled caller does not want it, and asyncio would log it.

    async def close(self) -> None:
        try:
            await asyncio.gather(*self._shielded, return_exceptions=True)
        finally:
            await self._channel.close()


@asynccontextmanager
async def with_private_server(
    connect: Callable[[str], Closable], settings: Mapping[str, object]
) -> AsyncIterator[Closable]:
    server = LocalServer(settings)
    try:
        await asyncio.to_thread(server.wait_until_serving)
        async with (client := connect(server.address)):
            yield client
    finally:
        await asyncio.shield(asyncio.to_thread(server.stop))


class Opening(Generic[Closable]):
    """Something about to be opened, by `await` or by `async with`."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, Closable]]) -> None:
        self._start = start

    def __await__(self) -> Generator[Any, None, Closable]:
        return self._start().__await__()

    async def __aenter__(self) -> Closable:
        self._opened = await self._start()
        return self._opened

    async def __aexit__(self, *error: Any) -> None:
        await self._opened.__aexit__(*error)


def enterable(
    function: Callable[P, Coroutine[Any, Any, Closable]],
) -> Callable[P, Opening[Closable]]:
    """Let a call be entered with `async with`, as well as awaited."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> Opening[Closable]:
        return Opening(lambda: function(*arguments, **options))

    return call


async def call_back(callback: Callable[[T], object], value: T) -> None:
    """The application's callback may be a `def` or an `async def`."""
    if inspect.isawaitable(outcome := callback(value)):
        await outcome


def from_constructor(action: Callable[[], object]) -> None:
    """A constructor cannot await, so `action` is left to `async with`."""
