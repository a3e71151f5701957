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

from . import environment, plots
from .shell import Shell, show_value

# A model that runs out of tokens, or stops at the fence, leaves it open.
_FENCED = re.compile(r"(`{3,})[^`\n]*\n(.*?)\1?", re.DOTALL)
_FUTURE = __future__.annotations.compiler_flag

_shell: Shell
_numbers = itertools.count(1)
_flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def prepare() -> None:
    """Runs in the template."""
    global _shell
    environment.prepare()
    _shell = Shell.create()
    plots.connect(_shell)
    sitecustomize.when_imported("pandas", _widen_tables)
    sys.argv = [""]
    sys.path[0] = ""
    # Formatters and magics load parts of themselves at first use.
    _shell.forms_of([{0: 0.5}])
    _shell.to_python("!true")


def warm_up() -> None:
    """Runs in a worker that waits: copies the pages that any cell writes to."""
    for part in _compile("_ = [1]\nprint(end='')", "<warm-up>"):
        eval(part, {})
    del linecache.cache["<warm-up>"]


def remove_shell() -> None:
    """Leaves nothing that would make a script think it is in a notebook."""
    Shell.clear_instance()
    plots.disconnect()
    sitecustomize.forget(_widen_tables)
    for name in ("__IPYTHON__", "display", "get_ipython"):
        vars(builtins).pop(name, None)
    for name in ("ps1", "ps2", "ps3"):
        vars(sys).pop(name, None)
    sys.displayhook = sys.__displayhook__
    if pandas := sys.modules.get("pandas"):
        for option in _TABLE_OPTIONS:
            pandas.reset_option(option)


def unwrap(code: str) -> str:
    """Removes a byte order mark, and a Markdown fence around the whole text."""
    code = code.removeprefix("\ufeff")
    fenced = _FENCED.fullmatch(code.strip()) if "```" in code else None
    return fenced[2] if fenced else code


def run(code: str) -> int:
    parts = _compile(unwrap(code), f"<cell {next(_numbers)}>")
    _shell.exit_code = 0
    try:
        show_value(_shell, _evaluate(parts, "asyncio.run(" in code))
    except BaseException:
        # A figure that was left half made must not hide the cell's own error.
        with contextlib.suppress(Exception):
            plots.finish_cell()
        raise
    plots.finish_cell()
    return _shell.exit_code


def _compile(source: str, name: str) -> list[CodeType]:
    """Returns parts to evaluate in turn. The value of the last is the one to show."""
    global _flags
    source = source.replace("\r\n", "\n")
    tree = None
    # IPython's transformations are slow, so only code that needs them gets them.
    with contextlib.suppress(SyntaxError):
        tree = _parse(source, name)
    try:
        if tree is None:
            source = _shell.to_python(source)
            tree = _parse(source, name)
        # Not splitlines(), which also splits where Python does not.
        lines = [f"{line}\n" for line in source.split("\n")]
        linecache.cache[name] = (len(source), None, lines, name)

        body, last = tree.body, []
        final = body[-1] if body else None
        if isinstance(final, ast.Expr) and not _ends_in_semicolon(final, lines):
            body, last = body[:-1], [final.value]
        parts = []
        # asyncio.run must stay outside the loop that another statement's await needs.
        apart = "await" in source and "asyncio.run(" in source
        for group in filter(None, [[statement] for statement in body] if apart else [body]):
            parts.append(compile(ast.Module(group, []), name, "exec", _flags, dont_inherit=True))
            _flags |= parts[-1].co_flags & _FUTURE
        for value in last:
            parts.append(compile(ast.Expression(value), name, "eval", _flags, dont_inherit=True))
    except SyntaxError as error:
        # IPython's tokenizer names no file, and the compiler has only the tree.
        error.filename = name
        error.text = error.text or linecache.getline(name, error.lineno or 0) or None
        raise
    return parts


def _parse(source: str, name: str) -> ast.Module:
    tree = compile(source, name, "exec", _flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    return tree


def _ends_in_semicolon(final: ast.stmt, lines: list[str]) -> bool:
    line = "".join(lines[(final.end_lineno or 1) - 1 :][:1])
    return line.encode()[final.end_col_offset :].lstrip().startswith(b";")


def _evaluate(parts: list[CodeType], runs_own_loop: bool) -> Any:
    """The loop runs only under a top-level await, so that other cells can call asyncio.run."""
    value = None
    if not runs_own_loop:
        for part in parts:
            if part.co_flags & inspect.CO_COROUTINE:
                # All of them, since asyncio.create_task needs a running loop too.
                return _run_in_loop(parts)
    for part in parts:
        awaits = part.co_flags & inspect.CO_COROUTINE
        value = _run_in_loop([part]) if awaits else eval(part, _shell.user_ns)
    return value


async def _await_in_turn(parts: list[CodeType]) -> Any:
    for part in parts:
        value = eval(part, _shell.user_ns)
        if part.co_flags & inspect.CO_COROUTINE:
            value = await value
    return value


def _run_in_loop(parts: list[CodeType]) -> Any:
    loop = _event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(_await_in_turn(parts))
    try:
        return loop.run_until_complete(task)
    finally:
        # After an interrupt, the rest of this cell must not run during a later one.
        if task.cancel():
            loop.run_until_complete(asyncio.wait([task]))
        if not task.cancelled():
            task.exception()
        # One more turn, or the task's order to stop the loop might stop a later cell.
        loop.stop()
        loop.run_forever()


def _event_loop() -> asyncio.AbstractEventLoop:
    if _new_event_loop().is_closed():
        _new_event_loop.cache_clear()
    return _new_event_loop()


_new_event_loop = functools.cache(asyncio.new_event_loop)
_TABLE_OPTIONS = {"display.max_columns": 200, "display.expand_frame_repr": False}


def _widen_tables(pandas: Any) -> None:
    for option, value in _TABLE_OPTIONS.items():
        pandas.set_option(option, value)
