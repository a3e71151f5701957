"""What a session's earlier calls have left running, which the present one is not blamed for."""

from executor.engine.report.output import Output
from executor.sandbox import processes
from executor.sandbox.sandbox import Sandbox

# Of what is written between calls, for the next call to return.
_OUTPUT_BYTES = 16 << 10


class Background:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._output = Output(_OUTPUT_BYTES), Output(_OUTPUT_BYTES)
        self._family: dict[int, int] = {}
        # The children of the worker and the keeper, as the present call started.
        self.roots: list[int] = []
        self.reported_kills = 0

    def on_output(self, stream: int, data: bytes) -> None:
        self._output[stream].add(data)

    def take_output(self) -> tuple[Output, Output]:
        taken, self._output = self._output, (Output(_OUTPUT_BYTES), Output(_OUTPUT_BYTES))
        return taken

    def note_processes(self) -> None:
        interpreter = self._sandbox.interpreter
        own = interpreter.own_pids
        self.roots = [pid for pid in processes.children(interpreter.pids) if pid not in own]
        self._family = self._survey() if self.roots else {}

    def has_lost_a_process(self) -> bool:
        """Since it was noted or last asked. If not, a kill for memory hit the present call."""
        earlier, self._family = self._family, self._survey()
        changed = {pid for pid, faults in earlier.items() if self._family.get(pid) != faults}
        return bool(changed.difference(self._sandbox.interpreter.own_pids))

    def _survey(self) -> dict[int, int]:
        """A number for each living process, which changes when one of its children ends."""
        stats = {pid: processes.stat(pid) for pid in self.roots + processes.descendants(self.roots)}
        living = {pid: s for pid, s in stats.items() if s and s.state != b"Z" and not s.killed}
        return {pid: stat.childrens_faults for pid, stat in living.items()}
