"""POST /v1/execute, as an ASGI application."""

import asyncio
import math
from http import HTTPStatus

from executor.access.tokens import Tokens
from executor.access.web import App, Guard, Message, Receive, Scope, Send, send_error
from executor.engine.engine import Engine
from executor.engine.refusal import Reason, Refusal, bad_request
from executor.engine.report.changes import off_loop_if
from executor.engine.run.call import Caller
from executor.engine.run.job import MOST_MESSAGE_BYTES
from executor.engine.sessions.files import STALL_SECONDS
from executor.server import access, errors
from executor.server.cluster.replicas import Replicas
from executor.v1 import executor_pb2 as pb

from . import bodies as http_json

_PATH = "/v1/execute"
_STATUSES = {
    "BAD_REQUEST": HTTPStatus.BAD_REQUEST,
    "BAD_TOKEN": HTTPStatus.UNAUTHORIZED,
    "SESSION_NOT_FOUND": HTTPStatus.NOT_FOUND,
    "FILE_NOT_FOUND": HTTPStatus.NOT_FOUND,
    "WORKSPACE_FULL": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "SERVER_BUSY": HTTPStatus.TOO_MANY_REQUESTS,
    "NOT_SERVING": HTTPStatus.SERVICE_UNAVAILABLE,
    # Not a 5xx, which many tools repeat unasked: the code may have run.
    "SANDBOX_LOST": HTTPStatus.CONFLICT,
}
# Of all the bodies that are being read or parsed.
_MOST_HELD_BYTES = 4 * MOST_MESSAGE_BYTES
_LARGE_BYTES = 256 << 10


class _TooLarge(Refusal):
    def __init__(self) -> None:
        super().__init__(Reason.BAD_REQUEST, "the body is larger than 64 MiB")


class _CallerLeft(Exception):
    pass


def make(engine: Engine, replicas: Replicas | None, tokens: Tokens, address: str) -> App:
    guard = Guard(_Endpoint(engine, replicas), tokens=tokens, address=address)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async def count_bad_tokens(message: Message) -> None:
            if message.get("status") == HTTPStatus.UNAUTHORIZED:
                errors.refusals[Reason.BAD_TOKEN] += 1
            await send(message)

        await guard(scope, receive, count_bad_tokens)

    return app


class _Endpoint:
    def __init__(self, engine: Engine, replicas: Replicas | None) -> None:
        self._engine, self._replicas = engine, replicas
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["method"], scope["path"]) != ("POST", _PATH):
            status = HTTPStatus(405 if scope["path"] == _PATH else 404)
            send = _adding(send, b"allow", b"POST") if scope["path"] == _PATH else send
            return await send_error(send, status, "BAD_REQUEST", f"the only call is POST {_PATH}")
        headers = {key.decode("latin-1"): text.decode("latin-1") for key, text in scope["headers"]}
        try:
            request = await self._read(receive, int(headers.get("content-length", 0)))
            caller = Caller(scope["owner"], access.trace_id_of(headers))
            running = asyncio.create_task(self._execute(request, caller, headers))
            response = await _while_connected(running, receive)
        except (Refusal, errors.Relayed) as error:
            return await _send_failure(send, error)
        except _CallerLeft:
            return
        large = response.ByteSize() > _LARGE_BYTES
        body = await off_loop_if(large, lambda: http_json.render(response))
        about = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": about})
        await send({"type": "http.response.body", "body": body})

    async def _read(self, receive: Receive, declared_bytes: int) -> pb.ExecuteRequest:
        if declared_bytes > MOST_MESSAGE_BYTES:
            raise _TooLarge
        body = bytearray()
        try:
            more = True
            while more:
                chunk, more = await _next_chunk(receive)
                body += chunk
                self._held_bytes += len(chunk)
                if len(body) > MOST_MESSAGE_BYTES:
                    raise _TooLarge
                if self._held_bytes > _MOST_HELD_BYTES:
                    raise Refusal(Reason.SERVER_BUSY, "the server is reading too many requests")
            return await off_loop_if(len(body) > _LARGE_BYTES, lambda: http_json.parse(body))
        finally:
            self._held_bytes -= len(body)

    async def _execute(
        self, request: pb.ExecuteRequest, caller: Caller, headers: dict[str, str]
    ) -> pb.ExecuteResponse:
        if self._replicas and (owner := self._replicas.owner(request.session_id, headers)):
            async with owner.call("Execute", request, None) as call:
                response: pb.ExecuteResponse = await call
                return response
        return await self._engine.submit(request, caller).wait()


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            message = await receive()
    except TimeoutError:
        raise bad_request("the body", f"did not go on within {STALL_SECONDS} s") from None
    if message["type"] == "http.disconnect":
        raise _CallerLeft
    return message["body"], message["more_body"]


async def _while_connected(
    running: asyncio.Task[pb.ExecuteResponse], receive: Receive
) -> pb.ExecuteResponse:
    leaving = asyncio.ensure_future(receive())  # all that can follow the body is a disconnect
    try:
        await asyncio.wait([running, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not running.done():
            raise _CallerLeft
        return running.result()
    finally:
        running.cancel()
        leaving.cancel()


async def _send_failure(send: Send, error: Refusal | errors.Relayed) -> None:
    status = errors.status_of(error)
    reason, retry_milliseconds = errors.details_of(status)
    if retry_milliseconds:
        send = _adding(send, b"retry-after", b"%d" % math.ceil(retry_milliseconds / 1000))
    code = _STATUSES.get(reason, HTTPStatus.BAD_GATEWAY)  # a broken link to another replica
    if isinstance(error, _TooLarge):
        code = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    await send_error(send, code, reason, status.message)


def _adding(send: Send, name: bytes, value: bytes) -> Send:
    async def send_with_header(message: Message) -> None:
        if "headers" in message:
            message["headers"].append((name, value))
        await send(message)

    return send_with_header
