import os
import pty
import select
import subprocess
import sys
import termios
from contextlib import ExitStack

import pytest

COMMAND = [sys.executable, "-m", "executor"]


@pytest.fixture(autouse=True)
def _in_a_new_folder_with_a_named_server(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EXECUTOR_ADDRESS", server.address)
    monkeypatch.delenv("EXECUTOR_SESSION", raising=False)


@pytest.fixture
def named_session(session, monkeypatch):
    monkeypatch.setenv("EXECUTOR_SESSION", session.id)
    return session


@pytest.fixture
def cli():
    def cli(*arguments, stdin=""):
        return subprocess.run([*COMMAND, *arguments], input=stdin, capture_output=True, text=True)

    return cli


class Terminal:
    """The command on a pseudo-terminal."""

    def __init__(self, arguments):
        self._keyboard, device = pty.openpty()
        termios.tcsetwinsize(device, (40, 120))
        self._unread = b""
        self.process = subprocess.Popen(
            # Makes it the controlling terminal, which is what turns Ctrl-C into a signal.
            ["setsid", "--ctty", *COMMAND, *arguments],
            stdin=device,
            stdout=device,
            stderr=device,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        )
        os.close(device)

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def expect(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._keyboard], [], [], 60)[0], self._unread
            self._unread += os.read(self._keyboard, 1 << 16)
        self._unread = self._unread.partition(text.encode())[2]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)


@pytest.fixture
def terminal():
    with ExitStack() as stack:

        def start(*arguments):
            started = Terminal(arguments)
            stack.callback(started.close)
            return started

        yield start
