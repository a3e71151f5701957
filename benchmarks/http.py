"""HTTP beside gRPC, and the server's memory under a file of 1 GiB: `python -m benchmarks.http`."""

import http.client
import statistics
import threading
import time

import psutil

from executor import Client
from tests.support import MIB, start_server

from .interfaces import post
from .timing import in_turns

_FILE_MIB = 1024


def _calls(connection: http.client.HTTPConnection, client: Client) -> None:
    with client.session() as session:
        for work, fields, run in (
            ("print(1)", {}, client.run),
            ("print(1) in a session", {"sessionId": session.id}, session.run),
        ):
            times = in_turns(
                lambda f=fields: post(connection, "/v1/execute", code="print(1)", **f),
                lambda run=run: run("print(1)"),
                rounds=200,
            )
            ours, theirs = map(statistics.median, times)
            print(f"{work:24}HTTP {ours:.2f} ms, gRPC {theirs:.2f} ms: {ours / theirs:.2f}x")


def _file(connection: http.client.HTTPConnection, server: psutil.Process) -> None:
    limits = {"memoryBytes": 3 * _FILE_MIB * MIB}
    session = f"/v1/sessions/{post(connection, '/v1/sessions', limits=limits)['session']['id']}"
    chunk = bytes(MIB)
    for method, body in (("PUT", (chunk for _ in range(_FILE_MIB))), ("GET", None)):
        sizes, done = [server.memory_info().rss], threading.Event()

        def sample(sizes: list[int] = sizes, done: threading.Event = done) -> None:
            while not done.wait(0.01):
                sizes.append(server.memory_info().rss)

        threading.Thread(target=sample, daemon=True).start()
        started = time.perf_counter()
        connection.request(method, f"{session}/files/large", body)
        reply = connection.getresponse()
        received = sum(map(len, iter(lambda reply=reply: reply.read(MIB), b"")))
        assert reply.status == 200 and (body or received == _FILE_MIB * MIB)
        done.set()
        speed, grown = _FILE_MIB / (time.perf_counter() - started), (max(sizes) - sizes[0]) / MIB
        print(f"{method + ' of 1 GiB':24}{speed:.0f} MiB/s, the server grew by {grown:.1f} MiB")


def main() -> None:
    with start_server("--http-listen", "127.0.0.1:0") as server, Client(server.address) as client:
        connection = http.client.HTTPConnection(server.logged("serving")[0]["http_address"])
        _calls(connection, client)
        _file(connection, psutil.Process(server.process.pid))


if __name__ == "__main__":
    main()
