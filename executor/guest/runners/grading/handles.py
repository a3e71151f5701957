"""Stands in for an object of the other side's, which is not plain data and stays where it is."""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .link import Link

_UNARY = (bool, len, iter, next, repr, str, int, float, abs, reversed)
# Each takes a handle and what the caller chooses to show it, and so is a call like any other.
_CALLS: dict[str, Callable[..., Any]] = {f"__{each.__name__}__": each for each in _UNARY}
_CALLS |= {
    f"__{name}__": getattr(operator, name)
    for name in ("neg", "pos", "invert", "index", "getitem", "setitem", "delitem")
}
_CALLS |= {
    "__enter__": lambda target: target.__enter__(),
    "__instancecheck__": lambda kind, value: isinstance(value, kind),
}
# With these, a test would hand the right answer to the very object that it checks.
_OPERATORS = {
    name: getattr(operator, f"__{name}__")
    for name in "add sub mul matmul truediv floordiv mod pow and or xor lt le gt ge".split()  # noqa: SIM905
}
# What the other side can be asked to do with one of its objects.
OPERATIONS: dict[str, Callable[..., Any]] = _CALLS | _OPERATORS
OPERATIONS |= {f"r{name}": lambda a, b, do=do: do(b, a) for name, do in _OPERATORS.items()}
OPERATIONS |= {
    "call": lambda target, arguments, keywords: target(*arguments, **dict(keywords)),
    "contains": operator.contains,
    "exit": lambda target, kind, arguments: target.__exit__(kind, kind and kind(*arguments), None),
}
_SHOWN_DUNDERS = ("__name__", "__qualname__", "__doc__", "__dict__")


class Reference:
    """All that is known of an object on the other side."""

    def __init__(self, link: "Link", number: int, by_value: bool) -> None:
        self.link, self.number, self.by_value = link, number, by_value
        # The test has looked it up by a capitalized name, or made it by calling such a one.
        self.is_class = self.is_built = False


def reference(handle: "Handle") -> Reference:
    found: Reference = object.__getattribute__(handle, "__reference__")
    return found


def _ask(handle: "Handle", operation: str, *arguments: Any) -> Any:
    return reference(handle).link.ask(operation, handle, *arguments)


def _may_see(handle: "Handle", operand: Any) -> bool:
    known = reference(handle)
    return not known.link.guarded or known.is_built or type(operand) is Handle


class Handle:
    __slots__ = ("__reference__", "__weakref__")

    def __init__(self, known: Reference) -> None:
        object.__setattr__(self, "__reference__", known)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        made = _ask(self, "call", arguments, tuple(keywords.items()))
        if reference(self).is_class and type(made) is Handle:
            reference(made).is_built = True
        return made

    def __getattr__(self, name: str) -> Any:
        # Libraries probe for such as __array_interface__, and would trust the answer.
        if name.startswith("__") and name not in _SHOWN_DUNDERS:
            raise AttributeError(name)
        return _ask(self, "getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        _ask(self, "setattr", name, value)

    def __eq__(self, other: object) -> bool:
        """Decided on this side, and never true of plain data."""
        if self is other or type(other) is not Handle:
            return self is other
        if not (reference(self).by_value and reference(other).by_value):
            return False
        return bool(_ask(self, "state") == _ask(other, "state"))

    def __hash__(self) -> int:
        return 0 if reference(self).by_value else id(self)

    def __contains__(self, item: Any) -> bool:
        if _may_see(self, item):
            return bool(_ask(self, "contains", item))
        items: Iterator[Any] = _ask(self, "__iter__")
        return any(each is item or each == item for each in items)

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        # No object of the program's may swallow a failed assertion.
        if isinstance(error, Exception) and not isinstance(error, AssertionError):
            return bool(_ask(self, "exit", kind, error.args))
        _ask(self, "exit", None, ())
        return False


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: _ask(self, name, *arguments)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, other: _ask(self, name, other) if _may_see(self, other) else NotImplemented


for _name in _CALLS:
    setattr(Handle, _name, _forward(_name))
for _name in _OPERATORS:
    setattr(Handle, f"__{_name}__", _operator(_name))
    setattr(Handle, f"__r{_name}__", _operator(f"r{_name}"))
