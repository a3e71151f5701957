"""OpenAI Agents over MCP. Needs OPENAI_API_KEY."""

import asyncio
import os

from agents import Agent, Model, Runner, SQLiteSession
from agents.mcp import MCPServerStdio


async def main(model: Model | str) -> None:
    # The SDK passes few variables on by itself, and these name the server and hold its token.
    env = {name: value for name, value in os.environ.items() if name.startswith("EXECUTOR_")}
    command = {"command": "executor", "args": ["mcp"], "env": env}
    # The SDK's default gives up on a call after 5 s, and code may run for 120.
    async with MCPServerStdio(command, client_session_timeout_seconds=180) as sandbox:
        agent = Agent(name="Analyst", model=model, mcp_servers=[sandbox])
        history = SQLiteSession("conversation")
        for question in ("List the primes below 50.", "What is their sum?"):
            print((await Runner.run(agent, question, session=history)).final_output)


if __name__ == "__main__":
    asyncio.run(main("gpt-5"))
