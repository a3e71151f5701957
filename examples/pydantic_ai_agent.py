"""pydantic-ai with the function tool. Needs OPENAI_API_KEY."""

import asyncio

from pydantic_ai import Agent, BinaryContent, Tool
from pydantic_ai.models import Model

from executor import AsyncClient, AsyncCodeTool
from executor.integrations import vision


async def main(model: Model | str) -> None:
    async with AsyncClient() as client, AsyncCodeTool(client) as tool:

        async def run_code(code: str) -> list | str:
            text, pictures = await vision.ashown(await tool.call({"code": code}))
            plots = [BinaryContent(p.data, media_type=p.mime_type) for p in pictures]
            return [text, *plots] if plots else text

        agent = Agent(model, tools=[Tool(run_code, description=tool.description, sequential=True)])
        messages = []
        for question in ("List the primes below 50.", "What is their sum? Plot them."):
            run = await agent.run(question, message_history=messages)
            messages = run.all_messages()
            print(run.output)


if __name__ == "__main__":
    asyncio.run(main("openai:gpt-5"))
