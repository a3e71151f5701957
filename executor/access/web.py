"""An ASGI guard that lets in token holders and keeps out web pages.

Any page that a developer opens can send requests to their loopback, so:

- A request with an Origin is refused. Browsers add one to every POST, and programs do not.
- A POST must be JSON, which a page cannot send to another site without its consent.
- With no tokens, a loopback listener answers only to a loopback Host, which defeats DNS
  rebinding. With tokens any Host will do, so that a reverse proxy can stand in front.
"""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

from executor.access.address import is_loopback
from executor.access.tokens import Tokens

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]


class Guard:
    """Wraps `app`, which listens on `address`.

    The app finds the caller's name in `scope["owner"]`. It is "" when there are no tokens.
    """

    def __init__(
        self,
        app: App,
        *,
        tokens: Tokens,
        address: str,
        on_bad_token: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_bad_token = on_bad_token
        self._app = app
        self._tokens = tokens
        self._checks_host = is_loopback(address) and not tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})

        headers = {key.decode("latin-1"): text.decode("latin-1") for key, text in scope["headers"]}
        owner = self._tokens.owner(headers.get("authorization")) if self._tokens else ""
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if "origin" in headers:
            message = "Web pages may not call this service: send no Origin header."
            await send_error(send, HTTPStatus.FORBIDDEN, "BAD_ORIGIN", message)
        elif self._checks_host and not is_loopback(headers.get("host", "")):
            message = "Without tokens the Host header must be localhost or a loopback address."
            await send_error(send, HTTPStatus.FORBIDDEN, "BAD_HOST", message)
        elif owner is None:
            self._on_bad_token()
            message = "Send a valid token in the header `Authorization: Bearer TOKEN`."
            await send_error(send, HTTPStatus.UNAUTHORIZED, "BAD_TOKEN", message)
        elif scope["method"] == "POST" and media_type != "application/json":
            message = "Send the header `Content-Type: application/json`."
            await send_error(send, HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "BAD_REQUEST", message)
        else:
            await self._app({**scope, "owner": owner}, receive, send)


def error_body(status: HTTPStatus, reason: str, message: str) -> bytes:
    error = {"code": status.value, "reason": reason, "message": message}
    return json.dumps({"error": error}).encode()


async def send_error(send: Send, status: HTTPStatus, reason: str, message: str) -> None:
    body = error_body(status, reason, message)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if status is HTTPStatus.UNAUTHORIZED:
        headers.append((b"www-authenticate", b"Bearer"))
    await send({"type": "http.response.start", "status": status.value, "headers": headers})
    await send({"type": "http.response.body", "body": body})
