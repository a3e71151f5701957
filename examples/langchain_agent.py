"""LangChain with the function tool. Needs langchain-openai and OPENAI_API_KEY."""

import asyncio

from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel

from executor import AsyncClient, AsyncCodeTool


async def main(model: BaseChatModel | str) -> None:
    async with AsyncClient() as client, AsyncCodeTool(client) as tool:
        agent = create_agent(model, tools=[tool.function])
        messages = []
        for question in ("List the primes below 50.", "What is their sum?"):
            messages = (await agent.ainvoke({"messages": [*messages, question]}))["messages"]
            print(messages[-1].text)


if __name__ == "__main__":
    asyncio.run(main("openai:gpt-5"))
