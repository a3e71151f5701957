"""The official MCP client, over HTTP with a token. Its argument is the URL."""

import asyncio
import os
import sys

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client


async def main(url: str) -> None:
    headers = {"Authorization": f"Bearer {os.environ['EXECUTOR_TOKEN']}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=180) as http,
        Client(streamable_http_client(url, http_client=http)) as mcp,
    ):
        reply = await mcp.call_tool("run_code", {"code": "x = 6"})
        session = reply.content[-1].text.removeprefix("session: ")
        reply = await mcp.call_tool("run_code", {"code": "x * 7", "session": session})
        print(reply.content[0].text)
        await mcp.call_tool("end_session", {"session": session})


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
