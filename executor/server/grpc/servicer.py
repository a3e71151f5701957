"""The gRPC service. Each method hands its request to the engine."""

import contextlib
from collections.abc import AsyncIterator
from types import TracebackType
from typing import Any

import grpc

from executor.access.tokens import Tokens
from executor.engine.engine import Engine
from executor.engine.refusal import Refusal, bad_request
from executor.engine.run.call import Caller
from executor.engine.sessions import files
from executor.server import access, errors
from executor.v1 import executor_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]


def headers_of(context: Context) -> dict[str, Any]:
    return dict(context.invocation_metadata() or ())


class Serving:
    """Names the caller, and turns a refusal into the call's status."""

    def __init__(self, context: Context, tokens: Tokens) -> None:
        self._context, self._tokens = context, tokens

    async def __aenter__(self) -> Caller:
        return access.caller_of(headers_of(self._context), self._tokens)

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, (Refusal, errors.Relayed)):
            await errors.abort(self._context, error)


class Servicer:
    """Streams use `context.write`, not `yield`, so that a cancellation reaches them at once."""

    def __init__(self, engine: Engine, tokens: Tokens) -> None:
        self._engine, self._tokens = engine, tokens

    async def Execute(self, request: pb.ExecuteRequest, context: Context) -> pb.ExecuteResponse:
        async with Serving(context, self._tokens) as caller:
            return await self._engine.submit(request, caller).wait()

    async def ExecuteStream(self, request: pb.ExecuteStreamRequest, context: Context) -> None:
        async with Serving(context, self._tokens) as caller:
            call = self._engine.submit(request.request, caller, streamed=True)
            async with contextlib.aclosing(call.stream()) as events:
                async for event in events:
                    await context.write(event)

    async def CreateSession(
        self, request: pb.CreateSessionRequest, context: Context
    ) -> pb.CreateSessionResponse:
        async with Serving(context, self._tokens) as caller:
            session = await self._engine.create_session(request, caller.name)
            return pb.CreateSessionResponse(session=session.describe())

    async def GetSession(
        self, request: pb.GetSessionRequest, context: Context
    ) -> pb.GetSessionResponse:
        async with Serving(context, self._tokens) as caller:
            session = self._engine.session(request.session_id, caller.name)
            return pb.GetSessionResponse(session=session.describe())

    async def InterruptSession(
        self, request: pb.InterruptSessionRequest, context: Context
    ) -> pb.InterruptSessionResponse:
        async with Serving(context, self._tokens) as caller:
            self._engine.session(request.session_id, caller.name).interrupt(request.request_id)
            return pb.InterruptSessionResponse()

    async def DeleteSession(
        self, request: pb.DeleteSessionRequest, context: Context
    ) -> pb.DeleteSessionResponse:
        async with Serving(context, self._tokens) as caller:
            await self._engine.session(request.session_id, caller.name).close()
            return pb.DeleteSessionResponse()

    async def UploadFile(
        self, request_iterator: AsyncIterator[pb.UploadFileRequest], context: Context
    ) -> pb.UploadFileResponse:
        async with Serving(context, self._tokens) as caller:
            messages = aiter(request_iterator)
            if (first := await files.next_message(messages)) is None:
                raise bad_request("session_id", "is missing: the upload had no message")
            session = self._engine.session(first.session_id, caller.name)
            file = await files.upload(session, first, messages, self._engine.admission)
            return pb.UploadFileResponse(file=file)

    async def DownloadFile(self, request: pb.DownloadFileRequest, context: Context) -> None:
        async with Serving(context, self._tokens) as caller:
            session = self._engine.session(request.session_id, caller.name)
            async with contextlib.aclosing(files.download(session, request.path)) as chunks:
                async for chunk in chunks:
                    await context.write(pb.DownloadFileResponse(chunk=chunk))

    async def ListFiles(
        self, request: pb.ListFilesRequest, context: Context
    ) -> pb.ListFilesResponse:
        async with Serving(context, self._tokens) as caller:
            session = self._engine.session(request.session_id, caller.name)
            return await files.list_page(session, request.page_token)

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: Context
    ) -> pb.GetServerInfoResponse:
        async with Serving(context, self._tokens):
            return await self._engine.info()
