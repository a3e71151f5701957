"""Gives a failed call its google.rpc.Status, with the reason in an ErrorInfo."""

import collections
from typing import Any, NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2

from executor.engine.refusal import Reason, Refusal

CODES = {
    Reason.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.BAD_TOKEN: grpc.StatusCode.UNAUTHENTICATED,
    Reason.SESSION_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.FILE_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.WORKSPACE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.SERVER_BUSY: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.NOT_SERVING: grpc.StatusCode.UNAVAILABLE,
    Reason.SANDBOX_LOST: grpc.StatusCode.ABORTED,
}
RETRY_MILLISECONDS = {Reason.SERVER_BUSY: 250, Reason.NOT_SERVING: 250}
_STATUS_KEY = "grpc-status-details-bin"
_BY_NUMBER = {code.value[0]: code for code in grpc.StatusCode}

# How often each reason has been given, for the metrics.
refusals: collections.Counter[Reason] = collections.Counter()


class Relayed(Exception):
    """How a call to another replica failed. It is passed on as it is, and counted over there."""

    def __init__(self, error: grpc.aio.AioRpcError) -> None:
        self.code = error.code()
        self.status = status_pb2.Status(code=self.code.value[0], message=error.details())
        self.status.MergeFromString(dict(error.trailing_metadata() or ()).get(_STATUS_KEY, b""))


def status_of(error: Refusal | Relayed) -> status_pb2.Status:
    if isinstance(error, Relayed):
        return error.status
    refusals[error.reason] += 1
    status = status_pb2.Status(code=CODES[error.reason].value[0], message=error.message)
    reason = error_details_pb2.ErrorInfo(reason=error.reason.name, domain="executor.v1")
    status.details.add().Pack(reason)
    if error.reason in RETRY_MILLISECONDS:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(RETRY_MILLISECONDS[error.reason])
        status.details.add().Pack(retry)
    return status


def details_of(status: status_pb2.Status) -> tuple[str, int]:
    """The reason, and the milliseconds to wait before a retry. Either may be empty."""
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    for detail in status.details:
        detail.Unpack(info)
        detail.Unpack(retry)
    return info.reason, retry.retry_delay.ToMilliseconds()


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: Refusal | Relayed) -> NoReturn:
    status = status_of(error)
    details = ((_STATUS_KEY, status.SerializeToString()),)
    await context.abort(_BY_NUMBER[status.code], status.message, details)
