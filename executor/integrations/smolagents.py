"""A smolagents executor that runs a `CodeAgent`'s code in a session."""

from collections.abc import Callable
from json import JSONDecodeError
from typing import Any

from smolagents.local_python_executor import CodeOutput, InterpreterError
from smolagents.monitoring import AgentLogger, LogLevel
from smolagents.remote_executors import RemotePythonExecutor
from smolagents.serialization import SafeSerializer
from smolagents.utils import truncate_content

from executor.client import Result, Session

_TOO_LARGE = "The final answer is too large. Save it to a file, and answer with the file's name."
_STATE_LOST = (
    "[The interpreter was replaced: your earlier variables are gone, the files are not.]\n"
)


class SessionExecutor(RemotePythonExecutor):  # type: ignore[misc]
    """Pass it as `CodeAgent(executor=...)`. The agent's tools run in the sandbox too.

    `on_result` gets each step's full result, with its plots and files. The session stays yours
    to close. Nothing is ever unpickled: a final answer must be of a type that smolagents can send
    as JSON.
    """

    def __init__(
        self, session: Session, *, on_result: Callable[[Result], object] | None = None
    ) -> None:
        super().__init__([], AgentLogger(LogLevel.OFF), allow_pickle=False)
        self._session = session
        self._on_result = on_result
        # What the agent has sent, to send again when the interpreter has been replaced.
        self._tools: dict[str, Any] = {}
        self._variables: dict[str, Any] = {}
        self._untold_loss = False

    def __call__(self, code_action: str) -> CodeOutput:
        """Run one step of the model's."""
        result = self._session.run(code_action)
        notice = _STATE_LOST if self._untold_loss or result.state_lost else ""
        if result.state_lost:
            self.send_variables(self._variables)
            self.send_tools(self._tools)
        self._untold_loss = False
        if self._on_result:
            self._on_result(result)

        logs = notice + truncate_content(result.stdout + result.stderr)
        if result.error and result.error.name == self.FINAL_ANSWER_EXCEPTION:
            try:
                answer = self._deserialize_final_answer(result.error.message, allow_pickle=False)
            except JSONDecodeError:  # The server's mark for a dropped middle is never valid JSON.
                raise InterpreterError(_TOO_LARGE) from None
            return CodeOutput(output=answer, logs=logs, is_final_answer=True)
        if not result.ok:
            # This step's own loss is in its output already.
            raise InterpreterError(("" if result.state_lost else notice) + result.code_output)
        return CodeOutput(output=result.result, logs=logs, is_final_answer=False)

    def run_code_raise_errors(self, code: str, *, stdin: str = "") -> CodeOutput:
        """Run the set-up code that defines tools and variables."""
        result = self._session.run(code, stdin=stdin)
        self._untold_loss |= result.state_lost
        if not result.ok:
            raise InterpreterError(f"Setting up the sandbox failed:\n{result.code_output}")
        return CodeOutput(output=result.result, logs=result.stdout, is_final_answer=False)

    def send_tools(self, tools: dict[str, Any]) -> None:
        self._tools = tools
        super().send_tools(tools)

    def send_variables(self, variables: dict[str, Any]) -> None:
        """Through stdin, since code is too small to hold an image or an array."""
        self._variables = variables
        if variables:
            code = SafeSerializer.get_deserializer_code(allow_pickle=False)
            code += "\nglobals().update(_deserialize(__import__('sys').stdin.read()))"
            self.run_code_raise_errors(code, stdin=SafeSerializer.dumps(variables))

    def install_packages(self, additional_imports: list[str]) -> list[str]:
        """Install nothing: there is no network. A missing package fails where it is imported."""
        return []

    def _patch_final_answer_with_exception(self, final_answer_tool: Any) -> None:
        # smolagents patches the tool on every run, and a second patch breaks it.
        if not hasattr(final_answer_tool, "_forward"):
            super()._patch_final_answer_with_exception(final_answer_tool)
