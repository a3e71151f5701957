"""Gives one execution its environment variables and streams."""

import io
import os
import sys
import time


def apply(encoded: bytes) -> dict[str, str | None]:
    """Sets NUL-separated NAME=value pairs, and returns the values that they replace."""
    if not encoded:
        return {}
    variables = dict(pair.split("=", 1) for pair in encoded.decode().split("\0"))
    earlier = {name: os.environ.get(name) for name in variables}
    update(dict(variables))
    return earlier


def update(variables: dict[str, str | None]) -> None:
    """Sets or removes variables, and does for this interpreter what a new one would at start."""
    for name, value in variables.items():
        earlier = os.environ.get(name)
        if value == earlier:
            continue
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
        if name == "TZ":
            time.tzset()
        elif name == "PYTHONPATH":
            sys.path[:] = [path for path in sys.path if path not in _folders(earlier)]
            sys.path[1:1] = _folders(value)
        elif name == "OMP_NUM_THREADS" and value and value.isdecimal():
            _resize_thread_pools(int(value))


def reopen_if_closed(name: str, descriptor: int) -> None:
    try:
        closed = getattr(sys, name).closed
    except ValueError:  # detached
        closed = True
    except AttributeError:
        closed = getattr(sys, name, None) is None
    if closed:
        raw = io.FileIO(descriptor, "w", closefd=False)
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _folders(path: str | None) -> list[str]:
    return [os.path.abspath(folder) for folder in (path or "").split(":") if folder]


def _resize_thread_pools(threads: int) -> None:
    """BLAS and OpenMP read their thread counts at import, which the template has done."""
    if threadpoolctl := sys.modules.get("threadpoolctl"):
        threadpoolctl.threadpool_limits(max(threads, 1))
