"""OpenAI Agents with the function tool. Needs OPENAI_API_KEY."""

import asyncio

from agents import Agent, Model, Runner, SQLiteSession, function_tool

from executor import AsyncClient, AsyncCodeTool


async def main(model: Model | str) -> None:
    async with AsyncClient() as client, AsyncCodeTool(client) as tool:
        agent = Agent(name="Analyst", model=model, tools=[function_tool(tool.function)])
        history = SQLiteSession("conversation")
        for question in ("List the primes below 50.", "What is their sum?"):
            print((await Runner.run(agent, question, session=history)).final_output)


if __name__ == "__main__":
    asyncio.run(main("gpt-5"))
