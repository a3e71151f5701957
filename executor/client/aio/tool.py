"""A function tool for any model: a JSON schema, a handler and one session."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

from executor.client import tool_text
from executor.client.aio.client import AsyncClient, AsyncSession
from executor.client.errors import (
    BadRequestError,
    ExecutorError,
    SandboxLostError,
    SessionNotFoundError,
)
from executor.client.files.transfer import Source, opened
from executor.client.limits import Limits
from executor.client.request import Files, named_sources
from executor.client.result import File, Result
from executor.client.sync.client import Client, Session
from executor.client.tool_text import Arguments

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    """The answer to one call of the tool."""

    text: str
    """For the model. Never empty."""
    result: Result | None
    """For the application. None if the call was refused, or its sandbox failed."""


@dataclass(kw_only=True, eq=False, repr=False)
class _Tool:
    """The options of both tools, and all of their work that waits for nothing."""

    name: str = "run_code"
    """The function's name, as the model sees it."""
    files: Files = ()
    """Input files, as for `Client.run`. A copy stays in memory, to restore a lost session."""
    on_result: Callable[[Result], object] | None = None
    """Gets each full result, with its plots and files."""
    limits: Limits | None = None
    idle_timeout: float | None = None
    env: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        self._inputs = {path: _content(source) for path, source in named_sources(self.files)}
        self._sandbox_text = ""
        self._untold_loss = False
        self._closed = False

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

    def _dressed(self, function: Callable[[str], T]) -> Callable[[str], T]:
        """Frameworks read a tool's definition from its function's name and docstring."""
        function.__name__ = function.__qualname__ = self.name
        function.__doc__ = f"{self.description}\n\nArgs:\n    code: {tool_text.CODE_DESCRIPTION}"
        return function

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the tool is closed")

    def _session_options(self) -> dict[str, Any]:
        self._check_open()
        return {"limits": self.limits, "idle_timeout": self.idle_timeout, "env": self.env}

    def _reply(self, outcome: Result | Reply) -> Reply:
        if isinstance(outcome, Result):
            if self.on_result:
                self.on_result(outcome)
            outcome = Reply(outcome.code_output or tool_text.NO_OUTPUT, outcome)
        if not self._untold_loss:
            return outcome
        self._untold_loss = False
        return Reply(f"{tool_text.session_lost(self._inputs)}\n{outcome.text}", outcome.result)


@dataclass(eq=False, repr=False)
class CodeTool(_Tool):
    """Runs the code of one conversation, in a session that starts with the first call.

    Calls run one at a time, in order of arrival. What the model can mend comes back as text: an
    exception in its code, malformed arguments, a lost session. What it cannot, such as a server
    that is out of reach, raises an `ExecutorError`.
    """

    client: Client

    def __post_init__(self) -> None:
        super().__post_init__()
        self._sandbox_text = tool_text.describe(self.client.info(), self.limits)
        self._session: Session | None = None
        self._queue = _Queue()

    @property
    def function(self) -> Callable[[str], str]:
        """The tool as a plain function of `code`, for frameworks that take one."""

        def function(code: str) -> str:
            return self.call({"code": code}).text

        return self._dressed(function)

    def call(self, arguments: Arguments) -> Reply:
        """Answer a model's call."""
        try:
            code = tool_text.read_code(arguments)
        except BadRequestError as error:
            return Reply(tool_text.refusal(error), None)

        def run(session: Session) -> Result | Reply:
            try:
                return session.run(code)
            except BadRequestError as error:
                return Reply(tool_text.refusal(error), None)
            except SandboxLostError:
                self._drop_session()
                return Reply(tool_text.SANDBOX_LOST, None)

        with self._queue.turn():
            return self._reply(self._use(run))

    def upload(self, source: Source, path: str | None = None) -> File:
        """Add an input file. Tell the model about it in your next message."""
        path, content = _input_path(source, path), _content(source)
        with self._queue.turn():
            file = self._use(lambda session: session.upload(content, path))
            self._inputs[file.path] = content
        return file

    def with_session(self, action: Callable[[Session], T]) -> T:
        """Use the session between the model's calls, to download a large file for instance."""
        with self._queue.turn():
            return self._use(action)

    def close(self) -> None:
        """End the session, and any code that is running in it."""
        self._closed = True
        self._drop_session()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _use(self, action: Callable[[Session], T]) -> T:
        if session := self._session:
            with suppress(SessionNotFoundError):
                return action(session)
            self._session, self._untold_loss = None, True
        session = self.client.session(**self._session_options())
        try:
            for path, content in self._inputs.items():
                session.upload(content, path)
            self._check_open()  # It may have been closed meanwhile.
        except BaseException:
            session.__exit__()
            raise
        self._session = session
        return action(session)

    def _drop_session(self) -> None:
        session, self._session, self._untold_loss = self._session, None, True
        if session:
            with suppress(ExecutorError):  # One that is out of reach expires by itself.
                session.close()


@dataclass(eq=False, repr=False)
class AsyncCodeTool(_Tool):
    """`CodeTool` for asyncio. Enter it with `async with`, which fetches its description."""

    client: AsyncClient

    def __post_init__(self) -> None:
        super().__post_init__()
        self._session: AsyncSession | None = None
        self._turn = asyncio.Lock()  # Fair: waiters get it in order of arrival.

    @property
    def function(self) -> Callable[[str], Coroutine[Any, Any, str]]:
        """The tool as a plain async function of `code`, for frameworks that take one."""

        async def function(code: str) -> str:
            return (await self.call({"code": code})).text

        return self._dressed(function)

    async def call(self, arguments: Arguments) -> Reply:
        """Answer a model's call. Cancelling stops the code and keeps the variables."""
        try:
            code = tool_text.read_code(arguments)
        except BadRequestError as error:
            return Reply(tool_text.refusal(error), None)

        async def run(session: AsyncSession) -> Result | Reply:
            try:
                return await session.run(code)
            except BadRequestError as error:
                return Reply(tool_text.refusal(error), None)
            except SandboxLostError:
                await self._drop_session()
                return Reply(tool_text.SANDBOX_LOST, None)

        async with self._turn:
            return self._reply(await self._use(run))

    async def upload(self, source: Source, path: str | None = None) -> File:
        """Add an input file. Tell the model about it in your next message."""
        async with self._turn:
            path, content = _input_path(source, path), await asyncio.to_thread(_content, source)
            file = await self._use(lambda session: session.upload(content, path))
            self._inputs[file.path] = content
        return file

    async def with_session(self, action: Callable[[AsyncSession], Awaitable[T]]) -> T:
        """Use the session between the model's calls, to download a large file for instance."""
        async with self._turn:
            return await self._use(action)

    async def close(self) -> None:
        """End the session, and any code that is running in it."""
        self._closed = True
        await self._drop_session()

    async def __aenter__(self) -> Self:
        self._sandbox_text = tool_text.describe(await self.client.info(), self.limits)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _use(self, action: Callable[[AsyncSession], Awaitable[T]]) -> T:
        if session := self._session:
            with suppress(SessionNotFoundError):
                return await action(session)
            self._session, self._untold_loss = None, True
        session = await self.client.session(**self._session_options())
        try:
            for path, content in self._inputs.items():
                await session.upload(content, path)
            self._check_open()  # It may have been closed meanwhile.
        except BaseException:
            await session.__aexit__()
            raise
        self._session = session
        return await action(session)

    async def _drop_session(self) -> None:
        session, self._session, self._untold_loss = self._session, None, True
        if session:
            with suppress(ExecutorError):
                await session.close()


class _Queue:
    """A lock that threads get in order of arrival, which `threading.Lock` does not promise."""

    def __init__(self) -> None:
        self._waiting: deque[object] = deque()
        self._moved = threading.Condition()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._moved:
            self._waiting.append(ticket := object())
        try:
            with self._moved:
                self._moved.wait_for(lambda: self._waiting[0] is ticket)
            yield
        finally:
            with self._moved:
                self._waiting.remove(ticket)
                self._moved.notify_all()


def _content(source: Source) -> bytes:
    with opened(source) as file:
        return file.read()


def _input_path(source: Source, path: str | None) -> str:
    if path is not None:
        return path
    if isinstance(source, str | PathLike):
        return Path(source).name
    raise BadRequestError("bytes and file objects need a path in the workspace")
