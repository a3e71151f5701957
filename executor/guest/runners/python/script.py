"""Runs code as `python main.py` would."""

import builtins
import importlib.machinery
import os
import sys
import types

from ...protocol import places
from . import cell

_PATH = f"{places.WORKSPACE}/{places.SCRIPT_NAME}"
# What every interpreter has loaded before it runs a script.
_AT_START = frozenset({"abc", "codecs", "encodings", "io", "os", "site", "stat"})


def run(_: str) -> int:
    """The server has put the code into the workspace."""
    cell.remove_shell()
    _unload_shadowed_modules()
    main = types.ModuleType("__main__")
    vars(main).update(
        __file__=_PATH,
        __cached__=None,
        __annotations__={},
        __builtins__=builtins,
        __loader__=importlib.machinery.SourceFileLoader("__main__", _PATH),
    )
    sys.modules["__main__"] = main
    sys.argv = [places.SCRIPT_NAME]
    sys.path[0] = places.WORKSPACE
    # The request held text, so a coding line must not have it decoded a second time.
    with open(_PATH, "rb") as file:
        program = compile(file.read().decode("utf-8-sig"), _PATH, "exec", dont_inherit=True)
    exec(program, vars(main))
    return 0


def _unload_shadowed_modules() -> None:
    """A script's own `statistics.py` comes before a library that the template has loaded."""
    for entry in os.listdir(places.WORKSPACE):
        name = entry.removesuffix(".py")
        if name not in sys.modules or name in _AT_START or name in sys.builtin_module_names:
            continue
        if name != entry or os.path.exists(f"{places.WORKSPACE}/{entry}/__init__.py"):
            for loaded in [key for key in sys.modules if key.partition(".")[0] == name]:
                del sys.modules[loaded]
