"""Divides memory and CPU between the sandboxes in use, by what each really takes.

Few sandboxes come near their limits, so the limits add up to more than there is. Left to the
kernel, running out would cost whoever is largest. So each sandbox is capped at what it holds plus
the room that is left for its tenant, and only code that grows can meet a cap.
"""

import asyncio
import collections
import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from executor.sandbox.meters.meter import Enforcer
from executor.sandbox.sandbox import Sandbox
from executor.v1 import executor_pb2 as pb

_PERIOD_SECONDS, _SHORTEST_SECONDS = 0.25, 0.01
_GROWTH_BYTES_A_SECOND = 2 << 30  # on one core
# With no room left a sandbox still gets this, so that it can run code that frees memory.
_SLACK_BYTES = 8 << 20
_IDLE_EACH_ROUND = 64
_LOG_SECONDS, _SPINNING_SECONDS = 60, 3
# Of the machine, for all that idle sessions run in the background.
_IDLE_PART = 0.25
SERVER, QUOTA = "the server ran out of memory", "the tenant's memory quota ran out"
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Held:
    tenant: str
    sandbox: Sandbox
    memory_bytes: int = 0
    cpu_ns: int = 0
    computed_at: float = -math.inf
    kills: int | None = None  # since it went idle


@dataclass
class Usage:
    """What one shard's sandboxes take, or those of several."""

    memory_by_tenant: collections.Counter[str] = field(default_factory=collections.Counter)
    awake_by_tenant: collections.Counter[str] = field(default_factory=collections.Counter)
    spinning: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.memory_by_tenant + other.memory_by_tenant,
            self.awake_by_tenant + other.awake_by_tenant,
            self.spinning + other.spinning,
        )


class Patrol:
    def __init__(
        self, enforcer: Enforcer, total_bytes: int, cores: float, quota: Callable[[str], int | None]
    ) -> None:
        self._enforcer, self._total, self._cores, self._quota = enforcer, total_bytes, cores, quota
        # Below the kernel's bound by what several sandboxes can take between two rounds.
        self._ceiling = total_bytes - min(total_bytes // 16, math.ceil(cores) * 64 << 20)
        self._awake: set[_Held] = set()
        self._idle: collections.OrderedDict[_Held, None] = collections.OrderedDict()
        self._spinning: set[_Held] = set()  # idle, with something computing in the background
        self._timer: asyncio.TimerHandle | None = None
        self._used = self._most_held = 0
        self._held_when_short: dict[str, int] = {}  # by tenant, the least since it had room
        self._last_full_round = self._logged_at = time.monotonic()
        self.memory_by_tenant = collections.Counter[str]()
        self.cpu_ns_by_tenant = collections.Counter[str]()
        self.idle_kills = collections.Counter[str]()
        self.elsewhere = Usage()  # in the other shards
        # With several tenants, the one that holds most leaves some for the others.
        self.has_tenants = False
        # Told the tenant that holds most, while memory is short.
        self.on_shortage: list[Callable[[str], None]] = []

    @property
    def usage(self) -> Usage:
        awake = collections.Counter(held.tenant for held in self._awake)
        return Usage(+self.memory_by_tenant, awake, len(self._spinning))

    @property
    def period(self) -> float:
        """One sandbox is held exactly by its cap. Several could each take all of the room."""
        awake = len(self._awake) + self.elsewhere.awake_by_tenant.total()
        if awake < 2 or not self._awake:
            return _PERIOD_SECONDS
        room = min(self.room(tenant)[0] for tenant in {held.tenant for held in self._awake})
        growth = min(awake, self._cores) * _GROWTH_BYTES_A_SECOND
        return min(max(room / growth, _SHORTEST_SECONDS), _PERIOD_SECONDS)

    def watch(self, tenant: str, sandbox: Sandbox) -> None:
        """Until it is closed."""
        held = _Held(tenant, sandbox)
        sandbox.on_throttle = lambda: self._place(held)
        sandbox.on_close.append(lambda: self._forget(held))
        self._place(held)

    def room(self, tenant: str) -> tuple[int, str]:
        """The bytes by which its sandboxes can grow together, and what bounds them."""
        held = self.memory_by_tenant[tenant] + self.elsewhere.memory_by_tenant[tenant]
        quota = self._quota(tenant)
        reserve = self._total // 8 * held // max(self._most_held, held, 1) * self.has_tenants
        room = self._ceiling - reserve - self._used
        return (quota - held, QUOTA) if quota and quota - held < room else (room, SERVER)

    def measure(self, tenant: str) -> None:
        """Brings `room` up to date, where it is small enough for that to matter."""
        self._weigh_all()
        if self._quota(tenant) or self._used > self._total // 2:
            for held in self._awake:
                self._weigh(held)

    def give_slack(self, tenant: str, sandbox: Sandbox) -> str:
        """To a session, before a call. Returns what has run out, if the call must not run.

        The slack of many calls would add up to what is kept for others. The tenant's largest
        session can free most, so it is the last to go without, and is never refused.
        """
        if self.room(tenant)[0] >= _SLACK_BYTES:
            self._held_when_short.pop(tenant, None)
            return ""
        with contextlib.suppress(OSError):  # the last figures stand
            self.measure(tenant)
        now, (room, cause) = self._memory_everywhere()[tenant], self.room(tenant)
        then = self._held_when_short[tenant] = min(self._held_when_short.get(tenant, now), now)
        taken = min(now - then, -room)  # what others have taken since is not its doing
        kept = self._total // 8 if self.has_tenants else self._total - self._ceiling
        left = max(kept // 4, 2 * _SLACK_BYTES) - taken
        own = {each.sandbox: each for each in (*self._awake, *self._idle) if each.tenant == tenant}
        if not (held := own.get(sandbox)):  # it has just been closed
            return ""
        if left < 0 and any(each.memory_bytes > held.memory_bytes for each in own.values()):
            return cause
        if left > -2 * _SLACK_BYTES:
            with contextlib.suppress(OSError):
                sandbox.cap_memory(held.memory_bytes + max(room, _SLACK_BYTES), cause)
        return ""

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _place(self, held: _Held) -> None:
        if held.sandbox.throttled:
            self._awake.discard(held)
            self._idle[held] = None
            self._idle.move_to_end(held, last=False)
        else:
            self._awake.add(held)
            self._idle.pop(held, None)
            self._spinning.discard(held)
            held.kills = None
            self._cap(held)
        if self._timer is None:
            self._plan()

    def _forget(self, held: _Held) -> None:
        self._awake.discard(held)
        self._spinning.discard(held)
        self._idle.pop(held, None)
        self._count(held, 0)
        with contextlib.suppress(OSError):
            self._charge_cpu(held)

    def _plan(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self.period, self._make_round)

    def _make_round(self) -> None:
        full = time.monotonic() - self._last_full_round >= _PERIOD_SECONDS * 0.9
        idle = [self._next_idle() for _ in range(min(len(self._idle), _IDLE_EACH_ROUND) * full)]
        try:
            with contextlib.suppress(OSError):  # such as no descriptor left: the caps stand
                for held in (*self._awake, *idle):
                    self._weigh(held)
                self._weigh_all()
                self._most_held = max(self._memory_everywhere().values(), default=0)
                for held in (*self._awake, *idle):
                    self._cap(held)
                if full:
                    self._last_full_round = time.monotonic()
                    self._share_cpu(idle)
                    self._relieve(idle)
                    self._log_usage()
        finally:
            self._timer = None
            if self._awake or self._idle:
                self._plan()

    def _log_usage(self) -> None:
        if time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            for tenant, size in (+self.memory_by_tenant).items():
                cpu = self.cpu_ns_by_tenant[tenant] / 1e9
                _log.info(
                    "usage", extra={"caller": tenant, "cpu_seconds": cpu, "memory_bytes": size}
                )

    def _next_idle(self) -> _Held:
        self._idle.move_to_end(held := next(iter(self._idle)))
        return held

    def _memory_everywhere(self) -> collections.Counter[str]:
        return self.memory_by_tenant + self.elsewhere.memory_by_tenant

    def _weigh_all(self) -> None:
        self._used = self._enforcer.memory_bytes(exact_above=self._total // 4)
        if self._enforcer.kind == pb.ENFORCEMENT_WATCHDOG:  # which sees only its own shard
            self._used += self.elsewhere.memory_by_tenant.total()

    def _weigh(self, held: _Held) -> None:
        self._count(held, held.sandbox.meter.recent_memory_bytes())

    def _count(self, held: _Held, memory_bytes: int) -> None:
        self.memory_by_tenant[held.tenant] += memory_bytes - held.memory_bytes
        held.memory_bytes = memory_bytes

    def _cap(self, held: _Held) -> None:
        room, cause = self.room(held.tenant)
        cap = held.memory_bytes + max(room, _SLACK_BYTES)
        if room < _SLACK_BYTES:
            cap = min(cap, held.sandbox.cap_bytes or cap)
        # It may have grown since it was weighed, and the kernel then refuses.
        with contextlib.suppress(OSError):
            held.sandbox.cap_memory(cap, cause)

    def _share_cpu(self, idle: list[_Held]) -> None:
        """Each tenant weighs the same, and a new call as much as a whole tenant until now."""
        counts = self.usage.awake_by_tenant + self.elsewhere.awake_by_tenant
        for held in self._awake:
            held.sandbox.set_weight(1 / counts[held.tenant])
            self._charge_cpu(held)
        for held in idle:
            computes = self._charge_cpu(held)
            if computes:
                held.computed_at = self._last_full_round
            # One that is being held back stands still for a while.
            spins = self._last_full_round - held.computed_at < _SPINNING_SECONDS
            (self._spinning.add if spins else self._spinning.discard)(held)
            if computes or held.kills is None:
                self._note_kills(held)
        spinning = len(self._spinning) + self.elsewhere.spinning
        for held in self._spinning.intersection(idle):
            held.sandbox.throttle(self._cores * _IDLE_PART / spinning)

    def _charge_cpu(self, held: _Held) -> bool:
        earlier, held.cpu_ns = held.cpu_ns, held.sandbox.meter.recent_cpu_ns()
        self.cpu_ns_by_tenant[held.tenant] += held.cpu_ns - earlier
        return held.cpu_ns > earlier

    def _note_kills(self, held: _Held) -> None:
        """Those in a call are logged with it."""
        earlier, held.kills = held.kills, held.sandbox.memory_kills()
        if earlier is not None and held.kills > earlier:
            self.idle_kills[held.tenant] += held.kills - earlier
            cause = held.sandbox.shortage or "its memory limit"
            _log.info("killed in an idle session", extra={"caller": held.tenant, "cause": cause})

    def _relieve(self, idle: list[_Held]) -> None:
        """Checkpoints are the first to go, then idle sessions move to the store."""
        for held in (*self._awake, *idle):
            short = self.room(held.tenant)[0] < held.sandbox.checkpoint_bytes
            held.sandbox.allow_checkpoints(not short)
        if self._used > self._total * 3 // 4:
            for tenant, _ in self._memory_everywhere().most_common(1):
                for action in self.on_shortage:
                    action(tenant)
