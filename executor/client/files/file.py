"""A workspace's file, and the forms in which a caller can give one."""

import io
import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Self

from executor.api.paths import as_typed
from executor.client.errors import BadRequestError
from executor.v1 import executor_pb2 as pb


@dataclass(frozen=True)
class File:
    """A regular file in the workspace, or an image or a chart that the code showed."""

    path: str
    """Chosen by the code, so not to be trusted as a local path. `Result.save` is safe."""
    size_bytes: int
    mime_type: str
    content: bytes | None = field(default=None, repr=False)
    """None in a listing, and when the file did not fit into the response."""
    executable: bool = False

    @classmethod
    def from_proto(cls, message: pb.File) -> Self:
        content = message.content if message.HasField("content") else None
        return cls(message.path, message.size_bytes, message.mime_type, content, message.executable)


LocalPath = str | os.PathLike[str]
Source = bytes | LocalPath | IO[bytes] | File
"""Content, a local path, a binary file to read, or a returned `File`. A `str` is always a path."""
Files = Mapping[str, Source] | Iterable[LocalPath | File]


def opened(source: Source) -> AbstractContextManager[IO[bytes]]:
    """Open a source for reading. A caller's own file object stays open afterwards."""
    if isinstance(source, File):
        if source.content is None:
            raise BadRequestError(f"{source.path} came without its content: download it first")
        return io.BytesIO(source.content)
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str | os.PathLike):
        return open(source, "rb")
    if isinstance(source, io.TextIOBase):
        raise TypeError("a file object must be opened in binary mode ('rb')")
    return nullcontext(source)


def executable_bit(source: Source) -> bool | None:
    """True, or else None, with which a file keeps the permissions of the one that it replaces."""
    if isinstance(source, File):
        return source.executable or None
    if isinstance(source, str | os.PathLike):
        mode = os.stat(source).st_mode
    elif isinstance(descriptor := getattr(source, "raw", source), io.FileIO):
        mode = os.fstat(descriptor.fileno()).st_mode
    else:
        return None
    # Windows has no such bit, and Python guesses one from the name.
    return bool(os.name != "nt" and stat.S_ISREG(mode) and mode & stat.S_IXUSR) or None


def read(source: Source, path: str) -> File:
    """Copy a source into memory, from where it can be sent any number of times."""
    with opened(source) as file:
        content = file.read()
    return File(path, len(content), "", content, bool(executable_bit(source)))


def default_path(source: Source) -> str:
    """A source's path in the workspace, when the caller gives none."""
    if isinstance(source, File):
        return source.path
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    raise BadRequestError("bytes and file objects need a path in the workspace")


def stored_path(path: str) -> str:
    """The path under which the server lists a file that was sent to `path`."""
    typed = PurePosixPath(as_typed(path))
    roots = filter(typed.is_relative_to, ("/workspace", "/mnt/data"))
    return str(typed.relative_to(root) if (root := next(roots, None)) else typed)


def named_sources(files: Files) -> Iterable[tuple[str, Source]]:
    """Pair each file with its path in the workspace. Two that would share one are refused."""
    pairs: Iterable[tuple[str, Source]]
    if isinstance(files, Mapping):
        pairs = files.items()
    elif isinstance(files, str | bytes | os.PathLike | File):
        raise TypeError("files must be a list of paths or a mapping, not a single path")
    else:
        pairs = ((default_path(f), f if isinstance(f, File) else Path(f)) for f in files)
    named: dict[str, tuple[str, Source]] = {}
    for path, source in pairs:
        earlier_path, earlier = named.setdefault(stored_path(path), (path, source))
        if earlier != source:
            first = earlier if isinstance(earlier, Path) else earlier_path
            second = source if isinstance(source, Path) else path
            raise BadRequestError(f"files: {first} and {second} have the same name")
    return named.values()
