"""What the server and a case runner say to each other, and how programs are described."""

from typing import TypedDict

from .frames import Message
from .places import PARTIAL_PREFIX

# What the compiler has made, as one file in the workspace that no listing shows.
BUILD_NAME = f"{PARTIAL_PREFIX}build"
# The exit codes of a test or a checker. Neither 0 nor 1, which any accident can give.
PASSED, FAILED = 42, 43
SUITE_FAILED = 44  # a test that ran to its end, and counted failures on the way


class Recipe(TypedDict):
    """The code of a `Run` for a language with a file, or for a case runner. Sent as JSON."""

    code: str
    source: str
    command: list[str]  # empty for Python
    compiled: bool
    arguments: list[str]
    path: list[str]
    cache: str
    env: dict[str, str]
    names: dict[str, tuple[str, str, str]]  # pattern, value and default
    values: dict[str, str]  # of the placeholders that follow from the limits
    stack_bytes: int  # or 0 for the usual


class RunCase(Message, kind=64):
    """Answered by `CaseEnded`."""

    stdin: bytes  # unless it has been written ahead
    test: str


class Linked(Message, kind=66):
    """Comes with the ends of two pipes, between a test and a program, for the next case."""


class CaseEnded(Message, kind=65):
    """Sent once all of the case's processes are gone."""

    exit_code: int  # or minus the signal
    clean: bool  # it has left nothing that a next case could find
