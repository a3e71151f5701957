"""Runs the HTTP endpoint on uvicorn, in the server's own event loop."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Iterator

from executor.access.address import Address
from executor.access.web import App
from executor.sandbox.errors import HostError
from executor.server import sockets

try:
    import starlette  # noqa: F401
    import uvicorn
except ImportError:
    raise HostError(
        "--http-listen needs the http extra: run `pip install '.[http]'` in the project's folder."
    ) from None


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves them alone: the server drains first, and stops this last."""
        yield


@contextlib.asynccontextmanager
async def listen(
    address: Address, app: App, tls: ssl.SSLContext | None, *, most_calls: int
) -> AsyncIterator[Address]:
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=most_calls,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    listener, bound = sockets.bind("--http-listen", address)
    with listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield bound
        finally:
            server.should_exit = True
            await asyncio.wait([serving], timeout=1)  # for the last answers to go out
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await serving
