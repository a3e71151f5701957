"""Gives a sandbox's files a place in a local folder. Their names are untrusted."""

import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path

from executor.client.files.transfer import Download, LocalPath

# Control characters, and what Windows reads as a separator, a drive, a stream or a wildcard.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f-\x9f\\:*?"<>|]' if os.name == "nt" else r"[\x00-\x1f\x7f-\x9f]"
)
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d|conin\$|conout\$) *(\..*)?", re.I)
_MAX_STEM_BYTES = 200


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


def save(folder: LocalPath, name: str, content: bytes, *, overwrite: bool = False) -> Path:
    """Write `content`, whole or not at all, where `place` says."""
    path = place(folder, name, overwrite=overwrite)
    with Download(path, overwrite, None) as download:
        download.write(content)
        download.finish()
    return path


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
