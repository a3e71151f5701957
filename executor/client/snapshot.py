"""Describes a snapshot, from which sessions can start."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from executor.v1 import executor_pb2 as pb


@dataclass(frozen=True)
class Snapshot:
    """A session's files and variables at one moment. It outlives the session."""

    id: str
    """For `client.session(snapshot=...)`. A secret, as a session's id is."""
    created_at: datetime
    expires_at: datetime
    size_bytes: int
    labels: dict[str, str]
    not_carried: list[str]
    """The variables that it lacks, such as an open connection."""

    @classmethod
    def from_proto(cls, snapshot: pb.Snapshot) -> Self:
        return cls(
            snapshot.id,
            snapshot.created_at.ToDatetime(UTC),
            snapshot.expires_at.ToDatetime(UTC),
            snapshot.size_bytes,
            dict(snapshot.labels),
            list(snapshot.not_carried),
        )
