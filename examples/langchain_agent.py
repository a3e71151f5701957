"""LangChain with the function tool. Needs langchain-openai and OPENAI_API_KEY."""

import asyncio

from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain_core.tools import StructuredTool

from executor import AsyncClient, AsyncCodeTool
from executor.integrations import vision


async def main(model: BaseChatModel | str) -> None:
    async with AsyncClient() as client, AsyncCodeTool(client) as tool:

        async def run_code(code: str) -> list:
            text, pictures = await vision.ashown(await tool.call({"code": code}))
            plots = [
                {"type": "image", "base64": p.base64, "mime_type": p.mime_type} for p in pictures
            ]
            return [{"type": "text", "text": text}, *plots]

        run = StructuredTool.from_function(coroutine=run_code, description=tool.description)
        agent = create_agent(model, tools=[run])
        messages = []
        for question in ("List the primes below 50.", "What is their sum? Plot them."):
            messages = (await agent.ainvoke({"messages": [*messages, question]}))["messages"]
            print(messages[-1].text)


if __name__ == "__main__":
    # OpenAI takes pictures from a tool only through its Responses API.
    asyncio.run(main(init_chat_model("openai:gpt-5", use_responses_api=True)))
