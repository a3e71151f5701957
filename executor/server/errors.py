"""Gives a refusal its gRPC status, with the reason in a google.rpc.ErrorInfo."""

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

# How often each reason has been given, for the metrics.
refusals: collections.Counter[Reason] = collections.Counter()


async def abort(context: grpc.aio.ServicerContext[Any, Any], refusal: Refusal) -> NoReturn:
    refusals[refusal.reason] += 1
    code = CODES[refusal.reason]
    status = status_pb2.Status(code=code.value[0], message=refusal.message)
    reason = error_details_pb2.ErrorInfo(reason=refusal.reason.name, domain="executor.v1")
    status.details.add().Pack(reason)
    if refusal.reason in RETRY_MILLISECONDS:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(RETRY_MILLISECONDS[refusal.reason])
        status.details.add().Pack(retry)
    details = (("grpc-status-details-bin", status.SerializeToString()),)
    await context.abort(code, refusal.message, details)
