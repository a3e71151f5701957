"""A program that fills the cache of bytecode.py. The code's own Python runs it, with no `site`.

It prints how many files it compiled, and ends early when its stdin closes.
"""

import contextlib
import fcntl
import importlib.util
import json
import os
import py_compile
import select
import struct
import sys
import warnings
from pathlib import Path

# A library's own tests are half of its files. Packages are a tree of their own, if they are used.
_LEFT_OUT = {"__pycache__", "dist-packages", "site-packages", "test", "tests"}


def compile_tree(tree: str, in_jail: str, files: Path) -> int:
    compiled = 0
    for folder, subfolders, names in os.walk(tree):
        subfolders[:] = [name for name in subfolders if name not in _LEFT_OUT]
        place = in_jail + folder.removeprefix(tree)
        mirror = files / place.lstrip("/")
        mirror.mkdir(parents=True, exist_ok=True)
        # What a sandbox may not read as source, it may not read as bytecode.
        mirror.chmod(0o700 | os.stat(folder).st_mode & 0o005)
        for name in names:
            source = Path(folder, name)
            if name.endswith(".py") and not source.is_symlink() and os.access(source, os.R_OK):
                compiled += _compile(source, mirror)
    return compiled


def _compile(source: Path, mirror: Path) -> bool:
    own = Path(importlib.util.cache_from_source(str(source)))
    cached = mirror / "__pycache__" / own.name
    if _is_fresh(cached, source):
        return False
    cached.unlink(missing_ok=True)
    if _is_fresh(own, source):
        return False
    try:
        py_compile.compile(str(source), str(cached), doraise=True)
    except py_compile.PyCompileError:  # a template, or an example for another version
        return False
    return True


def _is_fresh(bytecode: Path, source: Path) -> bool:
    """The header is PEP 552's. Whoever checks by hash keeps their own bytecode right."""
    with contextlib.suppress(OSError, struct.error), bytecode.open("rb") as file:
        magic, by_hash, time, size = struct.unpack("<4sIII", file.read(16))
        now = source.stat()
        same = by_hash or (time, size) == (int(now.st_mtime) & 0xFFFFFFFF, now.st_size)
        return magic == importlib.util.MAGIC_NUMBER and bool(same)
    return False


def _end_with_stdin() -> None:
    """By SIGIO, which does not wait for a long file to be compiled."""
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:
        sys.exit()


def main() -> None:
    # Leaves the server with only its jails for children. A container's pid 1 would adopt it again.
    if os.getppid() != 1 and os.fork():
        os._exit(0)
    _end_with_stdin()
    os.nice(10)
    os.umask(0o022)
    warnings.simplefilter("ignore")
    folder, compiled = Path(sys.argv[1]), 0
    with (folder / "done").open("a+") as done:
        fcntl.flock(done, fcntl.LOCK_EX)  # another server may be at it
        done.seek(0)
        earlier = done.read().splitlines()
        for tree in json.loads(sys.argv[2]):
            if (line := json.dumps(tree)) not in earlier:
                compiled += compile_tree(tree[0], tree[1], folder / "files")
                print(line, file=done, flush=True)
    print(compiled)


if __name__ == "__main__":
    main()
