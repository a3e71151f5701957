"""Bounds what requests hold together, so that no tenant can take it all."""

import asyncio
import collections
import contextlib

from executor.api.reasons import Reason
from executor.engine.refusal import Refusal


class Room:
    """A tenant may have three quarters of what the others leave."""

    def __init__(self, most: int, what: str) -> None:
        self._most, self._what = most, what
        self._held: collections.Counter[str] = collections.Counter()
        self._total = 0
        self._freed = asyncio.Event()

    def fits(self, tenant: str, size: int) -> bool:
        own = self._held[tenant]
        return 4 * (own + size) <= 3 * (self._most - self._total + own)

    def take(self, tenant: str, size: int, until: contextlib.ExitStack) -> None:
        if not self.fits(tenant, size):
            raise Refusal(Reason.SERVER_BUSY, f"the server has no room for more {self._what}")
        self._add(tenant, size)
        until.callback(self._add, tenant, -size)

    async def wait(self, tenant: str, size: int) -> None:
        while not self.fits(tenant, size):
            self._freed.clear()
            await self._freed.wait()

    def _add(self, tenant: str, size: int) -> None:
        self._held[tenant] += size
        self._total += size
        if size < 0:
            self._freed.set()


class Rooms:
    def __init__(self, connections: int) -> None:
        # Fewer than the connections, so that there is always an idle one to give way.
        self.requests = Room(connections - 8, "requests")
        self.bytes = Room(256 << 20, "bodies")
        # One that waits for bytes has had up to 320 KiB of its body read ahead.
        self.waiting = Room(384, "waiting bodies")
