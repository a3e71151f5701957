"""The CPU of a server's busiest process, which is what caps a large machine."""

import contextlib
import functools
import os
from collections.abc import Iterator

import psutil

from executor import Client
from tests.support import Server, start_server

from . import peers, timing, workloads
from .timing import Row

_SHARDS, _CLIENTS, _SECONDS = 8, 32, 8


def shards(_: Server, __: Client) -> Iterator[Row]:
    with peers.new_nsjail() as nsjail:
        before = _cpu_of_children()
        for _ in range(200):
            nsjail(workloads.PRINT)
        theirs = (_cpu_of_children() - before) / 200 * 1000
    for count in (1, _SHARDS):
        ours = _busiest(count)
        work = f"busiest process, --shards {count}"
        yield Row(
            work, "a new nsjail", "CPU ms", ours, theirs, theirs / ours, 32 if count > 1 else None
        )


def _busiest(count: int) -> float:
    flags = "--shards", count, "--preload", "data"
    with start_server(*flags) as server, Client(server.address) as client:
        server.wait_for_templates("data")
        call = functools.partial(client.run, workloads.PRINT.code)
        timing.calls_a_second(call, _CLIENTS, 1)
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        before, calls = list(map(_cpu, processes)), len(server.logged("execution"))
        timing.calls_a_second(call, _CLIENTS, _SECONDS)
        used = max(_cpu(each) - earlier for each, earlier in zip(processes, before, strict=True))
        return used / (len(server.logged("execution")) - calls) * 1000


def _cpu(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        return float(sum(process.cpu_times()[:2]))
    return 0


def _cpu_of_children() -> float:
    return sum(os.times()[2:4])
