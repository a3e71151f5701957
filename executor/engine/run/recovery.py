"""After a session's worker has died: its checkpoint takes over, or else a new one starts."""

from executor.guest.protocol import places
from executor.guest.protocol.messages import Claim

from .place import Lease

_FILES = "Files are as it left them. Threads, open connections and its processes have ended."


async def roll_back(lease: Lease) -> bool:
    """Undoes the cell that has just killed the worker. Returns whether that could be done."""
    if (line := await _resume(lease)) is None:
        return False
    where = f" was at line {line}, and" if line else ""
    lease.notes.append(f"The cell{where} has been undone: variables are as before it. {_FILES}")
    return True


async def revive(lease: Lease) -> None:
    """For a worker that has died between calls. Raises SandboxError if there can be no other."""
    interpreter = lease.sandbox.interpreter
    # A checkpoint that was not yet renewed lacks a cell that its caller has seen succeed.
    if (
        interpreter.checkpoints
        and not interpreter.checkpoints.due
        and await _resume(lease) is not None
    ):
        lease.notes.append("The interpreter had died. Variables are as the last call left them.")
    else:
        await lease.sandbox.replace_interpreter()


async def _resume(lease: Lease) -> int | None:
    """The line at which the worker was, or 0."""
    interpreter = lease.sandbox.interpreter
    was_known = lease.known_generation == interpreter.generation
    resumed = await interpreter.resume()
    if resumed is None or resumed.stranded:
        interpreter.kill()
        return None
    if was_known:
        lease.known_generation = lease.sandbox.interpreter.generation
    lease.rolled_back = True
    lease.sandbox.interpreter.tell(Claim(places.CALL_TAG))
    lease.sandbox.interpreter.on_idle()
    return max(resumed.line, 0)
