"""A sandbox: private files, a meter, and a worker with its keeper. It is never used twice."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable

from executor.guest.protocol import wire
from executor.sandbox.host.users import Users
from executor.sandbox.meters.meter import Allowance, Enforcer, Meter

from .errors import SandboxError
from .interpreter import Worker
from .jail import Jail
from .janitor import Janitor
from .workspace import Workspace

_IDLE_CORES = 0.1


class Sandbox:
    """Owns every process, descriptor and cgroup of one sandbox, and releases them in `close`."""

    worker: Worker
    workspace: Workspace
    meter: Meter

    def __init__(self, jail: Jail, allowance: Allowance, janitor: Janitor) -> None:
        self.jail, self.allowance, self._janitor = jail, allowance, janitor
        self._workers: set[Worker] = set()
        self._mounts: int | None = None
        self._leased = self._resting = False
        self.closed = False
        # Run last first, once the processes are gone.
        self._remains: list[Callable[[], None]] = []

    async def start(self, enforcer: Enforcer, users: Users) -> None:
        try:
            self._uid = users.take()
            self._remains.append(functools.partial(users.give_back, self._uid))
            self.meter = enforcer.new_meter()
            self._remains.append(self.meter.remove)
            self.meter.allow(self.allowance)
            self.worker = await self._fork()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise SandboxError(str(error)) from error
            raise

    def warm(self, with_pandas: bool) -> None:
        if not (self._leased or self.closed):
            self.worker.send_now(wire.encode(wire.Kind.WARM, b"pandas" if with_pandas else b""))

    def lease(self, allowance: Allowance) -> None:
        """Fits a spare to the call or session that gets it."""
        self.allowance, self._leased = allowance, True
        self.meter.allow(allowance)
        self.meter.watch(self.worker, self.workspace)

    async def add_worker(self) -> Worker:
        """A new worker, in namespaces of its own, with this sandbox's files and limits."""
        worker = await self._fork()
        try:
            self.meter.watch(worker, self.workspace)
        except OSError as error:
            self.dismiss(worker)
            raise SandboxError(str(error)) from error
        return worker

    async def replace_worker(self) -> None:
        successor = await self.add_worker()
        self.dismiss(self.worker)
        self.worker = successor

    def dismiss(self, worker: Worker) -> None:
        if worker in self._workers:
            self._workers.remove(worker)
            self._janitor.add([worker.close()])

    def rest(self, resting: bool) -> None:
        """Between a session's calls, its background processes get little CPU."""
        if resting != self._resting and not self.closed:
            self._resting = resting
            cores = min(self.allowance.cpu_cores, _IDLE_CORES if resting else float("inf"))
            self.meter.allow(dataclasses.replace(self.allowance, cpu_cores=cores))

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        burials = [worker.close() for worker in self._workers]
        self._workers.clear()
        # Dying takes CPU too, and the janitor waits for it.
        if self._leased and (self._resting or self.allowance.cpu_cores < 1):
            with contextlib.suppress(OSError):
                self.meter.allow(dataclasses.replace(self.allowance, cpu_cores=1))
        self._janitor.add([*burials, *reversed(self._remains)])

    async def _fork(self) -> Worker:
        if self.closed:
            raise SandboxError("the sandbox has ended")
        worker, cgroups = Worker(), []
        try:
            cgroups = self.meter.open_cgroups()
            disk_bytes = self.allowance.disk_bytes
            handles = await worker.start(self.jail, self._uid, disk_bytes, cgroups, self._mounts)
        except BaseException as error:
            self._janitor.add([worker.close()])
            if isinstance(error, OSError | wire.FrameError):
                raise SandboxError(str(error)) from error
            raise
        finally:
            for descriptor in cgroups:
                os.close(descriptor)
        self._workers.add(worker)
        if self._mounts is None:
            self.workspace, self._mounts = Workspace(handles[0]), handles[1]
            self._remains += [self.workspace.close, functools.partial(os.close, self._mounts)]
        else:
            self._janitor.add([functools.partial(os.close, handle) for handle in handles])
        if self.closed:
            self.dismiss(worker)
            raise SandboxError("the sandbox has ended")
        return worker
