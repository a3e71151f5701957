"""Has a worker write files, and reads its answer."""

import asyncio
import errno
import os
from collections.abc import AsyncIterable, Iterable

from executor.engine.refusal import Reason, Refusal, bad_request, quoted
from executor.guest.protocol.wire import Kind
from executor.sandbox.interpreter import Worker

_PATH_PROBLEMS = {
    errno.EISDIR: "is a folder",
    errno.ENOTDIR: "leads through something that is not a folder",
    errno.ELOOP: "leads through a link",
    errno.EXDEV: "lies in a read-only mount",
    errno.EROFS: "lies in a read-only mount",
}


def parse_saved(fields: list[bytes]) -> tuple[int, int]:
    """Raises ValueError for a SAVED frame that makes no sense."""
    number, index = (int(field[:10]) for field in fields)
    if not 0 <= number < 256 or index < 0:
        raise ValueError("no such errno or index")
    return number, index


def refusal_for(saved: tuple[int, int], field: str, paths: list[str]) -> Refusal | None:
    number, index = saved
    if number == 0:
        return None
    if number in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT):
        return Refusal(Reason.WORKSPACE_FULL, "the sandbox has no room left for these files")
    problem = _PATH_PROBLEMS.get(number) or f"cannot be written: {os.strerror(number)}"
    return bad_request(field, f"{quoted(''.join(paths[index : index + 1]))} {problem}")


async def send_all(worker: Worker, frames: Iterable[bytes]) -> None:
    for frame in frames:
        await worker.send(frame)


class Upload:
    """Listens to a worker that was started only to write one file."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._saved: tuple[int, int] | None = None
        self._answered = asyncio.Event()
        worker.listen(self)

    async def write(self, frames: AsyncIterable[bytes]) -> tuple[int, int] | None:
        """Returns None if the worker died."""
        async for frame in frames:
            await self._worker.send(frame)
            if self._answered.is_set():
                break
        await self._answered.wait()
        return self._saved

    def on_output(self, stream: int, data: bytes) -> None:
        """No code runs in it."""

    def on_frame(self, kind: Kind, fields: list[bytes]) -> None:
        self._saved = parse_saved(fields)
        self._answered.set()

    def on_end(self) -> None:
        self._answered.set()
