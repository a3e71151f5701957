"""A sandbox: private files, a meter, and an interpreter. It is never used twice."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable

from executor.guest.protocol import places
from executor.guest.protocol.frames import FrameError
from executor.guest.protocol.messages import Claim, Fork, Warm
from executor.sandbox.host.users import Users
from executor.sandbox.meters.meter import Allowance, Enforcer, Meter

from .errors import SandboxError
from .interpreter import Interpreter
from .jail import Jail
from .janitor import Janitor
from .workspace import Workspace

_IDLE_CORES = 0.1


class Sandbox:
    """Owns every process, descriptor and cgroup of one sandbox, and releases them in `close`."""

    interpreter: Interpreter
    workspace: Workspace
    meter: Meter

    def __init__(self, jail: Jail, allowance: Allowance, janitor: Janitor) -> None:
        self.jail, self.allowance, self._janitor = jail, allowance, janitor
        self._interpreters: set[Interpreter] = set()
        self._mounts: int | None = None
        self._cores: float | None = None  # in force; None until it is leased
        self.closed = False
        self.on_close: list[Callable[[], None]] = []
        # Run last first, once the processes are gone.
        self._remains: list[Callable[[], None]] = []

    async def start(self, enforcer: Enforcer, users: Users) -> None:
        try:
            self._uid = users.take()
            self._remains.append(functools.partial(users.give_back, self._uid))
            self.meter = enforcer.new_meter()
            self._remains.append(self.meter.remove)
            self.meter.allow(self.allowance)
            self.interpreter = await self._fork(generation=0)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise SandboxError(str(error)) from error
            raise

    def warm(self, with_pandas: bool) -> None:
        if self._cores is None and not self.closed:
            self.interpreter.tell(Warm(with_pandas))

    def lease(self, allowance: Allowance) -> None:
        """Fits a spare to the call or session that gets it."""
        self.allowance, self._cores = allowance, allowance.cpu_cores
        self.meter.allow(allowance)
        self.meter.watch(self.interpreter, self.workspace)

    async def add_interpreter(self) -> Interpreter:
        """A new one, in namespaces of its own, with this sandbox's files and limits."""
        added = await self._fork(self.interpreter.generation + 1)
        try:
            self.meter.watch(added, self.workspace)
        except OSError as error:
            self.dismiss(added)
            raise SandboxError(str(error)) from error
        return added

    async def replace_interpreter(self) -> None:
        successor = await self.add_interpreter()
        successor.tell(Claim(places.CALL_TAG))
        successor.on_output = self.interpreter.on_output
        self.dismiss(self.interpreter)
        self.interpreter = successor

    def dismiss(self, interpreter: Interpreter) -> None:
        if interpreter in self._interpreters:
            self._interpreters.remove(interpreter)
            self._janitor.add([interpreter.close()])

    def throttle(self) -> None:
        """Between a session's calls, its background processes get little CPU."""
        self._give_cores(min(self.allowance.cpu_cores, _IDLE_CORES))

    def unthrottle(self) -> None:
        self._give_cores(self.allowance.cpu_cores)

    def close(self) -> None:
        if self.closed:
            return
        burials = [interpreter.close() for interpreter in self._interpreters]
        self._interpreters.clear()
        # Dying takes CPU too, and the janitor waits for it.
        if self._cores is not None and self._cores < 1:
            with contextlib.suppress(OSError):
                self._give_cores(1)
        self.closed = True
        for action in self.on_close:
            action()
        self._janitor.add([*burials, *reversed(self._remains)])

    def _give_cores(self, cores: float) -> None:
        if cores != self._cores and not self.closed:
            self.meter.allow(dataclasses.replace(self.allowance, cpu_cores=cores))
            self._cores = cores

    async def _fork(self, generation: int) -> Interpreter:
        if self.closed:
            raise SandboxError("the sandbox has ended")
        forked, cgroups = None, []
        try:
            forked = Interpreter(generation)
            cgroups = self.meter.open_cgroups()
            passed = {f"cgroup{number}": cgroup for number, cgroup in enumerate(cgroups)}
            passed |= {} if self._mounts is None else {"mounts": self._mounts}
            order = Fork(self._uid, self.allowance.disk_bytes)
            handles = await forked.start(self.jail, order, passed)
        except BaseException as error:
            if forked:
                self._janitor.add([forked.close()])
            if isinstance(error, OSError | FrameError):
                raise SandboxError(str(error)) from error
            raise
        finally:
            for descriptor in cgroups:
                os.close(descriptor)
        self._interpreters.add(forked)
        if self._mounts is None:
            self.workspace, self._mounts = Workspace(handles[0]), handles[1]
            self._remains += [self.workspace.close, functools.partial(os.close, self._mounts)]
        else:
            self._janitor.add([functools.partial(os.close, handle) for handle in handles])
        if self.closed:
            self.dismiss(forked)
            raise SandboxError("the sandbox has ended")
        return forked
