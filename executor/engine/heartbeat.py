"""Keeps a silent stream from being ended by a proxy, which counts only messages as life."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

HEARTBEAT_SECONDS = 10.0


async def add(responses: AsyncGenerator[Any], empty: Any) -> AsyncGenerator[Any]:
    async with contextlib.aclosing(responses):
        while True:
            coming = asyncio.ensure_future(anext(responses, None))
            try:
                while not (await asyncio.wait([coming], timeout=HEARTBEAT_SECONDS))[0]:
                    yield empty
            finally:
                if coming.cancel():
                    await asyncio.gather(coming, return_exceptions=True)
            if (response := coming.result()) is None:
                return
            yield response
