"""What the API does, apart from how it is reached."""

import asyncio
import collections
import functools
import importlib.metadata
import secrets
from collections.abc import Callable

from executor.engine.report import response
from executor.engine.report.changes import Changes
from executor.engine.run import job
from executor.engine.run.call import Call, Caller
from executor.engine.run.execution import Execution
from executor.engine.sessions.session import Session
from executor.sandbox import templates
from executor.sandbox.errors import SandboxError
from executor.sandbox.host.setup import Host
from executor.sandbox.sandbox import Sandbox
from executor.v1 import executor_pb2 as pb

from . import limits
from .refusal import Reason, Refusal, no_session
from .scheduler import Admission

# Of responses that are kept in case a call is repeated. Past it the oldest lose their bulk.
_MOST_KEPT_BYTES = 256 << 20
_SMALL_RESPONSE_BYTES = 64 << 10


class Engine:
    def __init__(
        self,
        host: Host,
        policy: limits.LimitPolicy,
        admission: Admission,
        *,
        most_sessions: int,
        idle_seconds: float,
        most_idle_seconds: float,
    ) -> None:
        self.host, self.admission, self._policy = host, admission, policy
        self._most_sessions = most_sessions
        self._idle_seconds, self._most_idle_seconds = idle_seconds, most_idle_seconds
        self.sessions: dict[str, Session] = {}
        self._sessions_starting = 0
        self._calls: set[Call] = set()
        self._kept: collections.OrderedDict[str, tuple[Call, int]] = collections.OrderedDict()
        self._kept_bytes = 0
        self._bash_version = ""
        self.makes_sandboxes = self.serves_sessions = False
        # Each is told of every execution that reached a sandbox. One that was lost has no status.
        self.observers: list[Callable[[pb.ExecuteResponse, Caller], None]] = []
        # Replicas put their address into an id.
        self.new_session_id: Callable[[], str] = functools.partial(secrets.token_hex, 24)

    async def start(self) -> None:
        """Returns once a sandbox has really run code. Raises SandboxError if none can."""
        await self.host.pool.start()
        request = pb.ExecuteRequest(code='printf %s "${BASH_VERSION%%(*}"', language="bash")
        try:
            answer = await self._submit_alone(request, None, streamed=False).wait()
        except Refusal as refusal:
            raise SandboxError(refusal.message) from None
        if answer.status != pb.STATUS_OK or not answer.stdout:
            raise SandboxError(f"the first execution failed: {answer.code_output}")
        self._bash_version = answer.stdout
        self.makes_sandboxes = self.serves_sessions = True

    async def close(self) -> None:
        """Running calls are answered with SANDBOX_LOST, and queued ones with NOT_SERVING."""
        self.makes_sandboxes = self.serves_sessions = False
        tasks = [call.task for call in self._calls]
        for call in self._calls:
            call.shut_down()
        closings = [session.close() for session in self.sessions.values()]
        await asyncio.gather(*closings, *tasks, return_exceptions=True)

    def submit(self, request: pb.ExecuteRequest, caller: Caller, *, streamed: bool = False) -> Call:
        """Checks and queues a request. The caller must go on to `wait` or `stream` at once."""
        if not request.session_id:
            self._check_serving(self.makes_sandboxes)
            return self._submit_alone(request, caller, streamed=streamed)
        session = self.session(request.session_id, caller.name)
        if request.request_id and (call := session.find(request.request_id)):
            return call
        self._check_serving(self.serves_sessions)
        allowed = self._policy.for_call(request.limits, session.limits)
        checked = job.check(request, allowed, session.env)
        session.check_room()
        call = self._admit(Execution(checked, in_session=True, streamed=streamed), request)
        session.submit(call, self.admission)
        self._track(call, caller)
        if call.request_id:
            call.task.add_done_callback(lambda _: self._keep(session, call))
        return call

    def session(self, session_id: str, owner: str) -> Session:
        session = self.sessions.get(session_id)
        if session is None or session.owner != owner or not session.check_template():
            raise no_session()
        return session

    async def create_session(self, request: pb.CreateSessionRequest, owner: str) -> Session:
        self._check_serving(self.makes_sandboxes)
        allowed = self._policy.for_sandbox(request.limits)
        env = limits.thread_variables(allowed) | job.check_env(request.env)
        idle = limits.check_duration("idle_timeout", request.idle_timeout, self._most_idle_seconds)
        if len(self.sessions) + self._sessions_starting >= self._most_sessions:
            raise Refusal(Reason.SERVER_BUSY, f"the server has its {self._most_sessions} sessions")
        self.admission.check_memory()
        self._sessions_starting += 1
        try:
            # What a session will import is unknown, and it pays for only one fork.
            sandbox = await self._take(templates.FULL, allowed, patient=False)
        finally:
            self._sessions_starting -= 1
        if not self.makes_sandboxes:
            sandbox.close()
            self._check_serving(False)
        description = pb.Session(id=self.new_session_id(), limits=allowed)
        description.created_at.GetCurrentTime()
        session = self.sessions[description.id] = Session(
            description,
            sandbox,
            owner=owner,
            env=env,
            idle_seconds=idle or self._idle_seconds,
            on_close=self._forget,
        )
        return session

    async def info(self) -> pb.GetServerInfoResponse:
        return await asyncio.to_thread(lambda: self._info)

    @functools.cached_property
    def _info(self) -> pb.GetServerInfoResponse:
        self._check_serving(bool(self._bash_version))
        return pb.GetServerInfoResponse(
            version=importlib.metadata.version("nsjail-executor"),
            languages={"python": self.host.environment.version, "bash": self._bash_version},
            packages=self.host.environment.packages(),
            default_limits=self._policy.default,
            max_limits=self._policy.most,
            enforcement=self.host.enforcer.kind,
        )

    def _submit_alone(
        self, request: pb.ExecuteRequest, caller: Caller | None, *, streamed: bool
    ) -> Call:
        allowed = self._policy.for_sandbox(request.limits)
        checked = job.check(request, allowed, limits.thread_variables(allowed))
        self.admission.check_memory()
        execution = Execution(checked, in_session=False, streamed=streamed)
        call = self._admit(execution, request)
        python, cell = not checked.runner.startswith(b"bash"), checked.runner == b"cell"
        template = templates.guess(request.code, python=python, cell=cell)
        call.start(self._run_alone(call, execution, template))
        self._track(call, caller)
        return call

    async def _run_alone(self, call: Call, execution: Execution, template: str) -> None:
        async with self.admission:
            sandbox = await self._take(template, execution.job.limits, patient=True)
            call.has_turn = True
            try:
                await execution.run(sandbox, Changes(sandbox.workspace), None)
            finally:
                self.host.pool.discard(sandbox)

    async def _take(self, template: str, allowed: pb.Limits, *, patient: bool) -> Sandbox:
        try:
            return await self.host.pool.take(template, limits.allowance(allowed), patient=patient)
        except SandboxError as error:
            raise Refusal(Reason.NOT_SERVING, f"cannot make a sandbox: {error}"[:1000]) from None

    def _admit(self, execution: Execution, request: pb.ExecuteRequest) -> Call:
        call = Call(execution, request.request_id)
        self.admission.enter(call.size)
        return call

    def _track(self, call: Call, caller: Caller | None) -> None:
        def release(_: object) -> None:
            self._calls.remove(call)
            self.admission.leave(call.size)
            if caller and call.has_turn:
                for observer in self.observers:  # after the answer, and before any later request
                    asyncio.get_running_loop().call_soon(observer, call.response, caller)

        self._calls.add(call)
        call.task.add_done_callback(release)

    def _keep(self, session: Session, call: Call) -> None:
        if call is not session.last_call:
            return
        self._kept_bytes -= self._kept.pop(session.id, (call, 0))[1]
        size = call.response.ByteSize()
        if size > _SMALL_RESPONSE_BYTES and session.id in self.sessions:
            self._kept[session.id] = call, size
            self._kept_bytes += size
        while self._kept_bytes > _MOST_KEPT_BYTES:
            oldest, size = self._kept.popitem(last=False)[1]
            oldest.response = response.slim(oldest.response)
            self._kept_bytes -= size

    def _forget(self, session: Session) -> None:
        self.sessions.pop(session.id, None)
        self._kept_bytes -= self._kept.pop(session.id, (None, 0))[1]

    @staticmethod
    def _check_serving(serving: bool) -> None:
        if not serving:
            raise Refusal(Reason.NOT_SERVING, "the server is starting or stopping")
