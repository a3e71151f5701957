"""Tells which files an execution made or changed."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from executor.sandbox.workspace import Entry, Workspace

_T = TypeVar("_T")
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which stamps files and ticks every few milliseconds


class Changes:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        # Hashes, so that what the server holds does not grow with the length of names.
        self._known: set[int] = set()
        self._newest_ns = 0

    def expect(self, paths: Iterable[str]) -> None:
        """These came from the caller, and are no news."""
        self._known.update([hash(self._workspace.entry(path)) for path in paths if path])

    def collect(self) -> tuple[list[Entry], bool]:
        """What has changed since the last time, by path, and whether some could not be named."""
        known, self._known = self._known, set()
        changed, unnamed, now = [], False, time.time_ns()
        for entry in self._workspace.walk():
            if entry is None:
                unnamed = True
                continue
            self._known.add(key := hash(entry))
            if key not in known:
                changed.append(entry)
                if entry.modified_ns <= now:
                    self._newest_ns = max(self._newest_ns, entry.modified_ns)
        return sorted(changed), unnamed

    async def let_clock_tick(self) -> None:
        """A second write of the same size within one tick would look like no change."""
        while 0 <= self._newest_ns - time.clock_gettime_ns(_FILE_CLOCK) < 20_000_000:
            await asyncio.sleep(0.001)


async def off_loop_if(large: bool, work: Callable[[], _T]) -> _T:
    """A thread costs more than small work does, and large work would hold up other calls."""
    return await asyncio.to_thread(work) if large else work()


def is_large(workspace: Workspace) -> bool:
    size, inodes = workspace.usage()
    return size > 1 << 20 or inodes > 64
