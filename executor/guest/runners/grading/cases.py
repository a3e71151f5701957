"""The case runner: a worker that starts a process for each case, and runs none of its code.

The server believes it about a case's exit code, and that the case has left nothing behind. So no
case may reach into it: it is not dumpable, and its children keep none of its descriptors. A case
can still kill or stop it, which fails that case.
"""

import _signal  # type: ignore[import-not-found]  # `signal` spends its time on enums
import contextlib
import functools
import gc
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn

from ...boot import linux
from ...protocol import frames, places
from ...protocol.frames import Message
from ...protocol.grading import CaseEnded, Recipe, RunCase
from ...protocol.messages import Chunk, Commit, Done, OpenFile
from ...runtime import channel, environment, preload
from ...runtime.inbox import Inbox
from .. import program
from ..python import cell, ending, failure, script
from . import residue

# Starts a case, given its test and its link. Returns its process id.
Start = Callable[[str, list[int]], int]


def serve_program(encoded: str) -> int:
    """Returns, or raises, only if the program cannot be made ready."""
    recipe: Recipe = json.loads(encoded)
    if recipe["command"]:
        with program.installed(recipe) as installed:
            _serve(lambda test, link: installed.start())
    code, namespace = script.load()
    sys.argv += recipe["arguments"]
    _serve(functools.partial(_fork, functools.partial(_run_python, code, namespace)))


def serve_tests(_: str) -> int:
    """Each case is a test, linked to a program in another sandbox."""
    from . import suite

    cell.remove_shell()
    sys.path[0] = places.WORKSPACE
    _serve(functools.partial(_fork, suite.run_linked))


def _serve(start: Start) -> NoReturn:
    linux.set_dumpable(False)
    residue.adopt_orphans()
    _signal.signal(_signal.SIGINT, lambda *_: None)
    environment.buffer_output()
    inbox, baseline = Inbox(), residue.Baseline()
    channel.send(Done(0))
    try:
        for id, order, link in _orders():
            answer: Message
            if isinstance(order, RunCase):
                stdin, inbox.stdin = inbox.stdin, None
                baseline.settle()
                answer = CaseEnded(_run_case(start, order, stdin, link), baseline.holds())
            elif isinstance(order, Commit):
                answer = inbox.commit(order.keep)
            else:
                if isinstance(order, OpenFile):
                    inbox.open(order)
                elif isinstance(order, Chunk):
                    inbox.write(order.data)
                continue
            os.write(places.TO_SERVER, frames.encode(id, answer))
    finally:
        os._exit(1)


def _orders() -> Iterator[tuple[int, Message, list[int]]]:
    server, decoder = socket.socket(fileno=places.FROM_SERVER), frames.Decoder(1 << 30)
    link: list[int] = []
    while True:
        data, passed, _, _ = server.recvmsg(1 << 16, socket.CMSG_SPACE(8))
        if not data:
            return
        for _, _, ends in passed:
            link += memoryview(ends).cast("i")
        for id, order in decoder.feed(data):
            yield id, order, link
            if isinstance(order, RunCase):
                link = []


def _run_case(start: Start, order: RunCase, stdin: int | None, link: list[int]) -> int:
    if stdin is None:
        stdin = os.open("/tmp", os.O_RDWR | os.O_TMPFILE, 0o600)
        os.pwrite(stdin, order.stdin, 0)
    else:
        os.lseek(stdin, 0, os.SEEK_SET)
    os.dup2(stdin, 0)
    os.close(stdin)
    pid = start(order.test, link)
    for end in link:
        os.close(end)
    while (ended := os.wait())[0] != pid:
        pass  # an orphan of the case's
    residue.end_processes()
    os.ftruncate(0, 0)
    return os.waitstatus_to_exitcode(ended[1])


def _fork(run: Callable[[str, list[int]], int], test: str, link: list[int]) -> int:
    if pid := os.fork():
        return pid
    exit_code = 1
    try:
        gc.freeze()  # so that the end of the program finalizes only its own objects
        linux.close_all_but(0, 1, 2, *link)
        linux.set_dumpable(True)
        os.setpgid(0, 0)
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)
        preload.after_fork(new_home=False)
        try:
            exit_code = run(test, link)
        except BaseException as error:
            exit_code = failure.report(error, to_stderr=True)
        try:
            ending.finish()
        finally:
            for stream in (sys.stdout, sys.stderr, sys.__stdout__):
                with contextlib.suppress(Exception):
                    stream.flush()  # type: ignore[union-attr]
    finally:
        os._exit(exit_code)


def _run_python(code: CodeType, namespace: dict[str, Any], test: str, link: list[int]) -> int:
    if not (test or link):
        return script.execute(code, namespace)
    from . import suite

    suite.import_solution(code, namespace)
    return suite.answer(namespace, link) if link else suite.run_beside(test, namespace)
