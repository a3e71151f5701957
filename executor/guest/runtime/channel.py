"""The worker's frames, from and to the server."""

import _thread  # `threading` would add work to every fork
import os
import signal
from collections.abc import Iterator

from ..protocol import wire
from ..protocol.wire import Kind

_lock = _thread.RLock()
_PID = 2
# What the running execution may still send.
text_bytes = 0
_display_bytes = 0
_displays = 0
_left_out = False


def allow(text: int, display: int) -> None:
    global text_bytes, _display_bytes, _displays, _left_out
    text_bytes, _display_bytes, _displays, _left_out = text, display, wire.MOST_DISPLAYS, False


def frames() -> Iterator[wire.Frame]:
    decoder = wire.Decoder(limit=1 << 30)
    while data := os.read(wire.FROM_SERVER, 1 << 16):
        yield from decoder.feed(data)


def in_worker() -> bool:
    """False in a process that the code has forked."""
    return os.getpid() == _PID


def send(kind: Kind, *fields: bytes) -> None:
    if not in_worker():
        return
    data = memoryview(wire.encode(kind, *fields))
    with _lock:
        # An interrupt between two writes would leave half a frame.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]) if data[4096:] else None
        try:
            while data:
                data = data[os.write(wire.TO_SERVER, data) :]
        finally:
            if blocked is not None:
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def send_display(kind: Kind, fields: list[bytes]) -> None:
    global _display_bytes, _displays, _left_out
    size = sum(map(len, fields))
    if not in_worker():  # the lock may have been held at the fork
        return
    with _lock:
        if _displays and size <= _display_bytes:
            _displays, _display_bytes = _displays - 1, _display_bytes - size
            send(kind, *fields)
        elif not _left_out:
            _left_out = True
            send(Kind.NOT_SHOWN)


def send_done(exit_code: int) -> None:
    """Between executions the server takes no display, which a thread might still send."""
    global _displays, _left_out
    with _lock:
        _displays, _left_out = 0, True
        send(Kind.DONE, b"%d" % exit_code)


def encode_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def fit(text: str, limit: int) -> bytes:
    """Encodes a text for a frame, and tells the server if its middle had to go."""
    encoded = encode_text(text)
    if len(encoded) > limit:
        send(Kind.CLIPPED)
    return wire.clip(encoded, limit)
