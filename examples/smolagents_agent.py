"""A smolagents CodeAgent whose code runs in a session. Needs HF_TOKEN."""

from smolagents import CodeAgent, InferenceClientModel, Model

from executor import Client
from executor.integrations.smolagents import SessionExecutor


def main(model: Model) -> None:
    with Client() as client, client.session() as session:
        agent = CodeAgent(
            tools=[],
            model=model,
            executor=SessionExecutor(session),
            additional_authorized_imports=["*"],  # The sandbox is the guard, so tell the model.
        )
        for question in ("List the primes below 50.", "What is their sum?"):
            print(agent.run(question, reset=False))


if __name__ == "__main__":
    main(InferenceClientModel())
