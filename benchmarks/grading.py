"""Grading beside the same programs with no sandbox, on the same cores, and how it scales."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from executor import Case, Client
from tests.support import Server

from . import timing
from .timing import Row

_PYTHON = "print(2 * int(input()))"
_C = """
#include <stdio.h>
int main(void) { long n; if (scanf("%ld", &n) == 1) printf("%ld\\n", 2 * n); }
"""
_CASES = 1000


def _doubles(count: int) -> list[Case]:
    return [Case(stdin=f"{n}\n", expected=f"{2 * n}\n") for n in range(count)]


def _grade(client: Client, code: str, cases: list[Case], language: str = "python") -> None:
    assert client.grade(code, cases, language=language).ok


def _run_bare(command: list[str], folder: str, cases: list[Case]) -> None:
    def run(case: Case) -> None:
        ended = subprocess.run(
            command, cwd=folder, input=str(case.stdin), capture_output=True, text=True
        )
        assert ended.stdout == case.expected

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(run, cases))


def grading(server: Server, client: Client) -> Iterator[Row]:
    """Milliseconds for each case, with all cores busy. Our side includes its compiling."""
    cases = _doubles(_CASES)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.py").write_text(_PYTHON)
        Path(folder, "main.c").write_text(_C)
        sides = [("python", _PYTHON, [sys.executable, "main.py"], cases[:200], 4.0, False)]
        if "c" in client.info().languages:
            subprocess.run(["gcc", "-O2", "-o", "main", "main.c"], cwd=folder, check=True)
            sides.append(("c", _C, ["./main"], cases, 2.5, True))
        for language, code, command, some, target, at_most in sides:
            ours, theirs = timing.in_turns(
                functools.partial(_grade, client, code, cases, language),
                functools.partial(_run_bare, command, folder, some),
                3,
            )
            each = [ms / len(cases) for ms in ours], [ms / len(some) for ms in theirs]
            yield timing.compare(
                f"a case in {language}", "no sandbox", *each, target, at_most=at_most
            )


def scaled(client: Client) -> dict[str, Callable[[int], object]]:
    """Work for the suite `scaling`, which passes a factor."""

    @functools.cache
    def lines(count: int) -> Case:
        # Other line ends than the program's, so that every token has to be compared.
        return Case(expected="".join(f"{n}\r\n" for n in range(count)))

    def print_lines(count: int) -> None:
        _grade(client, f"for n in range({count}): print(n)", [lines(count)])

    return {
        "200 graded cases": lambda n: _grade(client, _PYTHON, _doubles(200 * n)),
        "1 MB of graded output": lambda n: print_lines(150_000 * n),
    }
