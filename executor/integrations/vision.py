"""A reply of the function tool, as a model that can see takes it. Needs Pillow."""

import asyncio

from executor.client import Reply
from executor.integrations import pictures
from executor.integrations.pictures import Picture

# Every later request of the conversation carries them again, and APIs bound a request's size.
_MAX_BYTES = 1 << 20


def shown(reply: Reply) -> tuple[str, list[Picture]]:
    """The text, which names any picture that was left out, and the pictures that fit."""
    if not (reply.result and (images := reply.result.images)):
        return reply.text, []
    parts = pictures.DECODER.submit(pictures.choose, images, _MAX_BYTES).result()
    notes = [part for part in parts if isinstance(part, str)]
    text = "\n".join([reply.text.removesuffix("\n"), *notes])
    return text, [part for part in parts if isinstance(part, Picture)]


async def ashown(reply: Reply) -> tuple[str, list[Picture]]:
    """As `shown`, without blocking the event loop."""
    return await asyncio.to_thread(shown, reply)
