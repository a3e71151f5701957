"""Builds replies that hosts accept.

Claude Desktop refuses one over 1 MB, and Claude Code one over 25,000 tokens.
"""

import asyncio
import base64
import codecs
from collections.abc import Sequence
from urllib.parse import quote

from mcp import types

from executor.client import File
from executor.integrations import pictures

Content = list[types.ContentBlock]

# No token is shorter than a byte. JSON can make a byte of text six, and base64 makes three four.
MAX_TEXT_BYTES = 24_000
MAX_BINARY_BYTES = 600_000
_PICTURE_TOKENS = 3_300  # MAX_SIDE squared, at 750 pixels a token


def text(content: str, max_bytes: int = MAX_TEXT_BYTES) -> types.TextContent:
    """Without its middle, if it is too long."""
    data = content.encode(errors="replace")
    if len(data) > max_bytes:
        half = max_bytes // 2 - 50
        gap = f"\n[{len(data) - 2 * half:,} bytes are left out here. Print less at a time.]\n"
        data = data[:half] + gap.encode() + data[-half:]
    return types.TextContent(text=data.decode(errors="ignore"))


async def with_pictures(output: str, images: Sequence[File], *, text_only: bool) -> Content:
    """The code's output, then as many of its pictures as fit."""
    if not images:
        return [text(output)]
    most = 0 if text_only else pictures.MAX_PICTURES
    choosing = pictures.DECODER.submit(pictures.choose, images, MAX_BINARY_BYTES, most)
    parts = await asyncio.wrap_future(choosing)
    tokens = _PICTURE_TOKENS * sum(isinstance(part, pictures.Picture) for part in parts)
    blocks = [text(part) if isinstance(part, str) else _image(part) for part in parts]
    return [text(output, MAX_TEXT_BYTES - tokens), *blocks]


async def picture_file(path: str, data: bytes) -> Content:
    """Raises `UnfitError`."""
    picture = await pictures.fit(data, MAX_BINARY_BYTES)
    if picture.data == data:
        return [_image(picture)]
    return [_image(picture), text(f"[A smaller copy of {path}. `exact` gets the file itself.]")]


def file_part(path: str, mime_type: str, data: bytes, offset: int, *, text_only: bool) -> Content:
    """As much of a file as fits, from `offset` on, and where to go on."""
    content: Content
    if b"\0" not in data and data.decode(errors="ignore").encode() == data:
        part = data[offset : offset + MAX_TEXT_BYTES]
        # A character that the end cuts in two is left for the next part.
        decoded, size = codecs.utf_8_decode(part, "ignore", False)
        content = [text(decoded)]
    elif text_only:
        size = len(part := data[offset : offset + MAX_TEXT_BYTES * 3 // 4])
        content = [text(f"[{path} is {mime_type}. In base64:]"), text(_base64(part))]
    else:
        size = len(part := data[offset : offset + MAX_BINARY_BYTES])
        uri = f"sandbox:{quote(path)}"
        blob = types.BlobResourceContents(uri=uri, mime_type=mime_type, blob=_base64(part))
        content = [types.EmbeddedResource(resource=blob)]
    if (end := offset + size) < len(data):
        content.append(text(f"[Part of {len(data):,} bytes. For the next, pass offset={end}.]"))
    return content


def _image(picture: pictures.Picture) -> types.ImageContent:
    return types.ImageContent(data=picture.base64, mime_type=picture.mime_type)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
