"""pydantic-ai with the function tool. Needs OPENAI_API_KEY."""

import asyncio

from pydantic_ai import Agent, Tool
from pydantic_ai.models import Model

from executor import AsyncClient, AsyncCodeTool


async def main(model: Model | str) -> None:
    async with AsyncClient() as client, AsyncCodeTool(client) as tool:
        agent = Agent(model, tools=[Tool(tool.function, sequential=True)])
        messages = []
        for question in ("List the primes below 50.", "What is their sum?"):
            run = await agent.run(question, message_history=messages)
            messages = run.all_messages()
            print(run.output)


if __name__ == "__main__":
    asyncio.run(main("openai:gpt-5"))
