"""The same work through each interface, beside the Python client."""

import asyncio
import contextlib
import functools
import http.client
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import mcp
from anyio.from_thread import start_blocking_portal
from e2b_code_interpreter import Sandbox

from executor import AsyncClient, Client, CodeTool
from tests.support import Server

from . import timing
from .timing import Row

Run = Callable[[str], object]
WORKS = {
    "print(1)": "print(1)",
    "1 MB of output": "print('é 12345678\\n' * 90_000)",
    "a plot": "import matplotlib.pyplot as plt; plt.hist([1, 2, 2, 5]); plt.show()",
}


def post(connection: http.client.HTTPConnection, path: str, **fields: Any) -> Any:
    connection.request("POST", path, json.dumps(fields), {"Content-Type": "application/json"})
    reply = connection.getresponse()
    assert reply.status == 200, reply.read()
    return json.load(reply)


def interfaces(server: Server, client: Client) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(client.session())
        for name, run, in_session in _interfaces(stack, server, client):
            direct = session.run if in_session else client.run
            for work, code in WORKS.items():
                sides = functools.partial(run, code), functools.partial(direct, code)
                samples = timing.in_turns(*sides, 5 if name == "executor run" else 25)
                yield timing.compare(f"{name}: {work}", "the client", *samples, None, at_most=True)


def _interfaces(
    stack: contextlib.ExitStack, server: Server, client: Client
) -> Iterator[tuple[str, Run, bool]]:
    """Each with whether it runs code in a session."""
    loop = stack.enter_context(asyncio.Runner())
    aio = AsyncClient(server.address)
    stack.callback(lambda: loop.run(aio.close()))
    yield "AsyncClient", lambda code: loop.run(aio.run(code)), False

    tool = stack.enter_context(CodeTool(client))
    yield "CodeTool", lambda code: tool.call({"code": code}), True

    address = server.logged("serving")[0]["http_address"]
    web = stack.enter_context(contextlib.closing(http.client.HTTPConnection(address)))
    yield "HTTP", lambda code: post(web, "/v1/execute", code=code), False
    yield "/run_code", lambda code: post(web, "/run_code", code=code, language="python"), False

    url = f"http://{address}"
    os.environ.update(E2B_API_URL=url, E2B_SANDBOX_URL=url, E2B_API_KEY="any", no_proxy="*")
    yield "E2B", stack.enter_context(Sandbox.create()).run_code, True

    folder = stack.enter_context(tempfile.TemporaryDirectory())  # for the plots that it saves
    command = [sys.executable, "-m", "executor"]

    def from_a_shell(code: str) -> None:
        arguments = ["run", "--address", server.address, "-n", "-c", code]
        subprocess.run([*command, *arguments], cwd=folder, check=True, capture_output=True)

    yield "executor run", from_a_shell, False

    arguments = [*command[1:], "mcp", "--address", server.address]
    started = mcp.StdioServerParameters(command=command[0], args=arguments, env=dict(os.environ))
    portal = stack.enter_context(start_blocking_portal())
    host = stack.enter_context(portal.wrap_async_context_manager(mcp.Client(started)))
    yield "MCP", lambda code: portal.call(host.call_tool, "run_code", {"code": code}), True
