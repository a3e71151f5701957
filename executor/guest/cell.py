"""Runs code as a notebook runs a cell.

IPython supplies the syntax of magics, the magics themselves and the rich forms of values. Plain
Python is compiled and run right here: in a new fork, IPython's `run_cell` alone takes 2 ms.
"""

import __future__

import ast
import asyncio
import builtins
import contextlib
import functools
import inspect
import itertools
import linecache
import re
import sys
from types import CodeType
from typing import Any

import sitecustomize  # type: ignore[import-not-found]

from . import plots
from .shell import Shell, show_value

_FENCED = re.compile(r"(`{3,})[\w+-]*[ \t]*\r?\n(.*)\1", re.DOTALL)
_FUTURE = __future__.annotations.compiler_flag

_shell: Shell
_numbers = itertools.count(1)
_flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def prepare() -> None:
    """Runs in the template."""
    global _shell
    _shell = Shell.create()
    sitecustomize.when_imported("matplotlib.figure", lambda _: plots.connect(_shell))
    sitecustomize.when_imported("pandas", _widen_tables)
    sys.argv = [""]
    sys.path[0] = ""
    # Formatters and magics load parts of themselves at first use.
    _shell.display_formatter.format([{0: 0.5}])
    _shell.transform_cell("!true")


def warm_up() -> None:
    """Runs in a worker that waits: copies the pages that any cell writes to."""
    for part in _compile("_ = [1]\nprint(end='')", "<warm-up>"):
        eval(part or "None", {})
    del linecache.cache["<warm-up>"]


def remove_shell() -> None:
    """Leaves nothing that would make a script think it is in a notebook."""
    Shell.clear_instance()
    plots.disconnect()
    sitecustomize.forget(_widen_tables)
    for name in ("__IPYTHON__", "display", "get_ipython"):
        vars(builtins).pop(name, None)
    if pandas := sys.modules.get("pandas"):
        for option in _TABLE_OPTIONS:
            pandas.reset_option(option)


def unwrap(code: str) -> str:
    """Removes a byte order mark, and a Markdown fence around the whole text."""
    code = code.removeprefix("\ufeff")
    fenced = _FENCED.fullmatch(code.strip()) if "```" in code else None
    return fenced[2] if fenced else code


def run(code: str) -> int:
    statements, last = _compile(unwrap(code), f"<cell {next(_numbers)}>")
    _shell.exit_code = 0
    try:
        value = None
        for part in (statements, last):
            if part is not None:
                value = _evaluate(part)
        if last is not None:
            show_value(_shell, value)
    finally:
        plots.finish_cell()
    return _shell.exit_code


def _compile(source: str, name: str) -> tuple[CodeType | None, CodeType | None]:
    """Returns the statements, and apart from them a last expression whose value is shown."""
    global _flags
    source = source.replace("\r\n", "\n")
    tree = None
    # IPython's transformations also reach into strings, so only code that needs them gets them.
    with contextlib.suppress(SyntaxError):
        tree = _parse(source, name)
    if tree is None:
        source = _shell.transform_cell(source)
        tree = _parse(source, name)
    # Not splitlines(), which also splits where Python does not.
    lines = [f"{line}\n" for line in source.split("\n")]
    linecache.cache[name] = (len(source), None, lines, name)

    final = tree.body[-1] if tree.body else None
    shown = isinstance(final, ast.Expr) and not _ends_in_semicolon(final, lines)
    statements = last = None
    if body := tree.body[:-1] if shown else tree.body:
        statements = compile(ast.Module(body, []), name, "exec", _flags, dont_inherit=True)
        _flags |= statements.co_flags & _FUTURE
    if shown and isinstance(final, ast.Expr):
        last = compile(ast.Expression(final.value), name, "eval", _flags, dont_inherit=True)
    return statements, last


def _parse(source: str, name: str) -> ast.Module:
    tree = compile(source, name, "exec", _flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    return tree


def _ends_in_semicolon(final: ast.stmt, lines: list[str]) -> bool:
    line = "".join(lines[(final.end_lineno or 1) - 1 :][:1])
    return line.encode()[final.end_col_offset :].lstrip().startswith(b";")


def _evaluate(part: CodeType) -> Any:
    value = eval(part, _shell.user_ns)
    if not part.co_flags & inspect.CO_COROUTINE:
        return value
    # The loop runs only under a top-level await, so other cells can call asyncio.run.
    loop = _event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(value)
    try:
        return loop.run_until_complete(task)
    finally:
        # After an interrupt, the rest of this cell must not run during a later one.
        if task.cancel():
            loop.run_until_complete(asyncio.wait([task]))
        if not task.cancelled():
            task.exception()


def _event_loop() -> asyncio.AbstractEventLoop:
    if _new_event_loop().is_closed():
        _new_event_loop.cache_clear()
    return _new_event_loop()


_new_event_loop = functools.cache(asyncio.new_event_loop)
_TABLE_OPTIONS = {"display.max_columns": 200, "display.expand_frame_repr": False}


def _widen_tables(pandas: Any) -> None:
    for option, value in _TABLE_OPTIONS.items():
        pandas.set_option(option, value)
