"""The blocking client. async_client.py has the same calls for asyncio."""

import time
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self, TypeVar, Unpack, overload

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

T = TypeVar("T")


class Client:
    """A connection to a server, which threads may share.

    Args:
        address: `HOST:PORT` or `unix:PATH`. The default is $EXECUTOR_ADDRESS, or 127.0.0.1:50051.
        token: A bearer token. The default is $EXECUTOR_TOKEN.
        tls: How to secure the connection. The default is plain text.
        retry_for: Seconds that a call may spend waiting for a busy server, or for a session's
            connection to come back.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls: TLS | None = None,
        retry_for: float = DEFAULT_RETRY_FOR,
    ) -> None:
        endpoint = Endpoint(address, token, tls)
        self.address = endpoint.address
        self._metadata = endpoint.metadata
        self._retry_for = retry_for
        self._cleanup = ExitStack()
        self._stub = ExecutorServiceStub(self._cleanup.enter_context(endpoint.channel()))

    @classmethod
    def local(cls, **settings: object) -> Self:
        """Start a private server (on Linux), which stops when the client closes.

        Each setting is a flag of `executor serve`: `max_sessions=4` is `--max-sessions 4`.
        """
        with ExitStack() as stack:
            server = LocalServer(settings)
            stack.callback(server.stop)
            server.wait_until_serving()
            client = cls(server.address, token="")
            stack.pop_all()
        # Last to be undone, so that the server sees its calls cancelled and need not wait for them.
        stack.callback(weakref.finalize(client, server.stop))
        stack.push(client._cleanup)
        client._cleanup = stack
        return client

    def run(self, code: str, **options: Unpack[RunOptions]) -> Result:
        """Run code in a new sandbox that ends with the call. Ctrl-C stops the code."""
        return self._run(execute_request(code, options))

    def stream(self, code: str, **options: Unpack[RunOptions]) -> Generator[Event, None, None]:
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
    ) -> "Session":
        """Start a sandbox whose variables and files last from call to call."""
        request = session_request(limits, idle_timeout, env)
        return Session(self, self._call(self._stub.CreateSession, request).session)

    def attach(self, session_id: str) -> "Session":
        """Take up an existing session, and restart its idle clock."""
        request = pb.GetSessionRequest(session_id=session_id)
        return Session(self, self._call(self._stub.GetSession, request).session)

    def info(self) -> ServerInfo:
        """Describe the languages, packages and limits on offer."""
        request = pb.GetServerInfoRequest()
        return ServerInfo.from_proto(self._call(self._stub.GetServerInfo, request))

    def close(self) -> None:
        """Close the connection, and stop the server if it is a private one."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _retry(self, *, repeatable: bool) -> Retry:
        return Retry(self.address, self._retry_for, repeatable=repeatable)

    def _call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Any, T]",
        request: object,
        *,
        repeatable: bool = False,
        timeout: float | None = CALL_TIMEOUT,
        retry: Retry | None = None,
    ) -> T:
        return _retrying(
            lambda: method(request, metadata=self._metadata, timeout=timeout),
            retry or self._retry(repeatable=repeatable),
        )

    def _part(self, method: "grpc.UnaryUnaryMultiCallable[Any, Any]", request: object) -> None:
        retry = Retry(self.address, min(self._retry_for, PARTING_SECONDS), repeatable=True)
        self._call(method, request, retry=retry)

    def _run(self, request: pb.ExecuteRequest) -> Result:
        repeatable = bool(request.request_id)
        try:
            response = self._call(self._stub.Execute, request, repeatable=repeatable, timeout=None)
        except ExecutorError:
            raise
        except BaseException:
            self._abandon(request)
            raise
        return Result(request.code, response)

    def _stream(self, request: pb.ExecuteRequest) -> Generator[Event, None, None]:
        reader = EventReader(request.code)
        retry = self._retry(repeatable=bool(request.request_id))
        try:
            while not retry.broken:
                call = self._stub.ExecuteStream(
                    pb.ExecuteStreamRequest(request=request), metadata=self._metadata
                )
                try:
                    for message in call:
                        yield from reader.read(message)
                    return
                except grpc.RpcError as failure:
                    if reader.done:
                        return
                    time.sleep(retry.delay(failure))
                finally:
                    call.cancel()
            response = self._call(self._stub.Execute, request, timeout=None, retry=retry)
            yield from reader.catch_up(response)
        except ExecutorError:
            raise
        except BaseException:
            if not reader.done:
                self._abandon(request)
            raise

    def _abandon(self, request: pb.ExecuteRequest) -> None:
        """Stop a session's call, which its request id lets outlive the cancelled RPC."""
        if request.request_id:
            # ValueError is gRPC's word for a channel that has been closed.
            with suppress(ExecutorError, ValueError):
                self._part(self._stub.InterruptSession, interrupt_request(request))


class Session:
    """A sandbox whose variables and files last from call to call. Get one from a `Client`.

    Its calls survive a broken connection, and never run twice. Leaving its `with` block closes it.
    """

    def __init__(self, client: Client, session: pb.Session) -> None:
        self._client = client
        self.id = session.id
        """A secret: whoever holds it can use the session."""
        self.limits = Limits.from_proto(session.limits)

    def run(self, code: str, **options: Unpack[RunOptions]) -> Result:
        """Run code after the session's earlier calls. Ctrl-C stops it and keeps the variables."""
        return self._client._run(execute_request(code, options, self.id))

    def stream(self, code: str, **options: Unpack[RunOptions]) -> Generator[Event, None, None]:
        """As `run`, yielding output as it appears and the `Result` last."""
        return self._client._stream(execute_request(code, options, self.id))

    def interrupt(self) -> None:
        """Stop the running code as Ctrl-C would. Its call returns with status INTERRUPTED."""
        request = pb.InterruptSessionRequest(session_id=self.id)
        self._client._call(self._client._stub.InterruptSession, request)

    def upload(
        self, source: Source, path: str | None = None, *, progress: Progress | None = None
    ) -> File:
        """Write a local path, bytes or a binary file to the workspace, whole or not at all.

        `path` defaults to a local file's own name. `progress` is called on another thread.
        """
        client = self._client

        def send() -> pb.UploadFileResponse:
            try:
                return client._stub.UploadFile(upload.messages(), metadata=client._metadata)
            finally:
                upload.check()

        with Upload(self.id, source, path, progress) as upload:
            return File.from_proto(_retrying(send, client._retry(repeatable=True)).file)

    @overload
    def download(self, path: str, *, progress: Progress | None = None) -> bytes: ...
    @overload
    def download(
        self, path: str, to: Destination, *, overwrite: bool = ..., progress: Progress | None = ...
    ) -> None: ...
    def download(
        self,
        path: str,
        to: Destination | None = None,
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> bytes | None:
        """Return a workspace file's bytes, or write them `to` a local path or a binary file.

        The destination gets the whole file or nothing. An existing one needs `overwrite`.
        """
        client = self._client
        request = pb.DownloadFileRequest(session_id=self.id, path=path)

        def receive() -> None:
            download.restart()
            call = client._stub.DownloadFile(request, metadata=client._metadata)
            try:
                for message in call:
                    download.write(message.chunk)
            finally:
                call.cancel()

        with Download(to, overwrite, progress) as download:
            _retrying(receive, client._retry(repeatable=True))
            return download.finish()

    def list_files(self) -> list[File]:
        """List the workspace's regular files by path, without their content."""
        request = pb.ListFilesRequest(session_id=self.id)
        files: list[File] = []
        while True:
            page = self._client._call(self._client._stub.ListFiles, request, repeatable=True)
            files += map(File.from_proto, page.files)
            if not page.next_page_token:
                return files
            request.page_token = page.next_page_token

    def close(self) -> None:
        """End the session with its processes and files. Does nothing if it has already ended."""
        request = pb.DeleteSessionRequest(session_id=self.id)
        with suppress(SessionNotFoundError):
            self._client._part(self._client._stub.DeleteSession, request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A session that cannot be reached expires by itself, and must not hide the block's outcome.
        with suppress(ExecutorError):
            self.close()


def _retrying(attempt: Callable[[], T], retry: Retry) -> T:
    while True:
        try:
            return attempt()
        except grpc.RpcError as failure:
            time.sleep(retry.delay(failure))
