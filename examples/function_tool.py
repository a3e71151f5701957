"""The function tool in a plain loop, for any chat completions API. Needs OPENAI_API_KEY."""

from openai import OpenAI

from executor import Client, CodeTool, Result
from executor.integrations import vision


def save(result: Result) -> None:
    for path in result.save("outputs"):  # Plots and new files.
        print("saved", path)


def main(llm: OpenAI, model: str) -> None:
    files = {"sales.csv": b"month,units\nJan,12\nFeb,30\n"}
    with Client() as client, CodeTool(client, files=files, on_result=save) as tool:
        messages = []
        for question in ("How many units did we sell?", "Plot them."):
            messages.append({"role": "user", "content": question})
            while True:
                completion = llm.chat.completions.create(
                    model=model, messages=messages, tools=[tool.schema]
                )
                messages.append(answer := completion.choices[0].message)
                if not answer.tool_calls:
                    break
                plots = []
                for call in answer.tool_calls:
                    text, pictures = vision.shown(tool.call(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
                    plots += [{"type": "image_url", "image_url": {"url": p.url}} for p in pictures]
                if plots:  # For a model that can see. A tool's own message takes only text.
                    messages.append({"role": "user", "content": plots})
            print(answer.content)


if __name__ == "__main__":
    main(OpenAI(), "gpt-5")
