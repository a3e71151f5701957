"""Keeps a silent stream from being ended by a proxy, which counts only messages as life."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

HEARTBEAT_SECONDS = 10.0


async def add(
    responses: AsyncGenerator[Any], empty: Any, seconds: float = 0
) -> AsyncGenerator[Any]:
    """Also yields `empty` after each silence of `seconds`, or of the usual time."""
    seconds = seconds or HEARTBEAT_SECONDS
    async with contextlib.aclosing(responses):
        while True:
            coming = asyncio.ensure_future(anext(responses, None))
            try:
                while not (await asyncio.wait([coming], timeout=seconds))[0]:
                    yield empty
            finally:
                if coming.cancel() or coming.exception():
                    await asyncio.gather(coming, return_exceptions=True)
            if (response := coming.result()) is None:
                return
            yield response
