"""A script's CPU time, beside that of the same interpreter with no sandbox."""

import resource
import subprocess
import sys
from collections.abc import Iterator

from executor import Client
from tests.support import Server

from . import timing
from .timing import Row

_PRINTING = "for n in range(1_000_000):\n    print(n)\n"
_ROUNDS = 7


def scripts(server: Server, client: Client) -> Iterator[Row]:
    pairs = [(_sandboxed_ms(client), _plain_ms()) for _ in range(_ROUNDS)]
    ours, theirs = (list(side) for side in zip(*pairs, strict=True))
    yield timing.compare(
        "CPU of 1,000,000 prints", "plain Python", ours, theirs, 1.25, at_most=True
    )


def _sandboxed_ms(client: Client) -> float:
    result = client.run(_PRINTING, script=True)
    assert result.ok and result.stdout.endswith("999999\n"), result.code_output
    return result.cpu_time * 1000


def _plain_ms() -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", _PRINTING], env={}, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000
