"""Where a server is, and how to prove each side to the other."""

import os
from dataclasses import dataclass
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from executor.access.address import is_loopback
from executor.client.files.file import LocalPath
from executor.client.request import MAX_MESSAGE_BYTES

DEFAULT_ADDRESS = "127.0.0.1:50051"
# For calls that run no code and move no file. Executions are bounded by the server's limits.
CALL_TIMEOUT = 60.0


@dataclass(frozen=True, kw_only=True)
class TLS:
    """How to secure a connection. `TLS()` trusts the public certificate authorities."""

    ca: LocalPath | None = None
    """A PEM file with the authorities to trust instead."""
    cert: LocalPath | None = None
    """A PEM file with the client's certificate, for mutual TLS."""
    key: LocalPath | None = None
    """A PEM file with that certificate's private key."""
    server_name: str | None = None
    """The name on the server's certificate, where the address has another."""

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise ValueError("mutual TLS needs both a certificate and its key")


class Endpoint:
    """A server's address and credentials, from which to open channels."""

    def __init__(self, address: str | None, token: str | None, tls: TLS | None) -> None:
        self.address = address or os.environ.get("EXECUTOR_ADDRESS") or DEFAULT_ADDRESS
        if self.address.startswith(("http://", "https://")):
            raise ValueError(f"the address must be HOST:PORT or unix:PATH, not {self.address}")

        token = (os.environ.get("EXECUTOR_TOKEN", "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            raise ValueError("the token must be one line of printable ASCII")
        self.token = token
        self.metadata = (("authorization", f"Bearer {token}"),) if token else None

        self._options: list[tuple[str, int | str]] = [
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            # gRPC's own backoff grows to two minutes, far longer than a call waits to resume.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Pings during a call find a connection that died in silence, and keep a NAT's open.
            ("grpc.keepalive_time_ms", 30_000),
            ("grpc.http2.max_pings_without_data", 0),
            # Otherwise a new client inherits the backoff of an earlier one.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if is_loopback(self.address):
            # gRPC would send even these to $http_proxy.
            self._options.append(("grpc.enable_http_proxy", 0))

        self._credentials = None
        if tls:
            self._credentials = grpc.ssl_channel_credentials(
                _read(tls.ca), _read(tls.key), _read(tls.cert)
            )
            if tls.server_name:
                self._options.append(("grpc.ssl_target_name_override", tls.server_name))

    def channel(self) -> grpc.Channel:
        if self._credentials:
            return grpc.secure_channel(self.address, self._credentials, self._options)
        return grpc.insecure_channel(self.address, self._options)

    def async_channel(self) -> grpc.aio.Channel:
        if self._credentials:
            return grpc.aio.secure_channel(self.address, self._credentials, self._options)
        return grpc.aio.insecure_channel(self.address, self._options)


def is_serving(channel: grpc.Channel, *, timeout: float) -> bool:
    """Ask the standard gRPC health service."""
    check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
    answer = check(health_pb2.HealthCheckRequest(), timeout=timeout)
    return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)


def _read(path: LocalPath | None) -> bytes | None:
    return None if path is None else Path(path).read_bytes()
