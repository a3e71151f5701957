"""The function tool in a plain loop, for any chat completions API. Needs OPENAI_API_KEY."""

from openai import OpenAI

from executor import Client, CodeTool, Result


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
                for call in answer.tool_calls:
                    text = tool.call(call.function.arguments).text
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
            print(answer.content)


if __name__ == "__main__":
    main(OpenAI(), "gpt-5")
