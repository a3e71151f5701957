"""What only threads need. aio/runtime.py has the same names for asyncio."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import ParamSpec, Protocol, TypeVar

from executor.client.endpoint import Endpoint
from executor.client.files.transfer import Upload
from executor.client.local import LocalServer
from executor.v1 import executor_pb2 as pb
from executor.v1.executor_pb2_grpc import ExecutorServiceStub

P = ParamSpec("P")
T = TypeVar("T")

Cancellation = BaseException  # KeyboardInterrupt, or whatever else a signal's handler raises.
ChannelClosedError = ValueError
closing = contextlib.closing
sleep = time.sleep


class Connection:
    """A channel to the server. `after_close` holds what is to be stopped once it has closed."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._metadata = endpoint.metadata
        self._channel = endpoint.channel()
        self.stub = ExecutorServiceStub(self._channel)
        self.after_close = ExitStack()

    def upload(self, upload: Upload) -> pb.UploadFileResponse:
        return self.stub.UploadFile(upload.messages(), metadata=self._metadata)

    def shield(self, action: Callable[[], object]) -> None:
        action()

    def close(self) -> None:
        with self.after_close:
            self._channel.close()


class _Client(Protocol):
    _connection: Connection


Connected = TypeVar("Connected", bound=_Client)


def with_private_server(
    connect: Callable[[str], Connected], settings: Mapping[str, object]
) -> Connected:
    server = LocalServer(settings)
    try:
        server.wait_until_serving()
        client = connect(server.address)
    except BaseException:
        server.stop()
        raise
    # After the channel, so that the server sees its calls cancelled and need not wait for them.
    client._connection.after_close.callback(weakref.finalize(client, server.stop))
    return client


class FairLock:
    """A lock that threads get in order of arrival, which `threading.Lock` does not promise."""

    def __init__(self) -> None:
        self._waiting: deque[int] = deque()
        self._moved = threading.Condition()

    def __enter__(self) -> None:
        with self._moved:
            self._waiting.append(me := threading.get_ident())
            try:
                self._moved.wait_for(lambda: self._waiting[0] == me)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        with self._moved:
            self._waiting.remove(threading.get_ident())
            self._moved.notify_all()


def in_thread(function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    return function(*arguments, **options)


def enterable(function: T) -> T:
    return function


def call_back(callback: Callable[[T], object], value: T) -> None:
    callback(value)


def from_constructor(action: Callable[[], object]) -> None:
    action()
