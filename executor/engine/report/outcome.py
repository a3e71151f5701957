"""All that is known of an execution once it has ended, before it is fitted into a response."""

from dataclasses import dataclass, field

from executor.v1 import executor_pb2 as pb

from .output import Output


@dataclass
class Outcome:
    stdout: Output
    stderr: Output
    # From the worker: bounded, valid UTF-8, and otherwise not to be trusted.
    result: bytes | None = None
    error: tuple[bytes, bytes, bytes] | None = None  # name, message, traceback
    displays: list[pb.Display] = field(default_factory=list)
    value_display: pb.Display | None = None  # the one of them that is the last value
    clipped: bool = False
    displays_left_out: bool = False
    broke_protocol: bool = False
    # A session's worker died before this execution, or during it.
    lost_before: bool = False
    lost_now: bool = False
