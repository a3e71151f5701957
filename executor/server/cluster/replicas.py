"""Finds the replica that owns a session, and passes a call on to it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import grpc

from executor.engine.refusal import Reason, Refusal, no_session
from executor.sandbox.errors import HostError
from executor.server.errors import Relayed
from executor.server.settings import Settings
from executor.v1 import executor_pb2 as pb

from .peers import CONNECT_SECONDS, Peers
from .session_ids import SessionIds

_FORWARDED = "executor-forwarded"
_PASSED_ON = ("authorization", "traceparent")
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


def configure(settings: Settings) -> "Replicas | None":
    """None for a server that stands alone."""
    advertised, secret_file = settings.advertise, settings.replica_secret_file
    about_tls = settings.replica_ca or settings.replica_server_name
    if not (advertised or secret_file or about_tls):
        return None
    if not (advertised and secret_file):
        raise HostError("A replica needs both --advertise and --replica-secret-file.")
    if settings.listen.startswith("unix:"):
        raise HostError("With --advertise, --listen must be HOST:PORT: replicas talk over TCP.")
    if about_tls and not settings.tls_cert:
        raise HostError("--replica-ca and --replica-server-name need --tls-cert.")
    return Replicas(SessionIds(advertised, secret_file), Peers(settings))


class Replicas:
    def __init__(self, ids: SessionIds, peers: Peers) -> None:
        self.ids, self.peers = ids, peers

    def owner(self, session_id: str, headers: Mapping[str, Any]) -> "Owner | None":
        """None when this replica is to answer. A call is forwarded at most once."""
        address = None if _FORWARDED in headers else self.ids.other_owner(session_id)
        if address is None:
            return None
        given = ((name, headers.get(name, "")) for name in _PASSED_ON)
        # HTTP allows characters that gRPC does not.
        metadata = [(name, text) for name, text in given if text.isascii() and text.isprintable()]
        return Owner(self.peers, address, session_id, [*metadata, (_FORWARDED, "1")])


class Owner:
    """Another replica, called in the name of one caller, about one session."""

    def __init__(
        self, peers: Peers, address: str, session_id: str, metadata: list[tuple[str, str]]
    ) -> None:
        self._peers, self._address = peers, address
        self._session_id, self._metadata = session_id, metadata

    @contextlib.asynccontextmanager
    async def call(self, method: str, request: object, timeout: float | None) -> AsyncIterator[Any]:
        """The call, to await or to iterate. It is cancelled on the way out."""
        async with self._peers.connect(self._address) as stub:
            start = getattr(stub, method)
            if isinstance(request, AsyncIterator):
                call = start(metadata=self._metadata, timeout=timeout)
                writing = asyncio.create_task(_write_all(call, request))
                # Left to itself, grpc.aio lets a write that fails replace the owner's status.
                call.add_done_callback(lambda _: writing.cancel())
            else:
                call = start(request, metadata=self._metadata, timeout=timeout)
            try:
                yield call
            except grpc.aio.AioRpcError as error:
                failure = Relayed(error)
                if failure.status.details or failure.code not in _BROKEN:
                    raise failure from None
                raise await self._explain_break(method, failure, stub) from None
            finally:
                call.cancel()

    async def _explain_break(self, method: str, failure: Relayed, stub: Any) -> Exception:
        """A caller repeats a broken call, and would take SESSION_NOT_FOUND for "it never ran"."""
        if await self._has_session(stub):
            # A broken connection like any other, which has no reason.
            failure.status.code = grpc.StatusCode.UNAVAILABLE.value[0]
            failure.status.message = "the connection to the session's replica broke"
            return failure
        if method.startswith("Execute"):
            return Refusal(Reason.SANDBOX_LOST, "the session's replica was lost in this call")
        return no_session()

    async def _has_session(self, stub: Any) -> bool:
        request = pb.GetSessionRequest(session_id=self._session_id)
        for _ in range(2):  # the first try may still go down the broken connection
            try:
                await stub.GetSession(request, metadata=self._metadata, timeout=CONNECT_SECONDS)
                return True
            except grpc.aio.AioRpcError as error:
                if error.code() not in _BROKEN:
                    return error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
            await asyncio.sleep(0.1)
        return False


async def _write_all(call: Any, messages: AsyncIterator[object]) -> None:
    # Whoever awaits the call hears why it ended.
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        async for message in messages:
            await call.write(message)
        await call.done_writing()
