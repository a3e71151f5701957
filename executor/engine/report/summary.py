"""Writes `code_output`: the outcome as one text for a model to read."""

import heapq
import signal

from executor.engine.limits import seconds
from executor.engine.refusal import size_text
from executor.engine.run.job import Job
from executor.guest.protocol.text import clip
from executor.sandbox.workspace import Entry
from executor.v1 import executor_pb2 as pb

from .outcome import Outcome
from .output import Output, as_utf8

MOST_BYTES = 32 << 10
_MOST_LINES_OF_A_KIND = 20
_STATE_LOST = (
    "The interpreter {} replaced: variables, imports and background processes {}are gone."
    " Files are still there."
)


def write(
    response: pb.ExecuteResponse, job: Job, outcome: Outcome, changed: list[Entry], limit: int
) -> str:
    """Each part keeps both of its ends, so a flood of output hides no error."""
    shown, images = _displays(outcome, limit)
    notes = _some([f"Image shown: {kind}" for kind in images], len(images), "images")
    files = [
        f"File written: {repr(entry.path)[1:-1]} ({size_text(entry.size)})"
        for entry in sorted(
            heapq.nsmallest(_MOST_LINES_OF_A_KIND, changed, key=_least_hidden_first)
        )
    ]
    notes += _some(files, len(changed), "files")
    verdicts = _verdicts(response, job, outcome)
    parts: list[bytes | Output] = [
        outcome.stdout,
        outcome.stderr,
        shown,
        outcome.result or b"",
        _traceback(response, job, outcome),
        "".join(f"[{note}]\n" for note in notes).encode(),
        "".join(f"[{note}]\n" for note in verdicts).encode(),
    ]
    sizes = {n: len(part) if isinstance(part, bytes) else part.size for n, part in enumerate(parts)}
    order = sorted(filter(sizes.get, sizes), key=sizes.__getitem__)
    texts = {}
    for index, number in enumerate(order):
        part, share = parts[number], limit // (len(order) - index) - 1
        text = clip(part, share) if isinstance(part, bytes) else part.text(share)[0]
        texts[number] = text if text.endswith(b"\n") else text + b"\n"
        limit -= len(texts[number])
    return b"".join(texts[number] for number in sorted(texts)).decode()


def _least_hidden_first(entry: Entry) -> tuple[bool, int]:
    """What a tool leaves in .git or a deep folder must not crowd out the report beside it."""
    return "/." in f"/{entry.path}", entry.path.count("/")


def _displays(outcome: Outcome, limit: int) -> tuple[bytes, list[str]]:
    """The text of what display() showed, and the type of each image."""
    texts, images = [], []
    for display in outcome.displays:
        if image := min((kind for kind in display.data if kind.startswith("image/")), default=""):
            images.append(repr(image)[1:-1])
            continue
        plain = display.data.get("text/plain", b"")
        if not plain or plain.startswith(b"<IPython."):  # which says nothing of the content
            kinds = ("text/markdown", "text/latex", "application/json", "text/html")
            other = plain or f"[Shown: {repr(', '.join(sorted(display.data)))[1:-1]}]".encode()
            texts.append(next((display.data[k] for k in kinds if k in display.data), other))
        elif display is not outcome.value_display:
            texts.append(plain)
    share = max(limit // max(len(texts), 1), 1 << 10)
    return b"\n".join(clip(as_utf8(text), share) for text in texts), images


def _traceback(response: pb.ExecuteResponse, job: Job, outcome: Outcome) -> bytes:
    if outcome.error is None:
        return b""
    # A script has printed its own.
    printed = job.runner == "script" and response.error.name in response.stderr[-MOST_BYTES:]
    return b"" if printed else outcome.error[2]


def _some(lines: list[str], count: int, what: str) -> list[str]:
    more = count - _MOST_LINES_OF_A_KIND
    return lines[:_MOST_LINES_OF_A_KIND] + ([f"And {more} more {what}."] if more > 0 else [])


def _verdicts(response: pb.ExecuteResponse, job: Job, outcome: Outcome) -> list[str]:
    notes = [] if response.status == pb.STATUS_OK else [_ending(response, job.limits, outcome)]
    if outcome.displays_left_out:
        notes.append("Some displays were left out, as too many or too large for the response.")
    if outcome.error and b"No space left" in outcome.error[1]:
        notes.append(f"The limit for files is {size_text(job.limits.disk_bytes)}.")
    if outcome.background_killed:
        limit = size_text(job.limits.memory_bytes)
        notes.append(f"A process from an earlier call was killed at the memory limit of {limit}.")
    if outcome.lost_now:
        notes.append(_STATE_LOST.format("was", ""))
    elif outcome.lost_before:
        notes.append(_STATE_LOST.format("had been", "from before this call "))
    return [note for note in notes + outcome.notes if note]


def _ending(response: pb.ExecuteResponse, limits: pb.Limits, outcome: Outcome) -> str:
    match response.status:
        case pb.STATUS_TIME_LIMIT:
            return f"Stopped at the time limit of {seconds(limits.timeout):g} s."
        case pb.STATUS_CPU_LIMIT:
            return f"Stopped at the CPU time limit of {seconds(limits.cpu_time):g} s."
        case pb.STATUS_MEMORY_LIMIT:
            limit = size_text(limits.memory_bytes)
            if response.usage.peak_memory_bytes < limits.memory_bytes * 0.9:
                return f"Stopped below the memory limit of {limit}: the server ran out of memory."
            return f"Stopped at the memory limit of {limit}."
        case pb.STATUS_INTERRUPTED:
            return "Interrupted."
        case pb.STATUS_CRASHED if outcome.broke_protocol:
            return "Killed: the code wrote to a descriptor that belongs to the interpreter."
        case pb.STATUS_CRASHED:
            number = response.exit_code - 128
            return f"Crashed with signal {number} ({signal.strsignal(number)})."
    return "" if outcome.error else f"Exited with code {response.exit_code}."
