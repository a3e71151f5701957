"""Bounds the work that the server takes on, and refuses the rest at once."""

import asyncio

from executor.sandbox.meters.meter import Enforcer

from .refusal import Reason, Refusal

# Of requests that have been let in and not yet answered.
_MOST_HELD_BYTES = 256 << 20


class Admission:
    def __init__(self, enforcer: Enforcer, *, running: int, queued: int, memory_bytes: int) -> None:
        self._enforcer = enforcer
        self._most = running + queued
        self._slots = asyncio.Semaphore(running)
        self._held_bytes = 0
        # Headroom, so that what runs already can grow.
        self._memory_bytes = memory_bytes - min(memory_bytes // 8, 1 << 30)
        self.admitted = 0
        self.running = 0

    def enter(self, size: int) -> None:
        """Takes a place in the queue, which `leave` gives back."""
        if self.admitted >= self._most or self._held_bytes + size > _MOST_HELD_BYTES:
            raise Refusal(Reason.SERVER_BUSY, "the server's queue is full")
        self.admitted += 1
        self._held_bytes += size

    def leave(self, size: int) -> None:
        self.admitted -= 1
        self._held_bytes -= size

    def check_memory(self, size: int = 0) -> None:
        """Goes by what is in use, since few sandboxes come near their limits."""
        most = self._memory_bytes - size
        if self._enforcer.memory_bytes(exact_above=most) > most:
            raise Refusal(Reason.SERVER_BUSY, "the server's sandboxes are using all of its memory")

    async def __aenter__(self) -> None:
        """Waits for a turn to run."""
        await self._slots.acquire()
        self.running += 1

    async def __aexit__(self, *_: object) -> None:
        self.running -= 1
        self._slots.release()
