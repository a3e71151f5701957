"""Puts the packages that were installed in this sandbox on `sys.path`, in each of its Pythons.

A layer is a folder like site-packages: one in the server's read-only cache, or an uploaded wheel
unpacked in the sandbox. A file lists them, and sitecustomize looks at it before each import.
"""

import contextlib
import os
import site
import sys

from sitecustomize import LAYERS, PACKAGE_CACHE  # type: ignore[import-not-found]

WHEELS = os.path.join(os.path.dirname(LAYERS), "wheels")
_PROGRAMS = os.path.join(os.path.dirname(os.path.dirname(LAYERS)), "bin")
_in_use: list[str] = []


def listed() -> list[str]:
    try:
        with open(LAYERS) as file:
            return file.read().splitlines()
    except OSError:
        return []


def record(shared: list[str] | None = None) -> None:
    """Lists the uploaded wheels, then the server's layers, which None leaves as they are."""
    if shared is None:
        shared = [layer for layer in listed() if not layer.startswith(WHEELS)]
    for folder in (WHEELS, _PROGRAMS):
        os.makedirs(folder, exist_ok=True)
    layers = [*(os.path.join(WHEELS, name) for name in sorted(os.listdir(WHEELS))), *shared]
    for programs in (os.path.join(layer, "bin") for layer in reversed(layers)):
        for name in os.listdir(programs) if os.path.isdir(programs) else ():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(_PROGRAMS, name))
            os.symlink(os.path.join(programs, name), os.path.join(_PROGRAMS, name))
    with open(partial := f"{LAYERS}.{os.getpid()}", "w") as file:
        file.write("\n".join(layers))
    os.replace(partial, LAYERS)


def try_to_record(shared: list[str]) -> None:
    """For the worker, which must outlive a full disk."""
    try:
        record(shared)
    except OSError as error:
        os.write(2, f"The packages cannot be put to use: {error}\n".encode())


def _is_layer(folder: str) -> bool:
    """Also one of the sandbox that a snapshot was taken in."""
    return os.path.dirname(folder) in (WHEELS, PACKAGE_CACHE)


def refresh() -> None:
    layers, earlier = listed(), list(_in_use)
    # The second case: the code has put back a `sys.path` from before.
    if layers == earlier and all(layer in sys.path for layer in layers):
        return
    _in_use[:] = layers
    path = [each for each in sys.path if not _is_layer(str(each))]
    # Ahead of the environment's packages, behind the standard library.
    ahead = (n for n, each in enumerate(path) if str(each).endswith("-packages"))
    at = next(ahead, len(path))
    sys.path[:] = path[:at] + layers + path[at:]
    for layer in layers:
        if layer not in earlier:
            site.addsitedir(layer)  # for its .pth files
