"""A deep agent whose shell and files are a session's. Needs ANTHROPIC_API_KEY."""

from deepagents import create_deep_agent
from langchain.chat_models import BaseChatModel

from executor import Client
from executor.integrations.deepagents import backend


def main(model: BaseChatModel | str) -> None:
    with Client() as client, client.session() as session:
        agent = create_deep_agent(
            model, backend=backend(session), system_prompt="Work in /workspace, with no network."
        )
        messages = []
        for question in ("Write the primes below 50 to a file.", "What is their sum?"):
            messages = agent.invoke({"messages": [*messages, question]})["messages"]
            print(messages[-1].text)


if __name__ == "__main__":
    main("anthropic:claude-sonnet-4-5")
