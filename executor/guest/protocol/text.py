"""Fits texts into a number of bytes, keeping both ends."""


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
