"""Sets this machine up to make sandboxes, or says why it cannot."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from executor.sandbox.errors import HostError
from executor.sandbox.meters.cgroups import Cgroups, NoCgroupError
from executor.sandbox.meters.meter import Allowance, Enforcer
from executor.sandbox.meters.watchdog import Watchdog
from executor.sandbox.pool import Pool
from executor.v1 import executor_pb2 as pb

from . import blueprint, bytecode, diagnosis
from .installation import Environment
from .users import Users

CGROUP_REMEDY = (
    "Give the server a cgroup of its own: `systemd-run --user --scope -p Delegate=yes executor"
    " serve` (as root, without --user), `Delegate=yes` in a systemd unit, or"
    " `--security-opt writable-cgroups=true` in Docker."
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Host:
    environment: Environment
    enforcer: Enforcer
    pool: Pool
    nsjail: Path
    own_proc: bool
    # Why the watchdog holds the limits, if it does.
    no_cgroup: str | None

    def explain(self, failure: Exception) -> HostError:
        return HostError(diagnosis.explain(str(failure), self.nsjail, own_proc=self.own_proc))


@contextlib.asynccontextmanager
async def prepare(
    environment: Environment,
    *,
    enforcement: Literal["auto", "cgroup", "watchdog"],
    total_memory_bytes: int,
    total_processes: int,
    usual: Allowance,
    nsjail: Path | None,
    configs: Path,
    own_proc: bool,
    templates: list[str],
    spares: int,
) -> AsyncIterator[Host]:
    """The pool is left for the caller to start."""
    enforcer: Enforcer
    no_cgroup = None
    try:
        if enforcement == "watchdog":
            raise NoCgroupError("--enforcement is watchdog")
        enforcer = Cgroups(total_memory_bytes, total_processes)
    except NoCgroupError as error:
        if enforcement == "cgroup":
            raise HostError(f"No cgroup can hold the limits: {error}. {CGROUP_REMEDY}") from None
        enforcer, no_cgroup = Watchdog(), str(error)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(asyncio.to_thread, enforcer.close)
        kind = pb.Enforcement.Name(enforcer.kind).removeprefix("ENFORCEMENT_").lower()
        if no_cgroup:
            details = {"enforcement": kind, "cause": no_cgroup, "remedy": CGROUP_REMEDY}
            _log.warning("limits are held by sampling, which a burst can outrun", extra=details)
        else:
            _log.info("limits are held by the kernel", extra={"enforcement": kind})
        users = Users()
        # Only now: on cgroup v2 the server had to be alone until it had made its tree.
        cache = stack.enter_context(bytecode.cache(environment))
        drawn = blueprint.draw(
            replace(environment, mounts=[*environment.mounts, *cache]),
            users,
            nsjail=nsjail,
            configs=configs,
            own_proc=own_proc,
            for_watchdog=no_cgroup is not None,
        )
        pool = Pool(drawn, enforcer, users, usual, started=templates, spares=spares)
        stack.push_async_callback(pool.close)
        yield Host(environment, enforcer, pool, drawn.nsjail, own_proc, no_cgroup)
