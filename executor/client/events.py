"""What a streamed execution yields."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from executor.client.files.saving import Fetch
from executor.client.result import Display, Result
from executor.v1 import executor_pb2 as pb


@dataclass(frozen=True)
class Started:
    """The code has left the queue and started."""

    id: str
    created_at: datetime


@dataclass(frozen=True)
class Output:
    """Text that the code wrote, in pieces of any size."""

    stream: Literal["stdout", "stderr"]
    text: str


Event = Started | Output | Display | Result
"""`Started` comes first, and the `Result` last."""


class EventReader:
    """Turns one call's messages into events, and keeps count so that a broken stream can go on."""

    def __init__(self, code: str, fetch: Fetch | None) -> None:
        self._code = code
        self._fetch = fetch
        self._seen = Counter[str]()
        self.done = False

    def read(self, message: pb.ExecuteStreamResponse) -> Iterator[Event]:
        """Yield nothing for a kind of event that only a newer server knows."""
        match kind := message.WhichOneof("event"):
            case "started" if not self._seen[kind]:
                self._seen[kind] += 1
                yield Started(message.started.id, message.started.created_at.ToDatetime(UTC))
            case "stdout" | "stderr":
                text = getattr(message, kind)
                self._seen[kind] += len(text)
                yield Output(kind, text)
            case "display":
                self._seen[kind] += 1
                yield Display(dict(message.display.data))
            case "done":
                self.done = True
                yield Result(self._code, message.done, self._fetch)

    def catch_up(self, response: pb.ExecuteResponse) -> Iterator[Event]:
        """Yield what a broken stream missed, from the call's final response."""
        self.done = True
        result = Result(self._code, response, self._fetch)
        if not self._seen["started"]:
            yield Started(result.id, result.created_at)
        # Once the middle of a text is dropped, a count no longer finds the place in it.
        if not response.stdout_truncated and (text := result.stdout[self._seen["stdout"] :]):
            yield Output("stdout", text)
        if not response.truncated and (text := result.stderr[self._seen["stderr"] :]):
            yield Output("stderr", text)
        yield from result.displays[self._seen["display"] :]
        yield result
