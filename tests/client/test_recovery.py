"""Broken connections, a full server, and callers that give up."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

from executor import (
    AsyncClient,
    Client,
    ConnectionFailedError,
    Output,
    Result,
    SandboxLostError,
    ServerBusyError,
    Started,
)
from tests.support import start_server, wait_until

# Its output has a text that the request lacks, so that the relay can cut at the answer.
COUNT = "runs.append(1); print('MARK' * 2)"
LINGER = "import time; x = 1; open('started', 'w').close(); print(x); time.sleep(600)"


@pytest.mark.parametrize("lost", [b"runs.append", b"MARKMARK"], ids=["request", "response"])
def test_a_session_call_survives_a_break_and_runs_once(connect, relay, lost):
    with connect(relay.address).session() as session:
        session.run("runs = []")
        relay.cut_at(lost)
        assert session.run(COUNT).stdout == "MARKMARK\n"
        assert relay.cuts == 1
        assert session.run("runs").result == "[1]"


def test_a_broken_stream_gives_each_piece_of_output_once(connect, relay):
    code = "import time; runs.append(1); print('é', flush=True); time.sleep(0.3); print('b'); 7"
    with connect(relay.address).session() as session:
        session.run("runs = []")
        events = []
        for event in session.stream(code):
            events.append(event)
            if isinstance(event, Output) and not relay.cuts:
                relay.cut()
        first, *output, last = events
        assert isinstance(first, Started) and isinstance(last, Result)
        assert "".join(event.text for event in output) == "é\nb\n"
        assert session.run("runs").result == "[1]"


def test_calls_that_break_together_never_run_twice(relay):
    def attempt(name):
        # The server keeps only the last answer, and says so of the others.
        with suppress(SandboxLostError):
            session.run(f"runs.append({name}); time.sleep(0.3 if len(runs) == 1 else 0)")

    with Client(relay.address) as client, client.session() as session:
        session.run("import time; runs = []")
        # The first answer is lost. By the retry, the calls queued behind it have finished too.
        relay.cut_at(b"tool_exec_")
        with ThreadPoolExecutor() as pool:
            list(pool.map(attempt, range(4)))
        assert session.run("sorted(runs)").result == "[0, 1, 2, 3]"


def test_a_call_without_a_session_is_not_repeated(connect, relay):
    client = connect(relay.address)
    relay.cut_at(b"MARKMARK")
    with pytest.raises(ConnectionFailedError, match=relay.address):
        client.run("print('MARK' * 2)")
    relay.cut_at(b"MARKMARK")
    with pytest.raises(ConnectionFailedError):
        list(client.stream("print('MARK' * 2)"))


def test_transfers_survive_a_break(connect, relay, tmp_path):
    content = bytes(3 << 20) + b"CUT" * 100 + bytes(3 << 20)
    with connect(relay.address).session() as session:
        relay.cut_at(b"CUT")
        session.upload(content, "file")
        relay.cut_at(b"CUT")
        session.download("file", tmp_path / "file")
    assert relay.cuts == 2
    assert (tmp_path / "file").read_bytes() == content


def test_retries_end_when_the_server_stays_away(connect, relay, client):
    session = connect(relay.address, retry_for=0.3).session()
    relay.close()
    with pytest.raises(ConnectionFailedError):
        session.run("1")
    client.attach(session.id).close()


@pytest.fixture(scope="module")
def small_server():
    with start_server("--max-sessions", "1") as server:
        yield server


def test_a_busy_server_is_retried_as_it_asks(connect, small_server):
    with Client(small_server.address) as other, other.session() as only:
        with pytest.raises(ServerBusyError) as refusal:
            connect(small_server.address, retry_for=0).session()
        assert refusal.value.retry_after > 0

        threading.Timer(0.1, only.close).start()
        with connect(small_server.address).session() as session:
            assert session.run("1").ok


def test_closing_a_stream_stops_the_code(any_session):
    events = any_session.stream(LINGER)
    next(event for event in events if isinstance(event, Output))
    events.close()
    assert any_session.run("x").result == "1"


def test_ctrl_c_stops_the_code(server, session):
    program = (
        "import sys, executor\n"
        "executor.Client(sys.argv[1]).attach(sys.stdin.readline()).run(sys.argv[2])"
    )
    command = [sys.executable, "-c", program, server.address, LINGER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as caller:
        caller.stdin.write(session.id.encode())
        caller.stdin.close()
        wait_until(session.list_files)
        caller.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in caller.stderr.read()
    assert session.run("x").result == "1"


def test_cancelling_a_task_stops_its_code_only(server, session):
    async def main():
        async with AsyncClient(server.address) as client:
            attached = await client.attach(session.id)
            running = asyncio.create_task(attached.run(LINGER))
            await asyncio.to_thread(wait_until, session.list_files)
            queued = asyncio.create_task(attached.run("x = 2"))
            await asyncio.sleep(0.1)
            queued.cancel()
            await asyncio.wait([queued])
            assert not running.done()
            running.cancel()
            await asyncio.wait([running])
            assert running.cancelled() and queued.cancelled()

    asyncio.run(main())
    assert session.run("x").result == "1"


def test_a_cancelled_upload_leaves_no_file(server, session):
    async def main():
        def cancel(done, total):
            loop.call_soon_threadsafe(upload.cancel)
            ended.wait()

        loop, ended = asyncio.get_running_loop(), threading.Event()
        async with AsyncClient(server.address) as client:
            attached = await client.attach(session.id)
            upload = asyncio.create_task(attached.upload(bytes(3 << 20), "file", progress=cancel))
            await asyncio.wait([upload])
            ended.set()
            assert upload.cancelled()

    asyncio.run(main())
    assert session.list_files() == []


def test_an_anyio_cancel_scope_stops_the_code(server, session):
    async def main():
        async with AsyncClient(server.address) as client, anyio.create_task_group() as group:
            group.start_soon((await client.attach(session.id)).run, LINGER)
            await asyncio.to_thread(wait_until, session.list_files)
            group.cancel_scope.cancel()

    asyncio.run(main())
    assert session.run("x").result == "1"
