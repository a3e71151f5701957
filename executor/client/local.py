"""A private server: a child process on a Unix socket that only this user can reach."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

import grpc

from executor.client.endpoint import Endpoint, is_serving
from executor.client.errors import ServerStartError

START_SECONDS = 120.0
STOP_SECONDS = 10.0

# Meant for a shared server on this machine. They would open the private one to others, or lock
# its own client out.
_NOT_INHERITED = re.compile(r"EXECUTOR_((.*_)?LISTEN|TOKENS?.*|TLS_.*|ADVERTISE|STORE|REPLICA_.*)")


class LocalServer:
    """Runs `executor serve` until `stop` is called or this process ends, however it ends."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        if platform.system() != "Linux":
            raise ServerStartError(
                "a private server needs Linux. Run the server in a container (`make run`), and "
                "name its address, as in EXECUTOR_ADDRESS=127.0.0.1:50051"
            )
        self._owner = os.getpid()
        with ExitStack() as stack:
            folder = stack.enter_context(_private_folder())
            self._socket = os.path.join(folder, "s")
            # One program seldom needs shards, and would wait for each to start.
            shards = os.environ.get("EXECUTOR_SHARDS") or 1
            settings = {"store": os.path.join(folder, "store"), "shards": shards, **settings}
            self.address = f"unix:{self._socket}"
            # A file, since a pipe that nobody reads would fill up and block the server.
            self._log = stack.enter_context(tempfile.TemporaryFile())
            # -P: a module in the working directory, perhaps saved from a sandbox, must not run.
            command = [sys.executable, "-P", "-m", "executor", "serve", *_flags(settings)]
            self.process = subprocess.Popen(
                [*in_own_cgroup(), *command, "--listen", self.address, "--stop-with-stdin"],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env={k: v for k, v in os.environ.items() if not _NOT_INHERITED.fullmatch(k)},
                # Ctrl-C in the terminal is for the code, not for the server.
                start_new_session=True,
            )
            stack.callback(self._end_process)
            self._cleanup = stack.pop_all()

    def wait_until_serving(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._serving():
            if self.process.poll() is not None:
                raise ServerStartError(f"the private server did not start:\n{self._output()}")
            if time.monotonic() > deadline:
                raise ServerStartError(
                    f"the private server was not ready after {START_SECONDS:g} s:\n{self._output()}"
                )
            time.sleep(0.01)

    def stop(self) -> None:
        # A forked child runs its parent's exit handlers, but the server is not the child's.
        if os.getpid() == self._owner:
            self._cleanup.close()

    def _serving(self) -> bool:
        if not os.path.exists(self._socket):
            return False
        # A new channel each time, because one that has failed waits before it tries again.
        with Endpoint(self.address, "", None).channel() as channel, suppress(grpc.RpcError):
            return is_serving(channel, timeout=1)
        return False

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read()[-8000:].decode(errors="replace").strip()

    def _end_process(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        # The end of its input would do, but a forked child of ours may hold the pipe open.
        self.process.terminate()
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def in_own_cgroup() -> list[str]:
    """What to put before a server's command, so that systemd gives it a cgroup to divide.

    Empty where it cannot. systemd-run becomes the command, so the pid and the pipes stay.
    """
    program = shutil.which("systemd-run")
    needed = ("/run/systemd/system", "/sys/fs/cgroup/cgroup.controllers")  # systemd, on cgroup v2
    if not program or not all(map(os.path.exists, needed)):
        return []
    scope = [program, "--user" if os.geteuid() else "--system", "--scope", "--quiet", "--collect"]
    scope += ["--no-ask-password", "--description=nsjail-executor", "--property=Delegate=yes"]
    # A $ in a path stays as it is. Before version 254 there is no such option, and no need for it.
    for prefix in ([*scope, "--expand-environment=no"], scope):
        with suppress(OSError, subprocess.SubprocessError):
            probe = [*prefix, "/bin/sh", "-c", ":"]
            subprocess.run(probe, input=b"", capture_output=True, check=True, timeout=10)
            return prefix
    return []


@contextmanager
def _private_folder() -> Iterator[str]:
    """A folder that is removed even if this process is killed, by a shell that waits for that."""
    folder = tempfile.mkdtemp(prefix="executor-")
    remove = ["/bin/sh", "-c", 'read -r _; command -p rm -rf -- "$0"', folder]
    remover = subprocess.Popen(remove, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield folder
    finally:
        remover.communicate(b"\n")


def _flags(settings: Mapping[str, object]) -> Iterator[str]:
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list | tuple):
            yield from (f"--{flag}={item}" for item in value)
        elif value is not None:
            yield f"--{flag}={value}"
