"""A deepagents backend whose shell and files are a session's."""

import asyncio
import hashlib
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from shlex import quote

from deepagents.backends import CompositeBackend
from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from executor.client import (
    BadRequestError,
    ExecutorError,
    Limits,
    Result,
    Session,
    Status,
    tool_text,
)
from executor.client.request import RunOptions, execute_request, interrupt_request
from executor.v1 import executor_pb2 as pb

# Room for the output, without the content of every large file that a command writes.
_RESPONSE_BYTES = 4 << 20

_ROLLED_BACK = "[The sandbox went back to an earlier state. Check that recent files are there.]"

# Opening a pipe or a device could block, or never reach an end.
_PRELUDE = """
set -e
export LC_ALL=C
if [ -e "$path" ] && [ ! -f "$path" ] && [ ! -d "$path" ]; then echo 'Invalid argument'; exit 1; fi
"""
# Through a second name beside the file, so that a full disk leaves the old content.
_UPLOAD = """
path=$(realpath -m -- "$path")
part=$(dirname -- "$path")/$(basename -- "$staged").part
mkdir -p -- "$(dirname -- "$path")"
if [ -e "$path" ]; then : >> "$path"; chmod --reference="$path" -- "$staged"; fi
mv -T -- "$staged" "$part" || { rm -f -- "$part" 2> /dev/null; exit 1; }
mv -T -- "$part" "$path"
"""
_DOWNLOAD = """
: < "$path"
ln -L -- "$path" "$staged" 2> /dev/null || cat -- "$path" > "$staged"
"""
_ERRORS = {
    "No such file or directory": "file_not_found",
    "Permission denied": "permission_denied",
    "Read-only file system": "permission_denied",
    "Is a directory": "is_directory",
    "File exists": "invalid_path",  # Where a folder is needed.
    "Not a directory": "invalid_path",
    "Invalid argument": "invalid_path",
}


def backend(session: Session) -> CompositeBackend:
    """Pass it as `create_deep_agent(backend=...)`. The session stays yours to close.

    deepagents sets long results and old messages aside under `/` unless told otherwise, and a
    sandbox's root is read-only.
    """
    return CompositeBackend(SessionSandbox(session), routes={}, artifacts_root="/tmp")


def _refusal(error: BadRequestError) -> ExecuteResponse:
    return ExecuteResponse(tool_text.refusal(error), exit_code=1)


class SessionSandbox(BaseSandbox):
    """The sandbox itself, for a `CompositeBackend` of your own."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._rollback_unreported = False

    @property
    def id(self) -> str:
        # Not the session's own id, which is a secret: this one ends up in traces.
        return "executor-" + hashlib.sha256(self._session.id.encode()).hexdigest()[:16]

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a command in a shell of its own, so that no `cd` or `exit` affects the next."""
        try:
            return self._execute(self._request(command, timeout))
        except BadRequestError as error:
            return _refusal(error)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Cancelling the task stops the command, and no other."""
        try:
            request = self._request(command, timeout)
            return await asyncio.to_thread(self._execute, request)
        except BadRequestError as error:
            return _refusal(error)
        except asyncio.CancelledError:
            # On a thread of its own, since waiting commands may hold all of the loop's.
            threading.Thread(target=self._interrupt, args=[request]).start()
            raise

    def _interrupt(self, request: pb.ExecuteRequest) -> None:
        with suppress(ExecutorError, ValueError):  # The client may have been closed since.
            self._session._client._clean_up("InterruptSession", interrupt_request(request))

    def _execute(self, request: pb.ExecuteRequest) -> ExecuteResponse:
        result = self._run(request)
        output = result.stdout + result.stderr
        if result.status not in (Status.OK, Status.ERROR):
            output += f"\n[The command was stopped: {result.status.replace('_', ' ')}.]"
        if self._rollback_unreported:
            output, self._rollback_unreported = f"{output}\n{_ROLLED_BACK}", False
        return ExecuteResponse(output, result.exit_code, result.response.stdout_truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            with self._staging(path) as staged:
                self._session.upload(content, staged)
                self._move(_UPLOAD, path, staged)
        except ExecutorError as error:
            return FileUploadResponse(path, error=str(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            with self._staging(path) as staged:
                self._move(_DOWNLOAD, path, staged)
                return FileDownloadResponse(path, self._session.download(staged))
        except ExecutorError as error:
            return FileDownloadResponse(path, error=str(error))

    @contextmanager
    def _staging(self, path: str) -> Iterator[str]:
        """File calls reach only the workspace, so a file passes through there to or from `path`."""
        if not path.startswith("/") or "\0" in path:
            raise ExecutorError("invalid_path")
        staged = f"/workspace/.transfer-{secrets.token_hex(8)}"
        try:
            yield staged
        finally:
            self._shell(f"rm -f {staged}")

    def _move(self, script: str, path: str, staged: str) -> None:
        result = self._shell(f"path={quote(path)} staged={staged}{_PRELUDE}{script}")
        if not result.ok:
            cause = result.stdout.strip().rpartition(": ")[2]
            raise ExecutorError(_ERRORS.get(cause) or cause or result.status)

    def _shell(self, command: str) -> Result:
        return self._run(self._request(command))

    def _run(self, request: pb.ExecuteRequest) -> Result:
        result = self._session._client._run(request)
        self._rollback_unreported |= result.rolled_back
        return result

    def _request(self, command: str, timeout: int | None = None) -> pb.ExecuteRequest:
        options = RunOptions(
            language="bash", limits=Limits(timeout=timeout), max_response_bytes=_RESPONSE_BYTES
        )
        return execute_request(f"(eval {quote(command)}) 2>&1", options, self._session.id)
