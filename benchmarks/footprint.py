"""What the server itself takes: to start, while idle, and while a large file passes."""

import contextlib
import functools
import http.client
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from executor import Client, Limits
from tests.support import MIB, Server, start_server

from .timing import Action, Row

_FILE_MIB = 1024


def peak_mib(server: Server, action: Action) -> float:
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    action()
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def idle(_: Server, __: Client) -> Iterator[Row]:
    least = _start("none")
    for preload in ("data", "full"):
        for (work, unit), ours in _start(preload).items():
            theirs = least[work, unit]
            yield Row(
                f"{work}, --preload {preload}", "none", unit, ours, theirs, ours / theirs, None
            )


def _start(preload: str) -> dict[tuple[str, str], float]:
    started = time.perf_counter()
    with start_server("--preload", preload) as server:
        serving = time.perf_counter() - started
        server.wait_for_templates(preload)
        loaded = time.perf_counter() - started
        time.sleep(2)
        processes = psutil.Process(server.process.pid), *server.descendants()
        size = sum(each.memory_full_info().pss for each in processes) / MIB
    return {("serving", "s"): serving, ("loaded", "s"): loaded, ("idle", "MiB"): size}


def transfers(server: Server, client: Client) -> Iterator[Row]:
    connection = http.client.HTTPConnection(server.logged("serving")[0]["http_address"])
    roomy = Limits(memory_bytes=3 * _FILE_MIB * MIB)
    with contextlib.closing(connection), client.session(limits=roomy) as session:

        def transfer(method: str) -> None:
            body = (bytes(MIB) for _ in range(_FILE_MIB)) if method == "PUT" else None
            connection.request(method, f"/v1/sessions/{session.id}/files/large", body)
            reply = connection.getresponse()
            received = sum(map(len, iter(lambda: reply.read(MIB), b"")))
            assert reply.status == 200 and (body or received == _FILE_MIB * MIB)

        for method in ("PUT", "GET"):
            before = peak_mib(server, lambda: None)
            peak = peak_mib(server, functools.partial(transfer, method))
            yield Row(
                f"the server, {method} of 1 GiB", "before", "MiB", peak, before, peak / before, None
            )
