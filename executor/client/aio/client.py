"""The asyncio client. sync_client.py has the same calls, and documents them."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast, overload

import grpc

from executor.client.endpoint import CALL_TIMEOUT, TLS, Endpoint
from executor.client.errors import ExecutorError, SessionNotFoundError
from executor.client.events import Event, EventReader
from executor.client.files.transfer import Destination, Download, Progress, Source, Upload
from executor.client.limits import Limits, ServerInfo
from executor.client.local import LocalServer
from executor.client.request import RunOptions, execute_request, interrupt_request, session_request
from executor.client.result import File, Result
from executor.client.retry import DEFAULT_RETRY_FOR, PARTING_SECONDS, Retry
from executor.v1 import executor_pb2 as pb
from executor.v1.executor_pb2_grpc import ExecutorServiceStub

if TYPE_CHECKING:
    from executor.v1.executor_pb2_grpc import ExecutorServiceAsyncStub

T = TypeVar("T")


class AsyncClient:
    """`Client` for asyncio, with the same arguments. It belongs to the loop that first uses it."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls: TLS | None = None,
        retry_for: float = DEFAULT_RETRY_FOR,
    ) -> None:
        self._endpoint = Endpoint(address, token, tls)
        self.address = self._endpoint.address
        self._metadata = self._endpoint.metadata
        self._retry_for = retry_for
        self._partings: set[asyncio.Task[Any]] = set()

    @classmethod
    @asynccontextmanager
    async def local(cls, **settings: object) -> AsyncIterator[Self]:
        """Run a private server for the length of an `async with` block. See `Client.local`."""
        server = LocalServer(settings)
        try:
            await asyncio.to_thread(server.wait_until_serving)
            async with cls(server.address, token="") as client:
                yield client
        finally:
            await asyncio.shield(asyncio.to_thread(server.stop))

    async def run(self, code: str, **options: Unpack[RunOptions]) -> Result:
        """Run code in a new sandbox that ends with the call. Cancelling the task stops the code."""
        return await self._run(execute_request(code, options))

    def stream(self, code: str, **options: Unpack[RunOptions]) -> AsyncGenerator[Event, None]:
        """As `run`, yielding output as it appears and the `Result` last.

        Closing the generator early stops the code.
        """
        return self._stream(execute_request(code, options))

    def session(
        self,
        *,
        limits: Limits | None = None,
        idle_timeout: float | None = None,
        env: Mapping[str, str] | None = None,
    ) -> "_NewSession":
        """Start a session. Either await this, or enter it with `async with`."""
        return _NewSession(self, session_request(limits, idle_timeout, env))

    async def attach(self, session_id: str) -> "AsyncSession":
        """Take up an existing session, and restart its idle clock."""
        request = pb.GetSessionRequest(session_id=session_id)
        return AsyncSession(self, (await self._call(self._stub.GetSession, request)).session)

    async def info(self) -> ServerInfo:
        """Describe the languages, packages and limits on offer."""
        request = pb.GetServerInfoRequest()
        return ServerInfo.from_proto(await self._call(self._stub.GetServerInfo, request))

    async def close(self) -> None:
        """Close the connection."""
        try:
            await asyncio.gather(*self._partings, return_exceptions=True)
        finally:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    # Not opened in __init__, which may run before there is a loop to bind the channel to.
    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return self._endpoint.async_channel()

    @cached_property
    def _stub(self) -> "ExecutorServiceAsyncStub":
        return cast("ExecutorServiceAsyncStub", ExecutorServiceStub(self._channel))

    def _retry(self, *, repeatable: bool) -> Retry:
        return Retry(self.address, self._retry_for, repeatable=repeatable)

    async def _call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Any, T]",
        request: object,
        *,
        repeatable: bool = False,
        timeout: float | None = CALL_TIMEOUT,
        retry: Retry | None = None,
    ) -> T:
        return await _retrying(
            lambda: method(request, metadata=self._metadata, timeout=timeout),
            retry or self._retry(repeatable=repeatable),
        )

    async def _part(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[Any, Any]", request: object
    ) -> None:
        retry = Retry(self.address, min(self._retry_for, PARTING_SECONDS), repeatable=True)
        # A task of its own, since anyio cancels every further await of a cancelled task.
        task = asyncio.create_task(self._call(method, request, retry=retry))
        self._partings.add(task)
        task.add_done_callback(self._partings.discard)
        await asyncio.shield(task)

    async def _run(self, request: pb.ExecuteRequest) -> Result:
        retry = self._retry(repeatable=bool(request.request_id))
        try:
            response = await self._call(self._stub.Execute, request, timeout=None, retry=retry)
        except asyncio.CancelledError:
            await self._abandon(request)
            raise
        return Result(request.code, response)

    async def _stream(self, request: pb.ExecuteRequest) -> AsyncGenerator[Event, None]:
        reader = EventReader(request.code)
        retry = self._retry(repeatable=bool(request.request_id))
        try:
            while not retry.broken:
                call = self._stub.ExecuteStream(
                    pb.ExecuteStreamRequest(request=request), metadata=self._metadata
                )
                try:
                    async for message in call:
                        for event in reader.read(message):
                            yield event
                    return
                except grpc.RpcError as failure:
                    if reader.done:
                        return
                    await asyncio.sleep(retry.delay(failure))
                finally:
                    call.cancel()
            response = await self._call(self._stub.Execute, request, timeout=None, retry=retry)
            for event in reader.catch_up(response):
                yield event
        except (asyncio.CancelledError, GeneratorExit):
            if not reader.done:
                await self._abandon(request)
            raise

    async def _abandon(self, request: pb.ExecuteRequest) -> None:
        """Stop a session's call, which its request id lets outlive the cancelled RPC."""
        if request.request_id:
            # UsageError is gRPC's word for a channel that has been closed.
            with suppress(ExecutorError, grpc.aio.UsageError):
                await self._part(self._stub.InterruptSession, interrupt_request(request))


class AsyncSession:
    """`Session` for asyncio. Get one from an `AsyncClient`."""

    def __init__(self, client: AsyncClient, session: pb.Session) -> None:
        self._client = client
        self.id = session.id
        """A secret: whoever holds it can use the session."""
        self.limits = Limits.from_proto(session.limits)

    async def run(self, code: str, **options: Unpack[RunOptions]) -> Result:
        """Run code after the earlier calls. Cancelling stops it and keeps the variables."""
        return await self._client._run(execute_request(code, options, self.id))

    def stream(self, code: str, **options: Unpack[RunOptions]) -> AsyncGenerator[Event, None]:
        """As `run`, yielding output as it appears and the `Result` last."""
        return self._client._stream(execute_request(code, options, self.id))

    async def interrupt(self) -> None:
        """Stop the running code as Ctrl-C would. Its call returns with status INTERRUPTED."""
        request = pb.InterruptSessionRequest(session_id=self.id)
        await self._client._call(self._client._stub.InterruptSession, request)

    async def upload(
        self, source: Source, path: str | None = None, *, progress: Progress | None = None
    ) -> File:
        """Write a local path, bytes or a binary file to the workspace. See `Session.upload`."""
        client = self._client

        async def send() -> pb.UploadFileResponse:
            # On a blocking channel, because when a write fails grpc.aio now and then reports an
            # internal error in place of the server's refusal or the broken connection.
            with client._endpoint.channel() as channel:
                method = ExecutorServiceStub(channel).UploadFile
                call = method.future(upload.messages(), metadata=client._metadata)
                try:
                    return await asyncio.to_thread(call.result)
                finally:
                    call.cancel()
                    upload.check()

        with await asyncio.to_thread(Upload, self.id, source, path, progress) as upload:
            return File.from_proto((await _retrying(send, client._retry(repeatable=True))).file)

    @overload
    async def download(self, path: str, *, progress: Progress | None = None) -> bytes: ...
    @overload
    async def download(
        self, path: str, to: Destination, *, overwrite: bool = ..., progress: Progress | None = ...
    ) -> None: ...
    async def download(
        self,
        path: str,
        to: Destination | None = None,
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> bytes | None:
        """Return a workspace file's bytes, or write them `to` somewhere. See `Session.download`."""
        client = self._client
        request = pb.DownloadFileRequest(session_id=self.id, path=path)

        async def receive() -> None:
            download.restart()
            call = client._stub.DownloadFile(request, metadata=client._metadata)
            try:
                async for message in call:
                    download.write(message.chunk)
            finally:
                call.cancel()

        with Download(to, overwrite, progress) as download:
            await _retrying(receive, client._retry(repeatable=True))
            return await asyncio.to_thread(download.finish)

    async def list_files(self) -> list[File]:
        """List the workspace's regular files by path, without their content."""
        request = pb.ListFilesRequest(session_id=self.id)
        files: list[File] = []
        while True:
            page = await self._client._call(self._client._stub.ListFiles, request, repeatable=True)
            files += map(File.from_proto, page.files)
            if not page.next_page_token:
                return files
            request.page_token = page.next_page_token

    async def close(self) -> None:
        """End the session with its processes and files. Does nothing if it has already ended."""
        request = pb.DeleteSessionRequest(session_id=self.id)
        with suppress(SessionNotFoundError):
            await self._client._part(self._client._stub.DeleteSession, request)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(ExecutorError):
            await self.close()


class _NewSession:
    """A session about to be made, by `await` or by `async with`."""

    def __init__(self, client: AsyncClient, request: pb.CreateSessionRequest) -> None:
        self._client = client
        self._request = request

    def __await__(self) -> Generator[Any, None, AsyncSession]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncSession:
        response = await self._client._call(self._client._stub.CreateSession, self._request)
        self._session = AsyncSession(self._client, response.session)
        return self._session

    async def __aexit__(self, *_: object) -> None:
        await self._session.__aexit__()


async def _retrying(attempt: Callable[[], Awaitable[T]], retry: Retry) -> T:
    while True:
        try:
            return await attempt()
        except grpc.RpcError as failure:
            await asyncio.sleep(retry.delay(failure))
