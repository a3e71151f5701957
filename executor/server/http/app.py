"""Finds a request's route, lets its caller in, and answers what goes wrong."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Sequence

from starlette.requests import Request
from starlette.routing import compile_path

from executor.access.address import Address
from executor.access.tokens import Tokens
from executor.access.web import App, Guard, Message, Receive, Scope, Send
from executor.api.reasons import Reason
from executor.engine.service import Caller, Service
from executor.server import errors
from executor.server.access import caller_of

from . import dify, e2b, fusion, listener
from .api import links, openapi, rpcs
from .exchange import Exchange, Gone
from .room import Rooms
from .route import FAILURES, Failure, Route

_log = logging.getLogger(__name__)


def make(
    service: Service,
    tokens: Tokens,
    address: Address,
    link_secrets: Sequence[bytes],
    is_healthy: Callable[[], bool],
) -> App:
    async def health(exchange: Exchange) -> None:
        if not is_healthy():
            raise Failure(503, "the server is starting or stopping", Reason.NOT_SERVING.name)
        await exchange.reply("ok")

    routes = [
        *rpcs.ROUTES,
        *links.Links(link_secrets).routes,
        openapi.ROUTE,
        Route("GET", "/health", health, open=True),
        *fusion.ROUTES,
        *dify.ROUTES,
        *e2b.ROUTES,
    ]
    return _App(service, tokens, address, routes)


class _App:
    def __init__(
        self, service: Service, tokens: Tokens, address: Address, routes: list[Route]
    ) -> None:
        self._service, self._tokens, self._address = service, tokens, address
        # A file's name may hold a newline.
        self._routes = [
            (re.compile(compile_path(route.path)[0].pattern.removesuffix("$"), re.DOTALL), route)
            for route in routes
        ]
        self._rooms = Rooms(listener.most_connections())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        route = self._find(request)
        exchange = Exchange(request, send, self._service, self._rooms)
        with contextlib.suppress(Gone):
            async with exchange.lasting():
                await self._answer(route, exchange)

    async def _answer(self, route: Route, exchange: Exchange) -> None:
        try:
            caller = await self._let_in(route, exchange.request)
            if not route.open:
                exchange.admit(caller)
            await route.handle(exchange)
            return
        except FAILURES as error:
            failure = Failure.of(error)
        except Gone:
            raise
        except Exception:
            _log.exception("an HTTP request failed")
            failure = Failure(500, "the server failed: its log says why", "")
        if exchange.started and not route.fails_in_body:
            exchange.break_off()
        status, body = route.wording(failure)
        await exchange.reply(body, status, failure.headers)

    def _find(self, request: Request) -> Route:
        path, allowed = request.scope["path"], []
        if path == "/health" and e2b.SANDBOX_HEADER in request.headers:
            return e2b.HEALTH
        for pattern, route in self._routes:
            if match := pattern.fullmatch(path):
                if route.method == request.method:
                    request.scope["path_params"] = match.groupdict()
                    return route
                allowed.append(route.method)
        if unserved := e2b.unserved(request):
            return unserved
        failure = Failure(404, "there is no such path: /openapi.json lists them")
        if allowed:
            failure = Failure(405, f"this path takes {' or '.join(allowed)}")
            failure.headers["allow"] = ", ".join(allowed)

        async def refuse(_: Exchange) -> None:
            raise failure

        return Route(request.method, path, refuse, raw=True)

    async def _let_in(self, route: Route, request: Request) -> Caller:
        headers = dict(request.headers)
        basic = headers.get("authorization", "").partition(" ")
        token = headers.get("x-access-token") or headers.get("x-api-key")
        if not token and basic[0].lower() == "basic":
            import base64

            with contextlib.suppress(ValueError):
                token = base64.b64decode(basic[2]).decode("latin-1").partition(":")[2]
        if token:
            headers["authorization"] = f"Bearer {token}"
        seen = dict(headers)
        if route.raw or headers.get("content-length", "0") == "0":
            seen.setdefault("content-type", "application/json")
        if route.raw:
            seen["content-type"] = "application/json"
        said: list[Message] = []

        async def note(message: Message, *_: object) -> None:
            said.append(message)

        guard = Guard(
            note,
            tokens=Tokens() if route.open else self._tokens,
            address="" if route.open and self._tokens else str(self._address),
            on_bad_token=lambda: errors.refusals.update([Reason.BAD_TOKEN]),
        )
        encoded = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in seen.items()]
        await guard({**request.scope, "headers": encoded}, request.receive, note)
        if "owner" in said[0]:
            caller = caller_of(said[0]["owner"], headers, str(request.client))
            caller.anonymous = not self._tokens
            return caller
        error = json.loads(said[1]["body"])["error"]
        failure = Failure(error["code"], error["message"], error["reason"])
        if failure.status == 401:
            failure.headers["www-authenticate"] = "Bearer"
        raise failure
