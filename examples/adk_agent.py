"""Google's Agent Development Kit with the function tool. Needs GOOGLE_API_KEY."""

import asyncio

from google.adk import Agent
from google.adk.models import BaseLlm
from google.adk.runners import InMemoryRunner
from google.genai.types import Part

from executor import AsyncClient, AsyncCodeTool
from executor.integrations import vision


async def main(model: BaseLlm | str) -> None:
    async with AsyncClient() as client, AsyncCodeTool(client) as tool:

        async def run_code(code: str) -> dict:
            text, pictures = await vision.ashown(await tool.call({"code": code}))
            plots = [Part.from_bytes(data=p.data, mime_type=p.mime_type) for p in pictures]
            return {"output": text, "plots": plots}

        run_code.__doc__ = tool.description
        async with InMemoryRunner(Agent(name="analyst", model=model, tools=[run_code])) as runner:
            for question in ("List the primes below 50.", "What is their sum? Plot them."):
                events = await runner.run_debug(question, quiet=True)
                print(events[-1].content.parts[-1].text)


if __name__ == "__main__":
    asyncio.run(main("gemini-flash-latest"))
