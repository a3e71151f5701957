"""What the server, the template and a worker say to each other."""

import enum
import struct
from collections.abc import Iterator

WORKSPACE = "/workspace"
WORKSPACE_ALIAS = "/mnt/data"
HOME = "/home/sandbox"
SCRIPT_NAME = "main.py"
# Files on their way into the workspace have this in front until they are whole.
PARTIAL_PREFIX = ".executor-partial-"
CALL_TAG = b"call"  # follows it in the names of a call's own files
# A worker's descriptors for frames, far above those that code gets or picks.
FROM_SERVER, TO_SERVER = 1000, 1001

# Server to template: serial, uid, bytes of disk, count of cgroup descriptors. The descriptors are
# the worker's channel, those cgroups, and the mount namespace if the files exist already.
FORK = struct.Struct("<QIQB")
# Template to server: serial and wait status of a worker that has ended.
ENDED = struct.Struct("<Qi")
NOT_FORKED = -1

_HEADER = struct.Struct("<BI")
_LENGTH = struct.Struct("<I")
_MOST_FIELDS = 64

MOST_DISPLAYS = 1000
# Bounds on the texts of an ERROR frame.
NAME_BYTES = 256
TRACEBACK_BYTES = 64 << 10


class Kind(enum.IntEnum):
    """The kinds of frame, each with its fields.

    The server's go over a socket, as does READY. A worker's later ones go over a pipe, which
    cannot carry descriptors: dropping a hostile one could block the server.
    """

    # Server to worker.
    OPEN = 1  # path in the workspace, or nothing for stdin
    CHUNK = 2  # bytes for the file opened last
    COMMIT = 3  # (none) puts the opened files in place; answered by SAVED
    RUN = 4  # runner, code, environment, bytes for a text, bytes for displays, last?, stdin?
    WARM = 5  # with pandas? For a spare that has time on its hands
    CLAIM = 6  # tag for this worker's partial files; removes those that a dead worker left under it
    # Worker to server.
    READY = 16  # (none) with descriptors: see the end of `seal.seal`
    UNSEALED = 17  # what failed
    SAVED = 18  # errno or 0, index of the file at fault
    DISPLAY = 19  # MIME type and data, repeated
    VALUE_DISPLAY = 20  # the same, for the last value
    RESULT = 21  # text
    ERROR = 22  # name, message, traceback
    CLIPPED = 23  # (none) a text lost its middle
    NOT_SHOWN = 24  # (none) a display was left out
    DONE = 25  # exit code, or minus the signal


Frame = tuple[Kind, list[bytes]]
_KINDS = {kind.value: kind for kind in Kind}


class FrameError(Exception):
    """The bytes on a channel are not frames."""


def encode(kind: Kind, *fields: bytes) -> bytes:
    parts = [b""]
    for field in fields:
        parts += (_LENGTH.pack(len(field)), field)
    parts[0] = _HEADER.pack(kind, sum(map(len, parts)))
    return b"".join(parts)


class Decoder:
    """Turns a hostile byte stream into frames, holding at most one frame of `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[Frame]:
        pending = self._pending
        pending += data
        while len(pending) >= _HEADER.size:
            number, size = _HEADER.unpack_from(pending)
            if number not in _KINDS or size > self.limit:
                raise FrameError(f"frame of kind {number} and {size} bytes")
            end = _HEADER.size + size
            if len(pending) < end:
                return
            with memoryview(pending) as view:
                fields = _split(view, _HEADER.size, end)
            del pending[:end]
            yield _KINDS[number], fields


def _split(view: memoryview, at: int, end: int) -> list[bytes]:
    fields: list[bytes] = []
    while at < end:
        start = at + _LENGTH.size
        if start > end or len(fields) == _MOST_FIELDS:
            raise FrameError("frame with malformed fields")
        at = start + _LENGTH.unpack_from(view, at)[0]
        if at > end:
            raise FrameError("field longer than its frame")
        fields.append(bytes(view[start:at]))
    return fields


def join_ends(head: bytes, tail: bytes, size: int, limit: int) -> bytes:
    """Fits a UTF-8 text of `size` bytes, of which both ends are at hand, into `limit` bytes."""
    room = limit - len(_gap(size))
    if room < 2:
        return head[: max(limit, 0)].decode(errors="ignore").encode()
    head, tail = head[: room - room // 2], tail[-(room // 2) :]
    # A cut may have split a character.
    head, tail = (end.decode(errors="ignore").encode() for end in (head, tail))
    return head + _gap(size - len(head) - len(tail)) + tail


def clip(text: bytes, limit: int) -> bytes:
    """Drops the middle of a UTF-8 text that is longer than `limit` bytes."""
    return text if len(text) <= limit else join_ends(text, text, len(text), limit)


def _gap(size: int) -> bytes:
    return b"\n[... %d bytes left out ...]\n" % size
