"""Who may call, and the listeners on which the server refuses to start."""

import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc

from executor.access.tokens import Tokens
from executor.api.reasons import Reason
from executor.engine.refusal import Refusal
from executor.engine.service import Caller
from executor.sandbox.errors import HostError
from executor.sandbox.host.installation import Environment
from executor.sandbox.host.setup import CGROUP_REMEDY

from .settings import Settings

_TRACEPARENT = re.compile("[0-9a-f]{2}-([0-9a-f]{32})-")


def load_tokens(settings: Settings) -> Tokens:
    try:
        return Tokens.load(os.environ.get("EXECUTOR_TOKENS", ""), settings.tokens_file)
    except ValueError as error:
        raise HostError(f"Cannot load the tokens: {error}.") from None


def load_https(settings: Settings) -> ssl.SSLContext | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise HostError("TLS needs both --tls-cert and --tls-key.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        files = ", ".join(str(file) for file in (cert, key, client_ca) if file)
        raise HostError(f"Cannot use {files} for TLS (PEM, with no password): {error}") from None
    return context


def load_tls(settings: Settings) -> grpc.ServerCredentials | None:
    if not load_https(settings):  # which names a fault, where gRPC would only fail to listen
        return None
    return grpc.ssl_server_credentials(
        [(_read(settings.tls_key) or b"", _read(settings.tls_cert) or b"")],
        root_certificates=_read(settings.tls_client_ca),
        require_client_auth=settings.tls_client_ca is not None,
    )


def load_peer_tls(settings: Settings) -> grpc.ChannelCredentials | None:
    """Replicas are set up alike. With mutual TLS each shows the others its own certificate."""
    if not load_https(settings):
        return None
    identity = (settings.tls_key, settings.tls_cert) if settings.tls_client_ca else ()
    return grpc.ssl_channel_credentials(*map(_read, (settings.replica_ca, *identity)))


def _read(file: Path | None) -> bytes | None:
    try:
        return file.read_bytes() if file else None
    except OSError as error:
        raise HostError(f"Cannot read {file}: {error.strerror}.") from None


def check_exposure(settings: Settings, tokens: Tokens, no_cgroup: str | None) -> None:
    for address in (settings.listen, settings.http_listen):
        if address is None or address.is_loopback:
            continue
        if not (tokens or settings.tls_client_ca or settings.allow_unauthenticated):
            raise HostError(
                f"Anyone who reaches {address} could run code here. Give --tokens-file,"
                " EXECUTOR_TOKENS or --tls-client-ca, or accept that with --allow-unauthenticated."
            )
        if no_cgroup and not settings.allow_watchdog_beyond_loopback:
            raise HostError(
                f"Only the watchdog would hold the limits ({no_cgroup}), and {address} is beyond"
                f" loopback. {CGROUP_REMEDY} Or accept that with --allow-watchdog-beyond-loopback."
            )


def check_secrets(settings: Settings, environment: Environment) -> None:
    for file in (settings.tokens_file, settings.tls_key, settings.replica_secret_file):
        if file and environment.shows(file):
            raise HostError(f"{file} lies in a folder that the code can read. Move it elsewhere.")


def authenticate(context: "grpc.aio.ServicerContext[Any, Any]", tokens: Tokens) -> Caller:
    headers: dict[str, Any] = dict(context.invocation_metadata() or ())
    tenant = tokens.owner(headers.get("authorization")) if tokens else ""
    if tenant is None:
        raise Refusal(Reason.BAD_TOKEN, "send a valid token as `authorization: Bearer TOKEN`")
    return caller_of(tenant, headers, context.peer())


def caller_of(tenant: str, headers: Mapping[str, Any], connection: str) -> Caller:
    trace = _TRACEPARENT.match(headers.get("traceparent", ""))
    return Caller(tenant, trace[1] if trace else "", connection, headers=headers)
