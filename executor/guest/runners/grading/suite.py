"""Runs a Python test: linked to a program in another sandbox, or unprotected beside it."""

import ast
import builtins
import importlib
import linecache
import sys
import traceback
import types
from typing import Any

from ...protocol import places
from ...protocol.grading import FAILED, PASSED, SUITE_FAILED
from ..python import script
from .handles import Handle, reference
from .link import Link, format_error

_FILE = "<test>"
_MODULES = ("solution", "main")  # as which a test can import the program
_PROGRAM_FILE = f"{places.WORKSPACE}/{places.SCRIPT_NAME}"
_USUAL_NAMES = {"np": "numpy"}


def import_solution(code: types.CodeType, namespace: dict[str, Any]) -> None:
    """Under another name than __main__, so that what it does as a script is left out."""
    sys.modules.update(dict.fromkeys(_MODULES, sys.modules["__main__"]))
    namespace["__name__"] = _MODULES[0]
    script.execute(code, namespace)


def answer(namespace: dict[str, Any], ends: list[int]) -> int:
    """The program's side. The process ends when the test's does."""
    Link(ends, namespace).serve()
    return 1


def run_beside(test: str, namespace: dict[str, Any]) -> int:
    namespace["__name__"] = "__main__"
    return _run(test, namespace, None)


def run_linked(test: str, ends: list[int]) -> int:
    link = Link(ends, None)

    def look_up(name: str) -> Any:
        found = link.ask("name", name)
        if type(found) is Handle and name[0].isupper():
            reference(found).is_class = True
        # `except TheirError` must not catch the test's own failure.
        if isinstance(found, type) and issubclass(AssertionError, found):
            return type(name, (found,), {})
        return found

    class Builtins(dict[str, Any]):
        def __missing__(self, name: str) -> Any:
            if name.startswith("__"):
                raise KeyError(name)
            return look_up(name)

    class Solution(types.ModuleType):
        __all__ = ()  # or `import *` would let the program replace the test's names

        def __getattr__(self, name: str) -> Any:
            try:
                if not name.startswith("__"):
                    return look_up(name)
            except NameError:
                pass
            raise AttributeError(f"the program defines no {name!r}")

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.modules.update({name: Solution(name) for name in _MODULES})
    vars(main)["__builtins__"] = Builtins(vars(builtins))
    exit_code = _run(test, vars(main), link)
    if exit_code == PASSED and not link.used:
        print("The test never used the program. Does it call what it defines?", file=sys.stderr)
        return 1
    return exit_code


def _run(test: str, namespace: dict[str, Any], link: Link | None) -> int:
    sys.argv = [_FILE]
    linecache.cache[_FILE] = (len(test), None, test.splitlines(keepends=True), _FILE)
    try:
        tree = ast.parse(test.removeprefix("\ufeff"), _FILE)
        if link:
            _import_libraries(tree, namespace["__builtins__"])
        exec(compile(tree, _FILE, "exec", dont_inherit=True), namespace)
        return _run_uncalled(tree, namespace)
    except SystemExit as error:  # as unittest.main() ends
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        if _PROGRAM_FILE in files:
            raise
        return SUITE_FAILED if error.code else PASSED
    except Exception as error:
        print(format_error(error), file=sys.__stderr__)
        return FAILED if isinstance(error, AssertionError) else 1


def _import_libraries(tree: ast.Module, names: dict[str, Any]) -> None:
    """A test may use `math.isclose` and leave the import to the program, which could fake it."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name(name), attribute) if name not in names:
                if name in _USUAL_NAMES or name in sys.stdlib_module_names - {"this"}:
                    try:
                        module = importlib.import_module(_USUAL_NAMES.get(name, name))
                    except ImportError:
                        continue
                    if hasattr(module, attribute):
                        names[name] = module


def _run_uncalled(tree: ast.Module, namespace: dict[str, Any]) -> int:
    """Runs what the test only defines, and leaves to pytest or unittest to find."""
    named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    unittest, cases = sys.modules.get("unittest"), []
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        defined = namespace.get(node.name)
        if unittest and isinstance(defined, type) and issubclass(defined, unittest.TestCase):
            # Again, if the test has run it: it may have dropped the outcome.
            cases.append(unittest.defaultTestLoader.loadTestsFromTestCase(defined))
        elif node.name in named:
            continue
        elif isinstance(defined, type) and node.name.startswith("Test"):
            members = {name: None for kind in reversed(defined.__mro__) for name in vars(kind)}
            for name in members:  # inherited ones too, in the order of their definitions
                if name.startswith("test") and callable(getattr(defined, name)):
                    _call(getattr(defined(), name))
        elif node.name.startswith("test"):
            _call(defined)
    if unittest and cases:
        result = unittest.TextTestRunner().run(unittest.TestSuite(cases))
        return PASSED if result.wasSuccessful() else SUITE_FAILED
    return PASSED


def _call(test: Any) -> None:
    if isinstance(outcome := test(), types.CoroutineType):
        importlib.import_module("asyncio").run(outcome)
