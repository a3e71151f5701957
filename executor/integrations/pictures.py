"""Fits a picture to what a model takes. The sandbox made it, so decoding is bounded."""

import asyncio
import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from PIL import Image, ImageOps

from executor.client import File

# What models can see, by MIME type. No other decoder of Pillow's is offered the bytes.
FORMATS = {"image/png": "PNG", "image/jpeg": "JPEG", "image/gif": "GIF", "image/webp": "WEBP"}
# Anthropic's API refuses a side over 2,000 in a long conversation, and more detail costs tokens.
MAX_SIDE = 1568
MAX_PICTURES = 6
_MIN_SIDE = 256
_MAX_PIXELS = 40_000_000
# Each scan of a JPEG is a pass over all of its pixels. Real ones have about ten.
_MAX_SCANS = 64
# One picture at a time, however many callers there are, since each can take hundreds of MB.
DECODER = ThreadPoolExecutor(1, "pictures")


class UnfitError(Exception):
    """The message says why, to the model."""


@dataclass(frozen=True)
class Picture:
    data: bytes
    mime_type: str

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def url(self) -> str:
        """A `data:` URL."""
        return f"data:{self.mime_type};base64,{self.base64}"


def choose(images: Sequence[File], room: int, most: int = MAX_PICTURES) -> list[Picture | str]:
    """As many as fit into `room` bytes, with notes about the others. Run it on `DECODER`."""
    chosen = [image for image in images if image.mime_type in FORMATS][:most]
    parts: list[Picture | str] = []
    for index, image in enumerate(chosen):
        try:
            picture = _fit(image.content or b"", room // (len(chosen) - index))
        except UnfitError as error:
            parts.append(f"[{image.path} is not attached: {error}.]")
        else:
            room -= len(picture.data)
            parts.append(picture)
    if others := [image.path for image in images if image not in chosen]:
        which = f"{others[0]} and {len(others) - 1} more are" if others[1:] else f"{others[0]} is"
        parts.append(f"[{which} not attached. Save a picture as a file to keep it.]")
    return parts


async def fit(data: bytes, max_bytes: int) -> Picture:
    """The picture itself if it is whole and small enough, and otherwise a smaller copy."""
    return await asyncio.get_running_loop().run_in_executor(DECODER, _fit, data, max_bytes)


def _fit(data: bytes, max_bytes: int) -> Picture:
    try:
        with Image.open(io.BytesIO(data), formats=list(FORMATS.values())) as image:
            if image.width * image.height > _MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format in ("JPEG", "MPO") and data.count(b"\xff\xda") > _MAX_SCANS:
                raise ValueError("too many scans")
            # Even if it fits: an API that is sent a damaged picture refuses the whole conversation.
            image.load()
            kind = image.get_format_mimetype()
            if kind in FORMATS and max(image.size) <= MAX_SIDE and len(data) <= max_bytes:
                return Picture(data, kind)
            scaled = _scaled(image)
    except Image.DecompressionBombError:
        raise UnfitError(f"it has over {_MAX_PIXELS:,} pixels") from None
    except Exception:  # Pillow's decoders raise errors of many kinds.
        raise UnfitError("it is not a readable PNG, JPEG, GIF or WebP") from None
    while True:
        for kind, options in (("image/png", {}), ("image/jpeg", {"quality": 85})):
            scaled.save(encoded := io.BytesIO(), FORMATS[kind], **options)
            if encoded.tell() <= max_bytes:
                return Picture(encoded.getvalue(), kind)
        if (side := max(scaled.size) * 2 // 3) < _MIN_SIDE:
            raise UnfitError("the reply has no room for it")
        scaled.thumbnail((side, side))


def _scaled(image: Image.Image) -> Image.Image:
    """Upright, on white and without its metadata."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I;16":  # convert() would clip it to white.
        image = image.point(lambda value: value / 256)
    if image.mode not in ("RGB", "RGBA"):
        image = image.convert("RGBA")
    image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.LANCZOS)
    paper = Image.new("RGB", image.size, "white")
    paper.paste(image, mask=image if image.mode == "RGBA" else None)
    return paper
