"""Anthropic's SDK with the function tool. Needs ANTHROPIC_API_KEY."""

from anthropic import Anthropic

from executor import Client, CodeTool
from executor.integrations import vision


def answer(tool: CodeTool, call) -> dict:
    text, pictures = vision.shown(tool.call(call.input))
    content = [{"type": "text", "text": text}]
    for picture in pictures:
        source = {"type": "base64", "media_type": picture.mime_type, "data": picture.base64}
        content.append({"type": "image", "source": source})
    return {"type": "tool_result", "tool_use_id": call.id, "content": content}


def main(llm: Anthropic, model: str) -> None:
    with Client() as client, CodeTool(client) as tool:
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
        ]
        messages = []
        for question in ("List the primes below 50.", "What is their sum? Plot them."):
            content = question
            while content:
                messages.append({"role": "user", "content": content})
                said = llm.messages.create(
                    model=model, max_tokens=8192, messages=messages, tools=tools
                ).content
                messages.append({"role": "assistant", "content": said})
                content = [answer(tool, block) for block in said if block.type == "tool_use"]
            print(*(block.text for block in said if block.type == "text"))


if __name__ == "__main__":
    main(Anthropic(), "claude-sonnet-4-5")
