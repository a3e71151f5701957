"""Shows an execution to a person: the code's output on its streams, our notes on stderr."""

import sys
from collections.abc import Iterable

import click

from executor.client import Display, Event, Output, Result, Status

_ENDINGS = {
    Status.TIME_LIMIT: "stopped at the time limit (--timeout)",
    Status.CPU_LIMIT: "stopped at the CPU time limit (--cpu-time)",
    Status.MEMORY_LIMIT: "stopped at the memory limit (--memory)",
    Status.INTERRUPTED: "interrupted",
    Status.CRASHED: "the code crashed",
    Status.COMPILE_ERROR: "the code does not compile",
    Status.UNKNOWN: "ended in a way that only a newer version of this command knows",
}


def note(text: str) -> None:
    click.secho(f"executor: {printable(text)}", err=True, dim=True)


def printable(text: str) -> str:
    """Escape what a terminal would obey. The code chooses its files' names."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show(events: Iterable[Event], *, script: bool = False, end_line: bool = False) -> Result:
    """Print each event as it comes, and then how the execution ended."""
    streams = _Streams()
    for event in events:
        if isinstance(event, Output):
            streams.write(event.stream, event.text)
        elif isinstance(event, Display) and event.text and not event.image_type:
            streams.line("stdout", event.text)
    assert isinstance(event, Result), "a stream ends with its result"

    # A last value with a rich form, such as a table, has come as a display already.
    if event.result is not None and event.result not in [shown.text for shown in event.displays]:
        streams.line("stdout", event.result)
    # A script's traceback is on its stderr already, unless that was cut short.
    if event.error and (not script or event.truncated):
        streams.end_line()
        streams.line("stderr", event.error.traceback.rstrip("\n"))
    if event.status is Status.COMPILE_ERROR:
        streams.write("stderr", event.compile_output)
    if ending := _ENDINGS.get(event.status):
        streams.end_line()
        note(f"{ending}, exit code {event.exit_code}")
    if event.response.stdout_truncated:
        streams.end_line()
        note("stdout was cut short at its limit (--max-output). It ended with:")
        streams.line("stderr", "\n".join(event.stdout[-1000:].splitlines()[-5:]))
    elif event.truncated and all(file.content is not None for file in event.files):
        streams.end_line()
        note("some output was left out to stay within a limit (--max-output)")
    if end_line or event.state_lost or event.rolled_back or event.files or event.displays:
        streams.end_line()
    if event.state_lost:
        note("the interpreter was replaced: variables are gone, files are still there")
    elif event.rolled_back and event.status in _ENDINGS:
        note("variables are back as they were before this code, and files are as it left them")
    elif event.rolled_back:
        note("the session went back to an earlier state: its latest changes may be gone")
    return event


class _Streams:
    """Writes UTF-8 as the code did, whatever the locale, and knows when a line is unfinished."""

    def __init__(self) -> None:
        self._unfinished = {"stdout": False, "stderr": False}

    def write(self, name: str, text: str) -> None:
        stream = getattr(sys, name).buffer
        stream.write(text.encode())
        stream.flush()
        self._unfinished[name] = not text.endswith("\n")

    def line(self, name: str, text: str) -> None:
        self.write(name, "\n" * self._unfinished[name] + text + "\n")

    def end_line(self) -> None:
        if any(self._unfinished.values()):
            self.write("stderr", "\n")
            self._unfinished["stdout"] = False
