"""The life of a server: start, serve, drain and stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import threading
import time

from executor.engine.engine import Engine

from . import access, assembly, logs
from .listener import Listener, listen
from .servicer import Servicer
from .settings import Settings

_log = logging.getLogger(__name__)


class _Stop:
    """The first signal asks for a drain. A second, or the end of stdin, cuts it short."""

    def __init__(self, *, with_stdin: bool) -> None:
        self.asked, self.now = asyncio.Event(), False
        self._loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._on_signal)
        if with_stdin:
            threading.Thread(target=self._await_end_of_stdin, daemon=True).start()

    def _on_signal(self) -> None:
        self.now = self.asked.is_set()
        self.asked.set()

    def _await_end_of_stdin(self) -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 1 << 16):
                pass
        self.now = True
        with contextlib.suppress(RuntimeError):  # the loop has ended already
            self._loop.call_soon_threadsafe(self.asked.set)


async def serve(settings: Settings) -> None:
    """Raises HostError if this host cannot serve safely."""
    stop = _Stop(with_stdin=settings.stop_with_stdin)
    tokens = access.load_tokens(settings)
    async with contextlib.AsyncExitStack() as stack:
        engine, sizes = await stack.enter_async_context(assembly.build(settings))
        access.check_exposure(settings, tokens, engine.host.no_cgroup)
        engine.observers.append(logs.log_execution)
        # Room for file transfers and health checks, and for refusals to carry their reason.
        most_calls = 2 * (sizes.running + sizes.queued) + 1024
        listener = await stack.enter_async_context(
            listen(settings, Servicer(engine, tokens), tokens, most_calls=most_calls)
        )
        stack.push_async_callback(engine.close)  # while its callers can still be answered
        await assembly.start(engine)
        gc.freeze()  # full collections would otherwise pause calls to look at all that is imported
        await listener.set_healthy(True)
        _log.info("serving", extra={"address": listener.address})
        while not stop.asked.is_set():
            await listener.set_healthy(engine.host.pool.working)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.asked.wait(), 0.25)
        await _drain(engine, listener, settings, stop)
    _log.info("stopped")


async def _drain(engine: Engine, listener: Listener, settings: Settings, stop: _Stop) -> None:
    _log.info("stopping", extra={"grace_seconds": settings.shutdown_grace})
    engine.makes_sandboxes, engine.serves_sessions = False, settings.drain_sessions
    await listener.set_healthy(False)
    deadline = time.monotonic() + settings.shutdown_grace
    while not stop.now and time.monotonic() < deadline:
        sessions = engine.sessions.values()
        if not (
            engine.admission.admitted or any(settings.drain_sessions or s.busy for s in sessions)
        ):
            return
        await asyncio.sleep(0.05)
