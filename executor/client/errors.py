"""What the clients raise. Whatever the code itself does is a `Result`, never one of these."""

from typing import cast

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status


class ExecutorError(Exception):
    """The request or the service was at fault."""

    reason = ""
    """The reason that the proto gives this error, if it has one."""
    retry_after = 0.0
    """Seconds that the server asked its caller to wait."""


class BadRequestError(ExecutorError, ValueError):
    """The request is invalid. The message names the field, and nothing ran."""

    reason = "BAD_REQUEST"


class AuthenticationError(ExecutorError):
    """The token is missing or wrong."""

    reason = "BAD_TOKEN"


class SessionNotFoundError(ExecutorError):
    """The session is unknown, closed, expired or lost."""

    reason = "SESSION_NOT_FOUND"


class RemoteFileNotFoundError(ExecutorError):
    """The session's workspace has no regular file at that path."""

    reason = "FILE_NOT_FOUND"


class WorkspaceFullError(ExecutorError):
    """The files do not fit into the workspace."""

    reason = "WORKSPACE_FULL"


class ServerBusyError(ExecutorError):
    """The server stayed full for as long as the client retried. Nothing ran."""

    reason = "SERVER_BUSY"


class NotServingError(ExecutorError):
    """The server was starting or stopping for as long as the client retried. Nothing ran."""

    reason = "NOT_SERVING"


class SandboxLostError(ExecutorError):
    """The service failed under running code. The code may have run."""

    reason = "SANDBOX_LOST"


class ConnectionFailedError(ExecutorError, ConnectionError):
    """The server could not be reached, or the connection broke. The code may have run."""


class ServerStartError(ExecutorError):
    """A private server did not start. The message holds what it said."""


_BY_REASON = {kind.reason: kind for kind in ExecutorError.__subclasses__() if kind.reason}
_NO_CONNECTION = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


def translate(failure: grpc.RpcError, address: str) -> ExecutorError:
    """Turn a gRPC error, sync or async, into the exception for its reason."""
    call = cast(grpc.Call, failure)
    info, hint = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    # A proxy or the transport can fail a call too, and gives no details.
    status = rpc_status.from_call(call)
    for detail in status.details if status else ():
        detail.Unpack(info)
        detail.Unpack(hint)
    if kind := _BY_REASON.get(info.reason):
        error = kind(call.details())
        error.retry_after = hint.retry_delay.ToTimedelta().total_seconds()
        return error
    if call.code() in _NO_CONNECTION:
        return ConnectionFailedError(
            f"no connection to the server at {address}. Check that it is running there, and that "
            f"both sides agree on TLS. gRPC says: {call.details()}"
        )
    return ExecutorError(f"{call.code().name} from {address}: {call.details()}")
