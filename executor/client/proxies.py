"""Tells a proxy's doing from the server's."""

import re
from collections.abc import Iterable
from typing import Any

import grpc

_HTTP_STATUS = re.compile(r"Received http2 header with status: (\d{3})")
# A page, and a reset of the request's unread rest. gRPC may report these in place of the status.
_REFUSED_UNREAD = re.compile(r"Data frame with END_STREAM.*RST_STREAM with error code 0\b")
_CUT_OFF = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL)


def name_in(metadata: Iterable[tuple[str, Any]] | None) -> str:
    """Proxies sign their responses, and the server does not."""
    return next((str(value) for key, value in metadata or () if key in ("server", "via")), "")


def http_status(call: grpc.Call) -> int | None:
    """The server answers in gRPC, so a plain HTTP status is always another's."""
    if found := _HTTP_STATUS.search(call.details() or ""):
        return int(found[1])
    return 413 if _REFUSED_UNREAD.search(call.details() or "") else None


def explain(call: grpc.Call, address: str) -> tuple[str, bool] | None:
    """If a proxy failed the call: what to tell, and whether it is as if the connection broke."""
    name = name_in(call.initial_metadata()) or name_in(call.trailing_metadata())
    status, broke = http_status(call), call.code() in _CUT_OFF
    if not (status or (name and broke)):
        return None
    if status == 413:
        remedy = "The request is too large for it: in nginx, set `client_max_body_size 0`."
    elif status in (502, 503):
        remedy = "It could not reach the server behind it, or lost it."
    elif status == 504 or not status:
        remedy = (
            "It lost the server, or its own timeout ran out: raise nginx's `grpc_read_timeout`,"
            " or Envoy's route `timeout`."
        )
    else:
        remedy = "It must pass gRPC on, and let this caller through."
    did = f"answered with HTTP {status}" if status else f"ended the call ({call.details()})"
    return f"a proxy{f' ({name})' if name else ''} at {address} {did}. {remedy}", broke
