"""Compares a program's output with the answer as it arrives, and keeps little of it."""

import codecs
import math
import re
from collections.abc import Iterator

from executor.v1 import executor_pb2 as pb

_SPACES = b" \t\n\r\v\f"
_SPACE = re.compile(rb"\s")
_STEP_BYTES = 1 << 16
_LONGEST_NUMBER = 1 << 10


def comparison(request: pb.GradeRequest, expected: bytes) -> "Exact | Tokens":
    expected = expected.removeprefix(codecs.BOM_UTF8)
    if request.exact:
        return Exact(expected, request.ignore_case)
    tolerance = request.tolerance if request.HasField("tolerance") else None
    return Tokens(expected, request.ignore_case, tolerance)


class Exact:
    def __init__(self, expected: bytes, ignore_case: bool) -> None:
        self._ignore_case = ignore_case
        self._expected = self._plain(expected)
        self._at, self._held, self._difference = 0, b"", ""

    def add(self, data: bytes) -> None:
        data = self._held + data
        self._held = b"\r" * data.endswith(b"\r")  # its LF may be in the next piece
        self._match(self._plain(data.removesuffix(b"\r")))

    def difference(self) -> str:
        """Once the output has ended. Empty if it is right."""
        self._match(self._held)
        if not self._difference and self._at < len(self._expected):
            self._differ(b"")
        return self._difference

    def _plain(self, data: bytes) -> bytes:
        return (data.lower() if self._ignore_case else data).replace(b"\r\n", b"\n")

    def _match(self, data: bytes) -> None:
        if self._difference:
            return
        if self._expected.startswith(data, self._at):
            self._at += len(data)
            return
        pairs = enumerate(zip(data, self._expected[self._at : self._at + len(data)], strict=False))
        same = next((at for at, (a, b) in pairs if a != b), len(self._expected) - self._at)
        self._at += same
        self._differ(data[same:])

    def _differ(self, got: bytes) -> None:
        line = self._expected.count(b"\n", 0, self._at) + 1
        self._difference = _describe(f"line {line}", self._expected[self._at : self._at + 64], got)


class Tokens:
    def __init__(self, expected: bytes, ignore_case: bool, tolerance: float | None) -> None:
        self._expected, self._ignore_case, self._tolerance = expected, ignore_case, tolerance
        # Most right outputs are the answer's very bytes, and are never split.
        self._same_bytes: int | None = 0
        self._start, self._batches = 0, _batches(expected)
        self._wanted: list[bytes] = []
        self._partial = bytearray()
        self._count, self._difference = 0, ""

    def add(self, data: bytes) -> None:
        if self._same_bytes is not None and self._expected.startswith(data, self._same_bytes):
            self._same_bytes += len(data)
        elif not self._difference:
            self._start_splitting()
            whole = max(map(data.rfind, _SPACES)) + 1
            if whole:
                self._match((bytes(self._partial) + data[:whole]).split())
                self._partial.clear()
            self._partial += data[whole:]

    def difference(self) -> str:
        """Once the output has ended. Empty if it is right."""
        if self._same_bytes != len(self._expected) and not self._difference:
            self._start_splitting()
            self._match(bytes(self._partial).split())
            if not self._difference and (missing := self._take(1)):
                self._differ(0, missing[0], b"")
        return self._difference

    def _start_splitting(self) -> None:
        if (same := self._same_bytes) is not None:
            start = max(self._expected.rfind(space, 0, same) for space in _SPACES) + 1
            self._same_bytes, self._start = None, start
            self._batches = _batches(self._expected, start)
            self._partial += self._expected[start:same]

    def _take(self, count: int) -> list[bytes]:
        while len(self._wanted) < count and (batch := next(self._batches, None)) is not None:
            self._wanted += batch
        taken, self._wanted = self._wanted[:count], self._wanted[count:]
        return taken

    def _match(self, tokens: list[bytes]) -> None:
        if (wanted := self._take(len(tokens))) != tokens:
            wanted += [b""] * (len(tokens) - len(wanted))
            for index, (right, got) in enumerate(zip(wanted, tokens, strict=True)):
                if right != got and not self._is_close(right, got):
                    return self._differ(index, right, got)
        self._count += len(tokens)
        return None

    def _is_close(self, right: bytes, got: bytes) -> bool:
        if self._ignore_case and right.lower() == got.lower():
            return True
        # Python alone reads 1_0 as a number.
        if self._tolerance is None or b"_" in right + got or len(got) > _LONGEST_NUMBER:
            return False
        try:
            answer, number = float(right), float(got)
        except ValueError:
            return False
        most = self._tolerance * max(abs(answer), 1)
        return math.isfinite(answer) and abs(answer - number) <= most

    def _differ(self, index: int, right: bytes, got: bytes) -> None:
        # Counting the tokens of a long start would hold up other calls.
        if self._start > _STEP_BYTES:
            line = self._expected.count(b"\n", 0, self._start) + 1
            place = f"line {line} or later"
        else:
            place = f"token {len(self._expected[: self._start].split()) + self._count + index + 1}"
        self._difference = _describe(place, right, got)


def _batches(text: bytes, at: int = 0) -> Iterator[list[bytes]]:
    while at < len(text):
        end = found.end() if (found := _SPACE.search(text, at + _STEP_BYTES)) else len(text)
        yield text[at:end].split()
        at = end


def _describe(place: str, right: bytes, got: bytes) -> str:
    def shown(text: bytes) -> str:
        start = repr(text[:60].decode(errors="replace")) + "..." * (len(text) > 60)
        return start if text else "the end of the output"

    return f"{place}: expected {shown(right)}, got {shown(got)}"
