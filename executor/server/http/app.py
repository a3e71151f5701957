"""POST /v1/execute."""

import asyncio
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from executor.access.address import Address
from executor.access.tokens import Tokens
from executor.access.web import App, Guard, error_body
from executor.api.reasons import Reason
from executor.engine.refusal import Refusal, bad_request
from executor.engine.report.changes import off_loop_if
from executor.engine.run.job import MOST_MESSAGE_BYTES
from executor.engine.service import STALL_SECONDS, Service
from executor.server import errors
from executor.server.access import caller_of

from . import bodies

_PATH = "/v1/execute"
# Of all the bodies that are being read or parsed.
_MOST_HELD_BYTES = 4 * MOST_MESSAGE_BYTES
_LARGE_BYTES = 256 << 10


def make(service: Service, tokens: Tokens, address: Address) -> App:
    held_bytes = 0

    async def execute(request: Request) -> Response:
        with caller_of(request.scope["owner"], request.headers, str(request.client)) as caller:
            sent = await read(request)
            message = await off_loop_if(len(sent) > _LARGE_BYTES, lambda: bodies.parse(sent))
            sent.clear()
            running = asyncio.create_task(service.call("Execute", message, caller))
            # All that can follow the body is a disconnect.
            leaving = asyncio.ensure_future(request.receive())
            await asyncio.wait([running, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not leaving.cancel() and running.cancel():
                raise ClientDisconnect
            response = running.result()
            large = response.ByteSize() > _LARGE_BYTES
            body = await off_loop_if(large, lambda: bodies.render(response))
        return Response(body, media_type="application/json")

    async def read(request: Request) -> bytearray:
        nonlocal held_bytes
        body, chunks = bytearray(), request.stream()
        declared = int(request.headers.get("content-length", 0))
        try:
            while max(declared, len(body)) <= MOST_MESSAGE_BYTES:
                if held_bytes > _MOST_HELD_BYTES:
                    raise Refusal(Reason.SERVER_BUSY, "the server is reading too many requests")
                async with asyncio.timeout(STALL_SECONDS):
                    if (chunk := await anext(chunks, None)) is None:
                        return body
                body += chunk
                held_bytes += len(chunk)
        except TimeoutError:
            raise bad_request("the body", f"did not go on within {STALL_SECONDS} s") from None
        finally:
            held_bytes -= len(body)
        raise HTTPException(413, "the body is larger than 64 MiB")

    failures = (Refusal, errors.LinkError, HTTPException, ClientDisconnect)
    app = Starlette(
        routes=[Route(_PATH, execute, methods=["POST"])],
        exception_handlers=dict.fromkeys(failures, _failure),
    )
    app.router.redirect_slashes = False
    return Guard(
        app,
        tokens=tokens,
        address=str(address),
        on_bad_token=lambda: errors.refusals.update([Reason.BAD_TOKEN]),
    )


async def _failure(_: Request, error: Exception) -> Response:
    # Unless it is one of these, the link to another replica has broken.
    status, reason, message, headers = HTTPStatus.BAD_GATEWAY, "", str(error), {}
    if isinstance(error, Refusal):
        errors.count(error)
        status, reason = error.reason.http_status, error.reason.name
        headers = {"retry-after": "1"} if error.reason.retry else {}
    elif isinstance(error, HTTPException):
        status, reason = HTTPStatus(error.status_code), Reason.BAD_REQUEST.name
        message = error.detail if status == 413 else f"the only call is POST {_PATH}"
        headers = dict(error.headers or {})
    return Response(error_body(status, reason, message), status, headers, "application/json")
