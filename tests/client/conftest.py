import asyncio
import inspect
import socket
import threading
from contextlib import ExitStack, suppress

import pytest

from executor import AsyncClient, AsyncSession, Client


class Blocking:
    """An async client or session behind the blocking interface, so that one test covers both."""

    def __init__(self, target, runner):
        self._target = target
        self._runner = runner

    def __getattr__(self, name):
        attribute = getattr(self._target, name)
        if not callable(attribute):
            return attribute
        return lambda *args, **options: self._settle(attribute(*args, **options))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._settle(self._target.__aexit__(*error))

    def _settle(self, value):
        async def wait():
            return await value

        if inspect.isasyncgen(value):
            return self._iterate(value)
        outcome = self._runner.run(wait())
        return Blocking(outcome, self._runner) if isinstance(outcome, AsyncSession) else outcome

    def _iterate(self, events):
        try:
            while event := self._settle(anext(events, None)):
                yield event
        finally:
            self._settle(events.aclose())


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Makes clients of each kind in turn, with `Client`'s arguments."""
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())

        def connect(*args, **options):
            if request.param == "sync":
                return stack.enter_context(Client(*args, **options))
            return stack.enter_context(Blocking(AsyncClient(*args, **options), runner))

        yield connect


@pytest.fixture
def any_client(connect, server):
    return connect(server.address)


@pytest.fixture
def any_session(any_client):
    with any_client.session() as session:
        yield session


class Relay:
    """A loopback TCP relay to a server, whose connections a test can cut."""

    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._trigger = None
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.cuts = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.cuts += 1
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def cut_at(self, marker, first=lambda: None):
        """Cut once, in place of passing on the next data that holds `marker`. Call `first`."""
        self._trigger, self._before_cut = marker, first

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                if self._trigger and self._trigger in data:
                    self._trigger = None
                    self._before_cut()
                    self.cut()
                    return
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay(server):
    relay = Relay(server.address)
    yield relay
    relay.close()
