"""Shows each matplotlib figure exactly once, whichever backend the code picks."""

import io
import sys
import weakref
from collections.abc import Callable
from typing import Any

# Sends a display. Unset until matplotlib is loaded, and in a script.
_publish: Callable[[dict[str, Any]], None] | None = None
# The picture last sent of each figure, during this cell.
_sent: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
_in_script = False


def connect(shell: Any) -> None:
    global _publish
    manager = sys.modules["matplotlib.backend_bases"].FigureManagerBase
    manager.show = lambda self: _show(self.canvas.figure)
    manager.pyplot_show = classmethod(lambda _, **__: _show_open_figures())
    if not _in_script:
        _publish = shell.display_pub.publish
        figure = sys.modules["matplotlib.figure"].Figure
        shell.display_formatter.formatters["image/png"].for_type(figure, _render_to_send)


def disconnect() -> None:
    global _publish, _in_script
    _publish, _in_script = None, True


def finish_cell() -> None:
    try:
        _show_open_figures()
    finally:
        _sent.clear()


def was_just_shown(value: object) -> bool:
    """Whether this is a figure that this cell has sent, and has not changed since."""
    sent = next((png for figure, png in _sent.items() if figure is value), None)
    return sent is not None and sent == render(value)


def render(figure: Any) -> bytes | None:
    if not (figure.axes or figure.get_children()[1:]):  # the first child is the background
        return None
    png = io.BytesIO()
    # Past level 3, compression takes a fifth of a plot's time to save a tenth of its size.
    options = {"compress_level": 3}
    figure.savefig(png, format="png", dpi="figure", bbox_inches="tight", pil_kwargs=options)
    return png.getvalue()


def _render_to_send(figure: Any) -> bytes | None:
    if png := render(figure):
        _sent[figure] = png
    return png


def _show(figure: Any) -> None:
    earlier = _sent.get(figure)
    if _publish and (png := _render_to_send(figure)) and png != earlier:
        _publish({"image/png": png, "text/plain": repr(figure)})


def _show_open_figures() -> None:
    if not _publish or not (helpers := sys.modules.get("matplotlib._pylab_helpers")):
        return
    try:
        for _, manager in sorted(helpers.Gcf.figs.items()):
            _show(manager.canvas.figure)
    finally:
        # Also after a failure, or a figure that cannot be drawn would fail every later cell.
        helpers.Gcf.destroy_all()
