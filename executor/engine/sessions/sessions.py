"""The sessions of this server."""

import asyncio
import functools
import secrets
from collections.abc import Callable, Iterator

from executor.api.reasons import Reason
from executor.engine import limits
from executor.engine.refusal import Refusal, no_session
from executor.engine.run import job
from executor.engine.scheduler import Scheduler
from executor.sandbox import templates
from executor.v1 import executor_pb2 as pb

from . import listing
from .replays import Kept, Replays
from .session import Session


class Sessions:
    def __init__(
        self,
        scheduler: Scheduler,
        policy: limits.LimitPolicy,
        *,
        idle_seconds: float,
        most_idle_seconds: float,
    ) -> None:
        self._scheduler, self._policy = scheduler, policy
        self._idle_seconds, self._most_idle_seconds = idle_seconds, most_idle_seconds
        self._sessions: dict[str, Session] = {}
        self._kept = Kept()
        self._closed = False
        # Replicas put their address into an id.
        self.new_id: Callable[[], str] = functools.partial(secrets.token_hex, 24)

    def __len__(self) -> int:
        return len(self._sessions)

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._sessions.values()))

    async def descriptions(self, tenant: str) -> list[pb.Session]:
        """Of all of the tenant's sessions. It restarts no idle clock."""
        return [each.description for each in self if each.tenant == tenant and each.goes_on]

    async def find(self, session_id: str, tenant: str) -> Session:
        session = self._sessions.get(session_id)
        if session is None or session.tenant != tenant or not session.goes_on:
            raise no_session()
        return session

    async def create(self, request: pb.CreateSessionRequest, tenant: str) -> Session:
        allowed = self._policy.within(self._scheduler.quotas.of(tenant)).for_sandbox(request.limits)
        env = limits.thread_variables(allowed) | job.check_env(request.env)
        idle = limits.check_duration("idle_timeout", request.idle_timeout, self._most_idle_seconds)
        listing.check_labels(request.labels)
        # What a session will import is unknown, and it pays for only one fork.
        sandbox = await self._scheduler.take_lasting_sandbox(tenant, templates.FULL, allowed)
        if self._closed:
            sandbox.close()
            raise Refusal(Reason.NOT_SERVING, "the server is stopping")
        description = pb.Session(id=self.new_id(), limits=allowed, labels=request.labels)
        description.created_at.GetCurrentTime()
        session = self._sessions[description.id] = Session(
            description,
            tenant=tenant,
            env=env,
            idle_seconds=idle or self._idle_seconds,
            replays=Replays(self._kept),
            on_end=lambda ended: self._sessions.__delitem__(ended.id),
        )
        session.rollback = request.rollback or not request.HasField("rollback")
        session.move_into(sandbox)
        return session

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(session.close() for session in self))
