"""Admits calls, and knows those in progress."""

from collections.abc import Callable

from executor.api.reasons import Reason
from executor.engine.doors.passage import Passage
from executor.engine.refusal import Refusal
from executor.engine.scheduler import Scheduler
from executor.engine.service import Caller
from executor.sandbox.tasks import spawn

from .call import Call, Observer, Phase
from .job import Job
from .place import Place


class Calls:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._calls: set[Call] = set()
        self.observers: list[Observer] = []
        # Set while the server drains.
        self._may_start: Callable[[Job, bool], bool] = lambda job, in_session: True

    def start(
        self,
        job: Job,
        place: Place,
        caller: Caller,
        *,
        streamed: bool,
        passage: Passage | None = None,
    ) -> Call:
        """Each runs in a task of its own, so that no caller's leaving can cut it off midway."""
        if not self._may_start(job, place.goes_on):
            raise Refusal(Reason.NOT_SERVING, "the server is stopping")
        ticket = self._scheduler.admit(caller, job.size)
        call = Call(job, place, caller, ticket, streamed=streamed, passage=passage)
        try:
            place.enter(call)
        except Refusal:
            ticket.release()
            raise
        call.attend(caller)
        self._calls.add(call)
        spawn(call.live(self.observers, self._calls.remove))
        return call

    def drain(self, may_start: Callable[[Job, bool], bool]) -> None:
        """Turns away the calls that wait, and those to come, unless they may still start."""
        self._may_start = may_start
        for call in self._calls:
            if call.phase is Phase.QUEUED and not may_start(call.job, call.place.goes_on):
                call.shut_down()

    async def shut_down(self) -> None:
        for call in self._calls:
            call.shut_down()
        for call in list(self._calls):
            await call.answered.wait()
