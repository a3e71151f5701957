"""The servicer of a replica: it serves its own sessions, and forwards calls to the others'."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from executor.access.tokens import Tokens
from executor.engine.engine import Engine
from executor.engine.sessions import files
from executor.server.grpc.servicer import Context, Servicer, Serving, headers_of
from executor.v1 import executor_pb2 as pb

from .replicas import Replicas

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class Router(Servicer):
    def __init__(self, engine: Engine, tokens: Tokens, replicas: Replicas) -> None:
        super().__init__(engine, tokens)
        self._replicas = replicas

    async def Execute(self, request: pb.ExecuteRequest, context: Context) -> pb.ExecuteResponse:
        return await self._route(super().Execute, request.session_id, request, context)

    async def ExecuteStream(self, request: pb.ExecuteStreamRequest, context: Context) -> None:
        await self._route(super().ExecuteStream, request.request.session_id, request, context)

    async def GetSession(
        self, request: pb.GetSessionRequest, context: Context
    ) -> pb.GetSessionResponse:
        return await self._route(super().GetSession, request.session_id, request, context)

    async def InterruptSession(
        self, request: pb.InterruptSessionRequest, context: Context
    ) -> pb.InterruptSessionResponse:
        return await self._route(super().InterruptSession, request.session_id, request, context)

    async def DeleteSession(
        self, request: pb.DeleteSessionRequest, context: Context
    ) -> pb.DeleteSessionResponse:
        return await self._route(super().DeleteSession, request.session_id, request, context)

    async def UploadFile(
        self, request_iterator: AsyncIterator[pb.UploadFileRequest], context: Context
    ) -> pb.UploadFileResponse:
        rest = aiter(request_iterator)
        async with Serving(context, self._tokens):
            first = await files.next_message(rest)

        async def messages() -> AsyncIterator[pb.UploadFileRequest]:
            if first is not None:
                yield first
                async for message in rest:
                    yield message

        session_id = first.session_id if first else ""
        return await self._route(super().UploadFile, session_id, messages(), context)

    async def DownloadFile(self, request: pb.DownloadFileRequest, context: Context) -> None:
        await self._route(super().DownloadFile, request.session_id, request, context)

    async def ListFiles(
        self, request: pb.ListFilesRequest, context: Context
    ) -> pb.ListFilesResponse:
        return await self._route(super().ListFiles, request.session_id, request, context)

    async def _route(
        self,
        serve: Callable[[_Request, Context], Awaitable[_Response]],
        session_id: str,
        request: _Request,
        context: Context,
    ) -> _Response:
        owner = self._replicas.owner(session_id, headers_of(context))
        if owner is None:
            return await serve(request, context)
        response: Any = None
        async with (
            Serving(context, self._tokens),
            owner.call(serve.__name__, request, context.time_remaining()) as call,
        ):
            if isinstance(call, Awaitable):
                response = await call
            else:
                async for message in call:
                    await context.write(message)
        return response  # type: ignore[no-any-return]
