"""Tells the errors of a reverse proxy from those of the server."""

import re
from collections.abc import Iterable
from typing import Any

import grpc

_HTTP_STATUS = re.compile(r"Received http2 header with status: (\d{3})")
# A proxy that refuses a body sends an error page and resets the stream. gRPC may report only that.
_REFUSED_UNREAD = re.compile(r"Data frame with END_STREAM.*RST_STREAM with error code 0\b")
_CUT_OFF = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL)


def proxy_name(metadata: Iterable[tuple[str, Any]] | None) -> str:
    """Proxies name themselves in a response's headers, and the server does not."""
    return next((str(value) for key, value in metadata or () if key in ("server", "via")), "")


def http_status(call: grpc.Call) -> int | None:
    """The server answers in gRPC, so a plain HTTP status always comes from a proxy."""
    if found := _HTTP_STATUS.search(call.details() or ""):
        return int(found[1])
    return 413 if _REFUSED_UNREAD.search(call.details() or "") else None


def explain(call: grpc.Call, address: str) -> tuple[str, bool] | None:
    """If a proxy failed the call: the message, and whether to treat it as a broken connection."""
    name = proxy_name(call.initial_metadata()) or proxy_name(call.trailing_metadata())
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
