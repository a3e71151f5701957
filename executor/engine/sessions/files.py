"""Uploads, downloads and listings of a session's workspace, each in constant memory."""

import asyncio
import base64
import contextlib
import heapq
import os
from collections.abc import AsyncGenerator, AsyncIterator

from executor.engine.refusal import Reason, Refusal, bad_request, no_session, quoted
from executor.engine.report.changes import is_large, off_loop_if
from executor.engine.report.response import describe
from executor.engine.run import writing
from executor.engine.run.job import check_path, chunk_frames, no_room
from executor.engine.scheduler import Admission
from executor.guest.protocol import wire
from executor.guest.protocol.wire import Kind
from executor.sandbox.errors import SandboxError
from executor.sandbox.interpreter import Worker
from executor.sandbox.sandbox import Sandbox
from executor.v1 import executor_pb2 as pb

from .session import Session

STALL_SECONDS = 60
_DOWNLOAD_CHUNK_BYTES = 1 << 20
_PAGE_FILES = 1000
# For the worker that writes, so that an upload does not get the session's own killed.
_WRITER_BYTES = 8 << 20


async def upload(
    session: Session,
    first: pb.UploadFileRequest,
    rest: AsyncIterator[pb.UploadFileRequest],
    admission: Admission,
) -> pb.File:
    """A second worker writes the file, so that it neither waits for running code nor trusts it."""
    path, size, sandbox = check_path("path", first.path), first.size_bytes, session.sandbox
    if size < 0:
        raise bad_request("size_bytes", f"must not be negative, but is {size}")
    with session.in_use():
        async with session.upload_turns:
            try:
                _check_room(sandbox, size)
                admission.check_memory(size)
                saved = await _write(sandbox, _frames(path, first, rest))
            except (SandboxError, OSError) as error:
                if not session.check_template():
                    raise no_session() from None
                raise Refusal(Reason.SERVER_BUSY, f"cannot write the file: {error}") from None
    if not session.check_template():
        raise no_session()
    if refusal := writing.refusal_for(saved, "path", [path]):
        raise refusal
    session.changes.expect([path])
    return describe(path, size)


async def download(session: Session, asked: str) -> AsyncGenerator[bytes]:
    path = check_path("path", asked)
    try:
        file = session.sandbox.workspace.open(path)
    except OSError as error:
        message = f"no regular file {quoted(path)} in the workspace: {error.strerror}"
        raise Refusal(Reason.FILE_NOT_FOUND, message) from None
    with session.in_use(), file:
        # As long as it is now, so that a file that keeps growing has an end.
        left = os.fstat(file.fileno()).st_size
        if left > session.limits.disk_bytes:
            raise bad_request("path", f"{quoted(path)} is a sparse file larger than the workspace")
        while left and (chunk := file.read(min(left, _DOWNLOAD_CHUNK_BYTES))):
            left -= len(chunk)
            yield chunk


async def list_page(session: Session, token: str) -> pb.ListFilesResponse:
    try:
        after = base64.b64decode(token, b"-_", validate=True).decode()
    except ValueError:
        raise bad_request("page_token", "is not one that ListFiles gave") from None
    workspace = session.sandbox.workspace
    entries = (entry for entry in workspace.walk() if entry and entry.path > after)
    with session.in_use():
        page = await off_loop_if(
            is_large(workspace), lambda: heapq.nsmallest(_PAGE_FILES + 1, entries)
        )
    listing = pb.ListFilesResponse(files=[describe(e.path, e.size) for e in page[:_PAGE_FILES]])
    if len(page) > _PAGE_FILES:
        listing.next_page_token = base64.urlsafe_b64encode(listing.files[-1].path.encode()).decode()
    return listing


async def next_message(
    messages: AsyncIterator[pb.UploadFileRequest],
) -> pb.UploadFileRequest | None:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await anext(messages, None)
    except TimeoutError:
        raise bad_request("chunk", f"did not come within {STALL_SECONDS} s") from None


def _check_room(sandbox: Sandbox, size: int) -> None:
    if sandbox.closed:
        raise no_session()
    disk = sandbox.allowance.disk_bytes - sandbox.workspace.usage()[0]
    memory = sandbox.allowance.memory_bytes - sandbox.meter.memory_bytes() - _WRITER_BYTES
    if size > min(disk, memory):
        raise no_room(size, min(disk, memory))


async def _frames(
    path: str, first: pb.UploadFileRequest, rest: AsyncIterator[pb.UploadFileRequest]
) -> AsyncIterator[bytes]:
    yield wire.encode(Kind.OPEN, path.encode())
    message: pb.UploadFileRequest | None = first
    # A cancelled upload ends as a complete one does, so only the count tells them apart.
    arrived = 0
    while message is not None:
        arrived += len(chunk := message.chunk)
        if arrived > first.size_bytes:
            break
        for frame in chunk_frames(chunk):
            yield frame
        message = await next_message(rest)
    if arrived != first.size_bytes:
        raise bad_request("size_bytes", f"is {first.size_bytes}, but {arrived} bytes arrived")
    yield wire.encode(Kind.COMMIT)


async def _write(sandbox: Sandbox, frames: AsyncIterator[bytes]) -> tuple[int, int]:
    kills, saved = sandbox.meter.memory_kills(), None
    worker = await sandbox.add_worker()
    worker.send_now(claim := wire.encode(Kind.CLAIM, os.urandom(8).hex().encode()))
    try:
        saved = await writing.Upload(worker).write(frames)
    finally:
        if saved:
            sandbox.dismiss(worker)
        else:
            await asyncio.shield(_tidy(sandbox, worker, claim))
    if saved:
        return saved
    if not sandbox.closed and sandbox.meter.memory_kills() > kills:
        raise Refusal(Reason.WORKSPACE_FULL, "the sandbox ran out of memory for the file")
    raise SandboxError("the process that was writing it died")


async def _tidy(sandbox: Sandbox, worker: Worker, claim: bytes) -> None:
    """Has a worker remove its partial file. If it is dead, another does."""
    await _let_go(sandbox, worker)
    if worker.status != 0:
        with contextlib.suppress(SandboxError):
            successor = await sandbox.add_worker()
            successor.send_now(claim)
            await _let_go(sandbox, successor)


async def _let_go(sandbox: Sandbox, worker: Worker) -> None:
    worker.hang_up()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(worker.ended.wait(), 5)
    sandbox.dismiss(worker)
