"""A function tool for any model: a JSON schema, a handler and one session."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, TypeVar

from executor.client import tool_text
from executor.client.aio import runtime
from executor.client.aio.client import AsyncClient, AsyncSession
from executor.client.errors import (
    BadRequestError,
    ExecutorError,
    RemoteFileNotFoundError,
    SandboxLostError,
    SessionNotFoundError,
)
from executor.client.files.file import (
    File,
    Files,
    Source,
    default_path,
    named_sources,
    read,
    stored_path,
)
from executor.client.limits import Limits
from executor.client.result import Result
from executor.client.tool_text import Arguments, Reply

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class AsyncCodeTool:
    """Runs the code of one conversation, in a session that starts with the first call.

    Calls run one at a time, in order of arrival. What the model can mend comes back as text: an
    exception in its code, malformed arguments, a lost session. What it cannot, such as a server
    that is out of reach, raises an `ExecutorError`.

    Enter it with `async with`, which fetches its description.
    """

    client: AsyncClient
    _: KW_ONLY
    name: str = "run_code"
    """The function's name, as the model sees it."""
    files: Files = ()
    """Input files, as for `run`. A copy stays in memory, to restore a lost session."""
    on_result: Callable[[Result], object] | None = None
    """Gets each full result, with its plots and files."""
    limits: Limits | None = None
    idle_timeout: float | None = None
    env: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        self._inputs = {stored_path(p): read(source, p) for p, source in named_sources(self.files)}
        self._session: AsyncSession | None = None
        self._lock = runtime.FairLock()
        self._sandbox_text = ""
        self._loss_unreported = False
        self._closed = False
        runtime.from_constructor(self._fetch_description)

    @property
    def description(self) -> str:
        """Tells the model the packages, limits and input files that it has."""
        if not self._sandbox_text:
            raise RuntimeError("the tool has not asked the server yet: enter it with `async with`")
        return f"{self._sandbox_text}\n{tool_text.input_files(self._inputs)}".strip()

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON schema of the arguments."""
        return tool_text.parameters()

    @property
    def schema(self) -> dict[str, Any]:
        """The whole definition, in the form that chat completion APIs and Mistral's agents take."""
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}

    @property
    def function(self) -> Callable[[str], Coroutine[Any, Any, str]]:
        """The tool as a plain async function of `code`, for frameworks that take one."""

        async def function(code: str) -> str:
            reply = await self.call({"code": code})
            return reply.text

        # Frameworks read a tool's definition from its function's name and docstring.
        function.__name__ = function.__qualname__ = self.name
        function.__doc__ = f"{self.description}\n\nArgs:\n    code: {tool_text.CODE_DESCRIPTION}"
        return function

    async def call(self, arguments: Arguments) -> Reply:
        """Answer a model's call. Cancelling the task stops the code and keeps the variables."""
        try:
            code = tool_text.read_code(arguments)
        except BadRequestError as error:
            return Reply(tool_text.refusal(error), None)
        async with self._lock:
            reply = await self._run(code)
            if not self._loss_unreported:
                return reply
            self._loss_unreported = False
            return Reply(f"{tool_text.session_lost(self._inputs)}\n{reply.text}", reply.result)

    async def upload(self, source: Source, path: str | None = None) -> File:
        """Add an input file. Tell the model about it in your next message."""
        path = default_path(source) if path is None else path
        async with self._lock:
            copy = await runtime.in_thread(read, source, path)
            session = await self._live_session()
            file = await session.upload(copy)
            self._inputs[file.path] = copy
        return file

    async def with_session(self, action: Callable[[AsyncSession], Awaitable[T]]) -> T:
        """Use the session between the model's calls, to download a large file for instance."""
        async with self._lock:
            try:
                return await action(await self._live_session())
            except RemoteFileNotFoundError as error:
                if not self._loss_unreported:
                    raise
                message = f"the session has ended, and its files are gone. In the new one, {error}"
                raise SessionNotFoundError(message) from None

    async def close(self) -> None:
        """End the session, and any code that is running in it."""
        self._closed = True
        await self._drop_session()

    async def __aenter__(self) -> Self:
        await self._fetch_description()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _fetch_description(self) -> None:
        if not self._sandbox_text:
            self._sandbox_text = tool_text.describe(await self.client.info(), self.limits)

    async def _run(self, code: str) -> Reply:
        session = await self._live_session()
        try:
            result = await session.run(code)
        except BadRequestError as error:
            return Reply(tool_text.refusal(error), None)
        except (SandboxLostError, SessionNotFoundError):
            await self._drop_session()
            return Reply(tool_text.SANDBOX_LOST, None)
        if self.on_result:
            self.on_result(result)
        return Reply(result.code_output or tool_text.NO_OUTPUT, result)

    async def _live_session(self) -> AsyncSession:
        """The session, or a new one with the input files if that has ended."""
        if session := self._session:
            # Asked beforehand: once code is sent, a missing session may have died running it.
            if await session._exists():
                return session
            self._session, self._loss_unreported = None, True
        self._check_open()
        session = await self.client.session(
            limits=self.limits, idle_timeout=self.idle_timeout, env=self.env
        )
        try:
            for file in self._inputs.values():
                await session.upload(file)
            self._check_open()  # It may have been closed meanwhile.
        except BaseException:
            await session.__aexit__()
            raise
        self._session = session
        return session

    async def _drop_session(self) -> None:
        session, self._session, self._loss_unreported = self._session, None, True
        if session:
            with suppress(ExecutorError):  # One that is out of reach expires by itself.
                await session.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the tool is closed")
