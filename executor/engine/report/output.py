"""Keeps both ends of a stream of any length, in bounded memory."""

import codecs
import re

from executor.guest.protocol.text import clip, join_ends


class Output:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self._head = bytearray()
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        self.size += len(data)
        # A little over half each, so that the final cut removes characters split here.
        # A limit too small to mark a gap keeps only the head.
        half = max(self.limit // 2, min(self.limit, 64)) + 4
        room = max(half - len(self._head), 0)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-half]

    def text(self, limit: int) -> tuple[bytes, bool]:
        """Valid UTF-8 of at most `limit` bytes, and whether that is not all."""
        limit = min(limit, self.limit)
        if self._is_whole():
            text = as_utf8(self._head + self._tail)
            return clip(text, limit), len(text) > limit
        # Characters split at the gap belong to it, and are not to be replaced.
        start, used = codecs.utf_8_decode(self._head, "replace", False)
        end = re.sub(rb"\A[\x80-\xbf]{1,3}", b"", self._tail[:3]) + self._tail[3:]
        head, tail = start.encode(), as_utf8(end)
        size = len(head) + (self.size - used - len(end)) + len(tail)
        return join_ends(head, tail, size, limit), True

    def _is_whole(self) -> bool:
        return self.size == len(self._head) + len(self._tail)


def as_utf8(data: bytes | bytearray) -> bytes:
    return data.decode(errors="replace").encode()
