"""Reads the REPL's cells: from an editing prompt on a terminal, else line by line."""

import codeop
import sys
import warnings
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

INDENT = "    "


def cells() -> Iterator[str]:
    return _typed_cells() if sys.stdin.isatty() else _piped_cells()


def is_complete(code: str) -> bool:
    """As at Python's own prompt, a block ends with an empty line."""
    body, _, last = code.rpartition("\n")
    if code.startswith("%%"):
        return not last.strip()
    try:
        with warnings.catch_warnings(action="ignore"):
            return codeop.compile_command(code if last.strip() else body + "\n") is not None
    except (SyntaxError, ValueError, OverflowError):
        # A mistake, or IPython's syntax. The sandbox will tell which, once the block has ended.
        return not (body and last.strip() and last[0].isspace())


def _typed_cells() -> Iterator[str]:
    keys = KeyBindings()

    @keys.add("enter")
    def submit_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.on_last_line and is_complete(buffer.text):
            buffer.validate_and_handle()
        else:
            opens_block = buffer.document.current_line_before_cursor.rstrip().endswith(":")
            buffer.newline(copy_margin=True)
            buffer.insert_text(INDENT * opens_block)

    @keys.add("tab")
    def indent(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text(INDENT)

    @keys.add("backspace")
    def dedent_or_delete(event: KeyPressEvent) -> None:
        before = event.current_buffer.document.current_line_before_cursor
        in_margin = before.isspace() and before.endswith(INDENT)
        event.current_buffer.delete_before_cursor(len(INDENT) if in_margin else 1)

    prompt = PromptSession[str](
        ">>> ", multiline=True, prompt_continuation="... ", key_bindings=keys
    )
    while True:
        try:
            yield prompt.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _piped_cells() -> Iterator[str]:
    lines: list[str] = []
    for line in sys.stdin:
        lines.append(line.rstrip("\r\n"))
        if is_complete(code := "\n".join(lines)):
            lines.clear()
            yield code
    yield "\n".join(lines)
