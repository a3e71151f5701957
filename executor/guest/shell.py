"""IPython's shell, with all that it shows sent to the server."""

import atexit
import base64
import json
import sys
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from . import bash, channel, failure, plots
from .wire import Kind

_BINARY = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_MOST_FORMS = 16


def show_value(shell: InteractiveShell, value: object) -> None:
    """Sends the value of a cell's last expression."""
    if value is None:
        return
    shell.user_ns["_"] = value
    if type(value) in (int, str, bool) or plots.was_just_shown(value):
        forms = {"text/plain": repr(value)}
    else:
        forms = shell.display_formatter.format(value)[0]  # type: ignore[union-attr]
    if "text/plain" in forms:
        channel.send(Kind.RESULT, channel.fit(forms["text/plain"], channel.text_bytes))
    if forms.keys() - {"text/plain"}:
        _send(Kind.VALUE_DISPLAY, forms)


def _send(kind: Kind, forms: dict[str, Any]) -> None:
    if "image/png" in forms:
        forms.pop("image/jpeg", None)  # PIL offers the one picture in both
    fields = []
    for mime, data in list(forms.items())[:_MOST_FORMS]:
        if isinstance(data, str):
            data = base64.b64decode(data) if mime in _BINARY else channel.encode_text(data)
        elif not isinstance(data, bytes):
            data = json.dumps(data, default=repr).encode()
        fields += [mime.encode(), data]
    if fields:
        channel.send_display(kind, fields)


class _Publisher(DisplayPublisher):
    def publish(self, data: dict[str, Any], *_: Any, **__: Any) -> None:  # type: ignore[override]
        _send(Kind.DISPLAY, dict(data))

    def clear_output(self, wait: bool = False) -> None:
        """What was sent cannot be taken back."""


class _Hook(DisplayHook):
    """Serves the magics that run a cell of their own."""

    def __call__(self, result: object = None) -> None:
        show_value(self.shell, result)  # type: ignore[arg-type]


class Shell(InteractiveShell):
    # Set when a magic has caught an exception, and reported it in place of raising.
    exit_code = 0

    @classmethod
    def create(cls) -> "Shell":
        config = Config()
        config.HistoryManager.enabled = False
        shell = cls.instance(
            config=config,
            colors="nocolor",
            automagic=False,
            cache_size=0,
            display_page=True,
            display_pub_class=_Publisher,
            displayhook_class=_Hook,
        )
        atexit.unregister(shell.atexit_operations)
        # Python's own are right here. IPython's `open` refuses descriptors 0 to 2.
        for name in ("exit", "quit", "open"):
            shell.user_ns.pop(name, None)
        return shell

    def init_virtualenv(self) -> None:
        """The interpreter is the environment's own."""

    def system(self, cmd: str) -> None:
        self.user_ns["_exit_code"] = bash.run_command(self.var_expand(cmd, depth=1))

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        if error := (exc_tuple or sys.exc_info())[1]:
            self.exit_code = failure.report(error, to_stderr=False)

    def showsyntaxerror(self, *_: Any, **__: Any) -> None:
        self.showtraceback()

    def enable_gui(self, gui: object = None) -> None:
        """There is no screen."""

    def enable_matplotlib(self, gui: object = None) -> tuple[None, str]:
        """Figures always come back inline."""
        return None, "inline"
