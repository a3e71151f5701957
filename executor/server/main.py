"""The life of a server: start, serve, drain and stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Coroutine
from typing import Any

from executor.access.address import Address
from executor.engine.limits import seconds
from executor.engine.local import LocalService
from executor.engine.run.job import Job
from executor.engine.service import Service
from executor.server.cluster import router
from executor.server.grpc.listener import Listener, listen
from executor.server.telemetry import logs

from . import assembly, store
from .access import Access
from .intake import Intake
from .settings import Settings
from .sizing import Sizing

_LEAST_SAVE_SECONDS = 20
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

    async def unless_asked(self, work: Coroutine[Any, Any, None]) -> bool:
        """Whether the work came to its end first."""
        tasks = asyncio.create_task(work), asyncio.create_task(self.asked.wait())
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        tasks[1].cancel()
        return not tasks[0].cancel() and tasks[0].result() is None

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
    settings = store.settle(settings)
    access = Access(settings)
    replicas = router.configure(settings, access)
    async with contextlib.AsyncExitStack() as stack:
        engine, sizes = await stack.enter_async_context(assembly.build(settings))
        access.check_exposure(engine.host.no_cgroup)
        engine.scheduler.set_quotas(access.quotas.value)
        access.quotas.on_change.append(engine.scheduler.set_quotas)
        engine.scheduler.patrol.has_tenants = access.gate.has_tenants
        engine.calls.observers.append(logs.log_execution)
        routed = None
        if replicas:
            routed, engine.sessions.new_id = (
                router.Router(engine, *replicas, settings.replicas),
                replicas[0].new,
            )
            stack.push_async_callback(routed.peers.close)
        service = routed or engine
        secrets = replicas[0].secrets if replicas else []
        listener, addresses = await _open_listeners(
            stack, settings, engine, sizes, access, service, secrets
        )
        stack.push_async_callback(engine.close)  # while its callers can still be answered
        if routed and settings.advertise:
            await routed.peers.check_tls(listener.address, settings.advertise)
        if not await stop.unless_asked(assembly.start(engine)):
            return
        gc.freeze()  # full collections would otherwise pause calls to look at all that is imported
        await listener.set_healthy(True)
        _log.info("serving", extra=addresses)
        while not stop.asked.is_set():
            await listener.set_healthy(engine.host.pool.working)
            access.refresh()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.asked.wait(), 0.25)
        await listener.set_healthy(False)
        await _drain(engine, routed, settings, stop)
        if not stop.now:
            engine.sessions.save_seconds = max(settings.shutdown_grace, _LEAST_SAVE_SECONDS)
    _log.info("stopped")


async def _open_listeners(
    stack: contextlib.AsyncExitStack,
    settings: Settings,
    engine: LocalService,
    sizes: Sizing,
    access: Access,
    service: Service,
    replica_secrets: list[bytes],
) -> tuple[Listener, dict[str, Address]]:
    """gRPC's listener, and the addresses of all. What is off is not even imported."""
    # Room for file transfers and health checks, and for refusals to carry their reason.
    most_calls = sizes.running + sizes.queued + 1024
    intake = Intake(lambda: len(engine.sessions))
    listener = await stack.enter_async_context(
        listen(
            settings,
            service,
            access,
            intake,
            most_calls=most_calls,
            most_connections=sizes.connections,
        )
    )
    addresses = {"address": listener.address}
    if address := settings.http_listen:
        from executor.server.http import app as http_app
        from executor.server.http import listener as http_listener

        app = http_app.make(
            service,
            access,
            address,
            sizes.connections,
            replica_secrets,
            lambda: bool(listener.healthy),
        )
        addresses["http_address"] = await stack.enter_async_context(
            http_listener.listen(address, app, access.https(), sizes.connections)
        )
    if address := settings.metrics_listen:
        from executor.server.telemetry import listener as metrics_listener
        from executor.server.telemetry import metrics

        measured = metrics.Metrics(engine, sizes)
        engine.calls.observers.append(measured.observe)
        addresses["metrics_address"] = await stack.enter_async_context(
            metrics_listener.listen(address, measured.render, lambda: bool(listener.healthy))
        )
    return listener, addresses


async def _drain(
    engine: LocalService, routed: router.Router | None, settings: Settings, stop: _Stop
) -> None:
    engine.makes_sandboxes, engine.serves_sessions = False, settings.drain_sessions
    engine.sessions.drain(serving=settings.drain_sessions)
    _log.info("stopping", extra={"grace_seconds": settings.shutdown_grace})
    deadline = time.monotonic() + settings.shutdown_grace

    def may_start(job: Job, in_session: bool) -> bool:
        """No call starts that might have to be killed, unless sessions were to be served on."""
        left = deadline - time.monotonic()
        early = settings.drain_sessions and in_session and left > settings.shutdown_grace / 2
        return early or seconds(job.limits.timeout) < left

    while not stop.now and time.monotonic() < deadline:
        engine.calls.drain(may_start)
        if not (
            engine.scheduler.admitted
            or any(settings.drain_sessions or each.busy for each in engine.sessions)
            or (routed and routed.peers.in_use)
        ):
            return
        await asyncio.sleep(0.05)
