"""Checks a request, and turns it into what a worker is sent."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from executor.engine.refusal import Reason, Refusal, bad_request, quoted, size_text
from executor.guest.protocol import wire
from executor.guest.protocol.wire import Kind
from executor.sandbox import workspace
from executor.v1 import executor_pb2 as pb

MOST_MESSAGE_BYTES = 64 << 20
CHUNK_BYTES = 256 << 10
_DEFAULT_RESPONSE_BYTES = 4 << 20
_LEAST_RESPONSE_BYTES = 4 << 10
_MOST_CODE_BYTES = 1 << 20
_MOST_FILES = 10_000
# The kernel starts no program with a longer variable, or with far more in all.
_MOST_VARIABLE_BYTES = (128 << 10) - 2
_MOST_ENV_BYTES = 512 << 10
_MOST_REQUEST_ID_BYTES = 256


@dataclass(frozen=True)
class Job:
    runner: bytes
    code: bytes
    env: dict[str, str]
    # Contents by path in the workspace. The empty path is stdin.
    inputs: dict[str, bytes]
    limits: pb.Limits
    response_bytes: int
    has_stdin: bool

    @property
    def size(self) -> int:
        return len(self.code) + sum(map(len, self.inputs.values()))

    def input_frames(self) -> Iterator[bytes]:
        for path, content in self.inputs.items():
            yield wire.encode(Kind.OPEN, path.encode())
            yield from chunk_frames(content)
        yield wire.encode(Kind.COMMIT)

    def run_frame(self, *, last: bool) -> bytes:
        return wire.encode(
            Kind.RUN,
            self.runner,
            self.code,
            "\0".join(f"{name}={value}" for name, value in self.env.items()).encode(),
            b"%d" % min(self.limits.output_bytes, self.response_bytes),
            b"%d" % self.response_bytes,
            b"last" if last else b"",
            b"stdin" if self.has_stdin else b"",
        )


def check(request: pb.ExecuteRequest, limits: pb.Limits, base_env: dict[str, str]) -> Job:
    code = request.code.encode()
    if len(code) > _MOST_CODE_BYTES:
        raise bad_request("code", f"is {len(code)} bytes long, and the most is 1 MiB")
    language = request.language.lower() or "python"
    if language not in ("python", "bash"):
        raise bad_request("language", f"must be python or bash, not {quoted(request.language)}")
    if request.mode not in (pb.MODE_UNSPECIFIED, pb.MODE_CELL, pb.MODE_SCRIPT):
        raise bad_request("mode", f"{request.mode} is unknown")
    runner = b"script" if request.mode == pb.MODE_SCRIPT else b"cell"
    if runner == b"script" and request.session_id:
        raise bad_request("mode", "MODE_SCRIPT is not for sessions")
    if request.request_id and not request.session_id:
        raise bad_request("request_id", "needs a session_id")
    if len(request.request_id.encode()) > _MOST_REQUEST_ID_BYTES:
        raise bad_request("request_id", f"is longer than {_MOST_REQUEST_ID_BYTES} bytes")
    response_bytes = request.max_response_bytes or _DEFAULT_RESPONSE_BYTES
    if response_bytes < _LEAST_RESPONSE_BYTES:
        raise bad_request("max_response_bytes", f"must be at least {_LEAST_RESPONSE_BYTES}")

    inputs = _check_files(request) if request.files else {}
    if language == "bash":
        runner = b"bash " + runner
    elif runner == b"script":
        if wire.SCRIPT_NAME in inputs:
            raise bad_request(
                "files", f"holds {wire.SCRIPT_NAME}, which is the code in MODE_SCRIPT"
            )
        inputs[wire.SCRIPT_NAME], code = code, b""
    if stdin := request.stdin:
        inputs[""] = stdin
    if (size := sum(map(len, inputs.values()))) > limits.disk_bytes:
        raise no_room(size, limits.disk_bytes)
    env = base_env | check_env(request.env)
    return Job(
        runner, code, env, inputs, limits, min(response_bytes, MOST_MESSAGE_BYTES), "" in inputs
    )


def check_env(env: Mapping[str, str]) -> dict[str, str]:
    total = 0
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise bad_request("env", f"{quoted(name)} needs a name without '=', and no NUL in it")
        total += (size := len(name.encode()) + len(value.encode())) + 16
        if size > _MOST_VARIABLE_BYTES or total > _MOST_ENV_BYTES:
            raise bad_request("env", f"{quoted(name)} passes 128 KiB for one, or 512 KiB for all")
    return dict(env)


def check_path(field: str, path: str) -> str:
    try:
        return workspace.relative_path(path)
    except ValueError as problem:
        raise bad_request(field, f"{quoted(path)} {problem}") from None


def chunk_frames(content: bytes) -> Iterator[bytes]:
    for start in range(0, len(content), CHUNK_BYTES):
        yield wire.encode(Kind.CHUNK, content[start : start + CHUNK_BYTES])


def no_room(size: int, room: int) -> Refusal:
    message = f"{size_text(size)} do not fit: the sandbox has room for {size_text(max(room, 0))}"
    return Refusal(Reason.WORKSPACE_FULL, message)


def _check_files(request: pb.ExecuteRequest) -> dict[str, bytes]:
    if len(request.files) > _MOST_FILES:
        raise bad_request("files", f"holds {len(request.files)}, and the most is {_MOST_FILES}")
    files: dict[str, bytes] = {}
    for index, file in enumerate(request.files):
        path = check_path(f"files[{index}].path", file.path)
        if path in files:
            raise bad_request(f"files[{index}].path", f"{quoted(file.path)} is given twice")
        files[path] = file.content
    # Found only as they are put in place, this would leave some of them written.
    for index, path in enumerate(files):
        folder = path
        while folder := folder.rpartition("/")[0]:
            if folder in files:
                problem = f"{quoted(path)} lies in {quoted(folder)}, which is given as a file"
                raise bad_request(f"files[{index}].path", problem)
    return files
