"""Lets the code call an MCP server's tools. Its argument is that server's URL."""

import asyncio
import json
import re
import sys

import mcp

from executor import AsyncClient, AsyncCodeTool


def as_function(server: mcp.Client, tool: mcp.types.Tool):
    async def function(**arguments):  # The MCP server checks them against its schema.
        reply = await server.call_tool(tool.name, arguments)
        text = "\n".join(part.text for part in reply.content if part.type == "text")
        if reply.is_error:
            raise RuntimeError(text)
        return text if reply.structured_content is None else reply.structured_content

    schemas = {"arguments": tool.input_schema, "returns": tool.output_schema or "text"}
    function.__doc__ = f"{tool.description}\n{json.dumps(schemas)}"
    return function


async def main(where, code: str) -> None:
    async with mcp.Client(where) as server, AsyncClient() as client:
        # Offer only those that any code may call with any arguments.
        listed = (await server.list_tools()).tools
        tools = {
            "mcp_" + re.sub(r"\W", "_", each.name): as_function(server, each) for each in listed
        }
        async with AsyncCodeTool(client, tools=tools) as tool:
            print(tool.description)  # Give `tool.schema` to a model, and its calls to `tool.call`.
            print((await tool.call({"code": code})).text)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.stdin.read()))
