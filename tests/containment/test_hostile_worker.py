"""The code shares the worker's process, so it can say anything to the server."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from executor.v1 import executor_pb2 as pb
from tests.support import MIB, PATIENCE, duration

FORGE = """
import os, sys, time
wire = sys.modules['_executor.protocol.wire']
Kind = wire.Kind
def raw(data):
    while data: data = data[os.write(1001, data):]
def send(kind, *fields): raw(wire.encode(kind, *fields))
"""
SHORT = {"timeout": duration(PATIENCE)}


@pytest.mark.parametrize(
    "forgery",
    [
        "raw(b'\\xff' * 100)",
        "raw(bytes([Kind.RESULT]) + b'\\xff\\xff\\xff\\x7f')",
        "send(Kind.DONE)",
        "send(Kind.DONE, b'text')",
        "send(Kind.DONE, b'99999')",
        "send(Kind.DONE, b'-200')",
        "send(Kind.ERROR, b'one field')",
        "send(Kind.DISPLAY, b'odd')",
        "send(Kind.RUN)",
        "send(Kind.SAVED, b'0', b'0')",
        "raw(wire.encode(Kind.CLIPPED) * 100_000)",
    ],
)
def test_nonsense_ends_only_that_worker(api_session, forgery):
    response = api_session.run(f"{FORGE}\nprint('before')\n{forgery}\ntime.sleep(60)")
    assert (response.status, response.state_lost) == (pb.STATUS_CRASHED, True)
    assert response.stdout == "before\n" and api_session.value("6 * 7") == 42


def test_forged_text_is_made_valid_and_fits(api):
    code = f"""{FORGE}
send(Kind.RESULT, b'\\xfe' * 60_000)
send(Kind.ERROR, *[b'\\xed\\xa0\\x80' * 20_000] * 3)
send(Kind.DISPLAY, b'image/\\xff\\n' * 100, b'x', b'text/plain', b'\\xfe' * 1000)
send(Kind.DONE, b'-64')
time.sleep(60)
"""
    response = api.run(code, max_response_bytes=64 << 10)
    assert response.ByteSize() <= 64 << 10 and "\ufffd" in response.result


def test_forged_end_gains_no_time(api_session):
    api_session.run(f"{FORGE}\nsend(Kind.DONE, b'0')\nsum(range(10**13))")
    response = api_session.run("1", limits=SHORT)
    assert (response.status, response.state_lost) == (pb.STATUS_TIME_LIMIT, True)


def test_forged_end_does_not_undo_a_limit(api):
    code = f"{FORGE}\ntry: time.sleep(60)\nexcept BaseException: send(Kind.DONE, b'0')"
    assert api.run(code, limits=SHORT).status == pb.STATUS_TIME_LIMIT


def test_idle_session_cannot_park_a_frame_in_the_server(api_session):
    half_a_frame = "wire.encode(Kind.RESULT, bytes(2 << 20))[:1 << 20]"
    first = api_session.run(f"{FORGE}\nraw(wire.encode(Kind.DONE, b'0') + {half_a_frame})")
    assert first.state_lost or api_session.run("1").state_lost


ABUSE = {
    "output": "while True: os.write(1, b'\\xfe' * 65536); os.write(2, b'x')",
    "displays": "while True: send(Kind.DISPLAY, b'text/html', bytes(1 << 20))",
    "values": "while True: send(Kind.RESULT, bytes(3 << 20))",
    "names": "for n in range(30_000): os.mknod(f'{n:0250}')",
    "depth": "for _ in range(5000): os.mkdir('d' * 200); os.chdir('d' * 200)",
    "sparse": "for n in range(500): open(str(n), 'w').truncate(1 << 40)",
    "links": "open('0', 'wb').write(bytes(1 << 20))\nfor n in range(1, 5000): os.link('0', str(n))",
    "deaf": "os.closerange(0, 1024); time.sleep(60)",
    "pipe lock": "import socket; a, b = socket.socketpair(); os.sendfile(1, a.fileno(), None, 1)",
    "pipe thief": "reader = open('/dev/stdout', 'rb', 0)\nwhile True: print(1); reader.read(9)",
}


@pytest.mark.parametrize("name", ABUSE)
def test_abuse_is_answered_and_the_server_stays_small(server, api_session, name):
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        abuse = pool.submit(server.api.run, FORGE + ABUSE[name], limits=SHORT)
        while not abuse.done():
            assert api_session.value("6 * 7") == 42
            assert process.memory_info().rss - before < 96 * MIB
    assert abuse.result().status and abuse.result().ByteSize() <= 4 * MIB
