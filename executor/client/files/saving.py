"""Gives a sandbox's files a place in a local folder. Their names are untrusted."""

import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from executor.client.errors import ExecutorError, FilesNotSavedError
from executor.client.files.file import File, LocalPath
from executor.client.files.transfer import Download

# Control characters, and what Windows reads as a separator, a drive, a stream or a wildcard.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f-\x9f\\:*?"<>|]' if os.name == "nt" else r"[\x00-\x1f\x7f-\x9f]"
)
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d|conin\$|conout\$) *(\..*)?", re.I)
_MAX_STEM_BYTES = 200
_NAMED_IN_ERROR = 5

Fetch = Callable[[File, Path, bool], object]
"""Downloads a file to a local path, which it may overwrite if the last argument is true."""


def place(folder: LocalPath, name: str, *, overwrite: bool = False) -> Path:
    """Choose a path beneath `folder` for the workspace path `name`, and make its folders.

    No link is followed. A name that is taken gets a number, unless `overwrite` is set and a
    regular file has it.
    """
    *parents, last = [_harmless(part) for part in name.split("/") if part not in ("", ".")] or ["_"]
    here = Path(folder)
    here.mkdir(parents=True, exist_ok=True)
    for parent in parents:
        here = _first_usable(here / parent, reuse=Path.is_dir)
        here.mkdir(exist_ok=True)
    return _first_usable(here / last, reuse=lambda path: overwrite and path.is_file())


def save(folder: LocalPath, file: File, *, overwrite: bool = False) -> Path:
    """Write a file that has its content, whole or not at all, where `place` says."""
    assert file.content is not None
    path = place(folder, file.path, overwrite=overwrite)
    with Download(path, overwrite, None) as download:
        download.write(file.content)
        download.executable = file.executable
        download.finish()
    return path


def save_all(
    folder: LocalPath,
    files: Sequence[File],
    shown: Sequence[File],
    *,
    overwrite: bool,
    fetch: Fetch | None,
) -> list[Path]:
    """Save a result's files, then what it showed. Raise at the end if some content was missing."""
    saved: list[Path] = []
    missing: dict[str, str] = {}
    for file in files:
        if file.content is not None:
            saved.append(save(folder, file, overwrite=overwrite))
        elif fetch is None:
            missing[file.path] = "only a session keeps such a file: run the code in one"
        else:
            path = place(folder, file.path, overwrite=overwrite)
            try:
                fetch(file, path, overwrite)
                saved.append(path)
            except ExecutorError as error:
                missing[file.path] = f"the download failed: {error}"
    # An image or a chart never replaces a file of the same result.
    taken = {file.path for file in files}
    saved += [save(folder, f, overwrite=overwrite and f.path not in taken) for f in shown]
    if missing:
        raise _not_saved(saved, missing)
    return saved


def _not_saved(saved: list[Path], causes: dict[str, str]) -> FilesNotSavedError:
    paths = list(causes)
    names = ", ".join(map(repr, paths[:_NAMED_IN_ERROR]))
    if paths[_NAMED_IN_ERROR:]:
        names += f" and {len(paths) - _NAMED_IN_ERROR:,} more"
    error = FilesNotSavedError(
        f"not saved: {names}, which did not fit into the response, and {causes[paths[0]]}"
    )
    error.saved, error.missing = saved, paths
    return error


def _harmless(part: str) -> str:
    part = _UNSAFE.sub("_", part)
    if not part.strip(". ") or (os.name == "nt" and _WINDOWS_DEVICE.fullmatch(part)):
        return f"_{part}_"
    return part


def _first_usable(wanted: Path, *, reuse: Callable[[Path], bool]) -> Path:
    # Shortened, so that the number fits into the 255 bytes that a name may have.
    stem = wanted.stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    path, numbers = wanted, itertools.count(2)
    while os.path.lexists(path) and (path.is_symlink() or not reuse(path)):
        path = wanted.with_name(f"{stem}-{next(numbers)}{wanted.suffix[:10]}")
    return path
