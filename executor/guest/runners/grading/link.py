"""Calls between a test and a program, over two pipes. Each side answers while it waits.

The test's side is `guarded`. It takes nothing from the program but values and ordinary
exceptions, and shows the program only what the test has passed to it.
"""

import _thread
import contextlib
import io
import json
import os
import re
import sys
import traceback
from collections.abc import Callable
from types import CoroutineType
from typing import Any, NoReturn

from .handles import OPERATIONS, Handle, Reference, reference
from .values import Values

# A library's exception is raised as itself only if it is one of these. Others may steer the test:
# unittest takes some for a pass.
_ORDINARY = (ArithmeticError, LookupError, OSError, TypeError, ValueError, re.error)
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))


class Link:
    def __init__(self, ends: list[int], names: dict[str, Any] | None) -> None:
        """The program gives the names that the test may look up. The test gives none."""
        self._from, self._to = open(ends[0], "rb"), open(ends[1], "wb")  # noqa: SIM115
        for end in ends:
            os.set_inheritable(end, False)
        self._names, self.guarded = names or {}, names is None
        self._lock = _thread.RLock()
        self._mine: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._theirs: dict[int, Any] = {}
        self.used = False

    def ask(self, operation: str, *arguments: Any) -> Any:
        values, self.used = Values(self), True
        # A test that has redirected stdout wants to see what the program prints.
        captures = self.guarded and sys.stdout is not sys.__stdout__
        with self._lock:
            self._send(["ask", operation, list(map(values.write, arguments)), captures])
            try:
                outcome, changes, data, printed = self.serve()
                values.read_changes(changes)
                value = values.read(data)
                error = self._rebuild(operation, *value) if outcome == "raised" else None
            except Exception as problem:
                self._end(f"The program's answer cannot be read: {type(problem).__name__}.")
        if captures:
            print(printed, end="")
        if error is not None:
            raise error
        return value

    def serve(self) -> Any:
        """Answers requests until something else comes, and returns that."""
        while (message := self._receive())[0] == "ask":
            self._answer(*message[1:])
        return message

    def _answer(self, operation: str, data: list[Any], captures: bool) -> None:
        values, printed = Values(self), io.StringIO()
        arguments = list(map(values.read, data))
        values.watch()
        try:
            with contextlib.redirect_stdout(printed) if captures else contextlib.nullcontext():
                outcome, value = "returned", self._operation(operation, arguments)(*arguments)
        except Exception as error:
            trace = "" if self.guarded or isinstance(error, StopIteration) else format_error(error)
            outcome, value = "raised", (type(error), error.args, dict(vars(error)), trace)
        # The changes come first, as they are read first.
        changes = values.write_changes()
        self._send([outcome, changes, values.write(value), printed.getvalue() * (not self.guarded)])

    def _operation(self, name: str, arguments: list[Any]) -> Callable[..., Any]:
        if self.guarded and not self._is_allowed(name, *arguments):
            raise AttributeError("a test shows only the public attributes of its own classes")
        own = {"getattr": getattr, "setattr": setattr, "state": _state}
        own |= {"name": self._look_up, "await": _await}
        return OPERATIONS.get(name) or own[name]  # type: ignore[return-value]

    def _is_allowed(self, operation: str, target: Any, *rest: Any) -> bool:
        """Attributes lead from a function or a generator to the test's code and variables."""
        if id(target) not in self._numbers:
            return False
        if operation in OPERATIONS or operation == "await":
            return True
        kind = type(target)
        if kind.__module__ != "__main__" and kind not in (io.StringIO, io.BytesIO):
            return False
        if operation == "state":
            return not any(name.startswith("_") for name in _state(target)[1])
        if operation not in ("getattr", "setattr") or rest[0].startswith("_"):
            return False
        return operation == "getattr" or not callable(getattr(kind, rest[0], None))

    def _look_up(self, name: str) -> Any:
        if name not in self._names:
            raise NameError(f"name {name!r} is not defined")
        return self._names[name]

    # What `Values` leaves to this.

    def refer(self, value: Any) -> list[Any]:
        if type(value) is Handle:
            return ["yours", reference(value).number]
        if (number := self._numbers.setdefault(id(value), len(self._mine))) == len(self._mine):
            self._mine.append(value)
        if isinstance(value, type) and issubclass(value, Exception):
            bases = [self.refer(base) for base in value.__bases__ if issubclass(base, Exception)]
            return ["exception", number, value.__module__, value.__name__, bases]
        return ["coroutine" if type(value) is CoroutineType else "mine", number, _by_value(value)]

    def resolve(self, tag: str, parts: list[Any]) -> Any:
        number = parts[0]
        if tag == "yours":
            return self._mine[number]
        if tag == "exception":
            if number not in self._theirs:
                self._theirs[number] = self._exception_class(*parts[1:])
            return self._theirs[number]
        if number not in self._theirs:
            self._theirs[number] = Handle(Reference(self, number, bool(parts[1])))
        handle = self._theirs[number]

        async def awaited() -> Any:
            return self.ask("await", handle)

        return awaited() if tag == "coroutine" else handle

    def _exception_class(self, module: str, name: str, bases: list[Any]) -> type[Exception]:
        """The same class if it is a built-in or ordinary one, and otherwise a likeness."""
        known = vars(sys.modules[module]).get(name) if module in sys.modules else None
        wanted = Exception if module == "builtins" else _ORDINARY
        if module != "__main__" and isinstance(known, type) and issubclass(known, wanted):
            return known
        parents = tuple(self.resolve("exception", base[1:]) for base in bases)
        if not parents or not all(issubclass(parent, Exception) for parent in parents):
            raise TypeError("not an exception")
        return type(name, parents, {"__module__": "solution" if self.guarded else "test"})

    def _rebuild(
        self, operation: str, kind: Any, arguments: Any, attributes: Any, trace: str
    ) -> Exception:
        if not issubclass(kind, Exception):
            raise TypeError("not an exception")
        # It would end a loop of the test's, such as all(map(...)), with nothing checked.
        if issubclass(kind, StopIteration | StopAsyncIteration) and operation != "__next__":
            return RuntimeError(f"the program raised {kind.__name__}")
        try:
            error: Exception = kind(*arguments)
        except Exception:
            error = kind.__new__(kind)
            error.args = arguments
        vars(error).update({k: v for k, v in attributes.items() if not k.startswith("__")})
        vars(error)["__trace__"] = str(trace)
        return error

    def _send(self, message: list[Any]) -> None:
        try:
            self._to.write(json.dumps(message).encode() + b"\n")
            self._to.flush()
        except OSError:
            self._end("The program ended before the test did.")

    def _receive(self) -> Any:
        if not (line := self._from.readline()):
            self._end("The program ended before the test did.")
        return json.loads(line)

    def _end(self, cause: str) -> NoReturn:
        """Not by an exception, which a test could catch and take for the one that it expects."""
        with contextlib.suppress(Exception):
            if self.guarded:
                os.write(2, cause.encode())
            else:
                sys.stdout.flush()
        os._exit(self.guarded)


def format_error(error: BaseException) -> str:
    """With none of the executor's own frames, and with the other side's if it came from there."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame for frame in summary.stack if not frame.filename.startswith(_OWN_FOLDER)
    ]
    trace = vars(error).get("__trace__")
    return "".join(summary.format(chain=False)) + (f"\nIn the program:\n{trace}" if trace else "")


def _by_value(value: Any) -> bool:
    """Whether its class defines equality, and has not made it equal to anything at all."""
    if isinstance(value, type) or not hasattr(type(value).__eq__, "__code__"):
        return False
    try:
        return (value == object()) is not True
    except Exception:
        return True


def _state(value: Any) -> tuple[type, dict[str, Any]]:
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    state = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return type(value), state | getattr(value, "__dict__", {})


def _await(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)
