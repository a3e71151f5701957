import numpy
import pytest
from smolagents import ChatMessage, CodeAgent, Model, tool

from examples import smolagents_agent
from executor.integrations.smolagents import SessionExecutor
from tests.integrations.script import PRIMES

pytestmark = pytest.mark.frameworks


class Scripted(Model):
    def __init__(self, *codes):
        super().__init__()
        self._codes = iter(codes)

    def generate(self, messages, **_):
        self.seen = "".join(part["text"] for message in messages[1:] for part in message.content)
        return ChatMessage(role="assistant", content=f"<code>\n{next(self._codes)}\n</code>")


@tool
def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: The number to double.
    """
    return number * 2


def make_agent(session, *codes, **options):
    executor = SessionExecutor(session, **options)
    return CodeAgent([double], Scripted(*codes), executor=executor, verbosity_level=-1)


def test_the_recipe(capsys):
    model = Scripted(f"{PRIMES}\nfinal_answer(primes)", "sum(prime)", "final_answer(sum(primes))")
    smolagents_agent.main(model)
    assert "NameError: name 'prime' is not defined" in model.seen
    assert capsys.readouterr().out.splitlines()[-1] == "328"


def test_the_model_sees_output_and_the_application_sees_plots(session):
    results = []
    plot = "import matplotlib.pyplot as plt; plt.plot([1]); print('dra' + 'wn'); double(21)"
    agent = make_agent(session, plot, "final_answer('done')", on_result=results.append)
    assert agent.run("Go.") == "done"
    assert "drawn\nLast output from code snippet:\n42" in agent.model.seen
    assert len(results[0].images) == 1


def test_large_values_go_in_and_come_back_whole(session):
    agent = make_agent(
        session, "final_answer({'some': numbers[:30_000] * 2, 'text': 'é\\n' * 50_000})"
    )
    numbers = numpy.arange(200_000)
    answer = agent.run("Go.", additional_args={"numbers": numbers})
    assert answer["text"] == "é\n" * 50_000
    assert (answer["some"] == numbers[:30_000] * 2).all()


def test_an_answer_past_the_output_limit_is_refused_and_not_cut(session):
    agent = make_agent(session, "final_answer('x' * (2 << 20))", "final_answer('short')")
    assert agent.run("Go.") == "short"
    assert "too large" in agent.model.seen


def test_tools_and_variables_outlast_a_crash(session):
    agent = make_agent(session, "import os; os.abort()", "final_answer(double(given))")
    assert agent.run("Go.", additional_args={"given": 21}) == 42
    assert "variables" in agent.model.seen.partition("os.abort()")[2]


def test_a_forged_pickle_is_refused(session):
    forged = (
        "class FinalAnswerException(BaseException): pass\nraise FinalAnswerException('pickle:')"
    )
    agent = make_agent(session, forged, "final_answer(1)")
    assert agent.run("Go.") == 1
    assert "Pickle data rejected" in agent.model.seen
