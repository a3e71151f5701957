"""OpenAI Agents with the function tool. Needs OPENAI_API_KEY."""

import asyncio

from agents import Agent, Model, Runner, SQLiteSession, function_tool

from executor import AsyncClient, AsyncCodeTool
from executor.integrations import vision


async def main(model: Model | str) -> None:
    async with AsyncClient() as client, AsyncCodeTool(client) as tool:

        async def run_code(code: str) -> list:
            text, pictures = await vision.ashown(await tool.call({"code": code}))
            plots = [{"type": "image", "image_url": picture.url} for picture in pictures]
            return [{"type": "text", "text": text}, *plots]

        tools = [function_tool(run_code, description_override=tool.description)]
        agent = Agent(name="Analyst", model=model, tools=tools)
        history = SQLiteSession("conversation")
        for question in ("List the primes below 50.", "What is their sum? Plot them."):
            print((await Runner.run(agent, question, session=history)).final_output)


if __name__ == "__main__":
    asyncio.run(main("gpt-5"))
