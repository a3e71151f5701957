"""Times two things in turns, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

Action = Callable[[], object]
# Between timed calls, so that neither side pays for the other's tidying up.
PAUSE_SECONDS = 0.03


@dataclass(frozen=True)
class Row:
    work: str
    beside: str
    unit: str
    ours: float
    theirs: float
    ratio: float
    target: float | None
    at_most: bool = False  # the target is a ceiling
    ours_p99: float | None = None
    theirs_p99: float | None = None

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.ratio <= self.target if self.at_most else self.ratio >= self.target


def milliseconds(action: Action, pause: float = PAUSE_SECONDS) -> float:
    time.sleep(pause)
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def compare(
    work: str,
    beside: str,
    ours: list[float],
    theirs: list[float],
    target: float | None,
    *,
    at_most: bool,
) -> Row:
    mine, other = statistics.median(ours), statistics.median(theirs)
    ratio = mine / other if at_most else other / mine
    return Row(work, beside, "ms", mine, other, ratio, target, at_most, _p99(ours), _p99(theirs))


def in_turns(
    ours: Action, theirs: Action, rounds: int, pause: float = PAUSE_SECONDS
) -> tuple[list[float], list[float]]:
    ours(), theirs()
    pairs = [(milliseconds(ours, pause), milliseconds(theirs, pause)) for _ in range(rounds)]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def calls_a_second(action: Action, clients: int, seconds: float) -> float:
    def keep_calling(_: int) -> int:
        calls = 0
        while time.perf_counter() < started + seconds:
            action()
            calls += 1
        return calls

    time.sleep(0.3)
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        calls = sum(pool.map(keep_calling, range(clients)))
    return calls / (time.perf_counter() - started)


def _p99(samples: list[float]) -> float:
    """With fewer than a hundred samples, the slowest."""
    return sorted(samples)[len(samples) * 99 // 100]
