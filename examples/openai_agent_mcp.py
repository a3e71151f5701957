"""OpenAI Agents over MCP, which shows the model its plots. Needs OPENAI_API_KEY."""

import asyncio

from agents import Agent, Model, Runner, SQLiteSession
from agents.mcp import MCPServerStdio


async def main(model: Model | str) -> None:
    command = {"command": "executor", "args": ["mcp"]}
    # The SDK's default gives up on a call after 5 s, and code may run for 120.
    async with MCPServerStdio(command, client_session_timeout_seconds=180) as sandbox:
        agent = Agent(name="Analyst", model=model, mcp_servers=[sandbox])
        history = SQLiteSession("conversation")
        for question in ("List the primes below 50.", "What is their sum?"):
            print((await Runner.run(agent, question, session=history)).final_output)


if __name__ == "__main__":
    asyncio.run(main("gpt-5"))
