"""A Mistral coding agent whose code runs here. Needs MISTRAL_API_KEY."""

import os

from mistralai.client import Mistral

from executor import Client, CodeTool
from executor.integrations.mistral import Conversation


def main(mistral: Mistral) -> None:
    with Client() as client, CodeTool(client) as tool:
        agent = mistral.beta.agents.create(
            model="mistral-medium-latest",
            name="Coding Agent",
            instructions="Run code to answer, and say what you are about to do first.",
            tools=[tool.schema],  # In place of {"type": "code_interpreter"}.
        )
        conversation = Conversation(mistral, tool, agent_id=agent.id)
        response = conversation.send("Run a Fibonacci function for the first 20 values.")
        print(response.model_dump_json(indent=2))
        for event in conversation.stream("What is their sum?"):
            print(event.event)


if __name__ == "__main__":
    main(Mistral(api_key=os.environ["MISTRAL_API_KEY"]))
