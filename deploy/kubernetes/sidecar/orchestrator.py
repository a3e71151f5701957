"""Stands in for an agent: holds a conversation of two turns with the sidecar, then stays up."""

import signal
import sys

from executor import Client

TURNS = [
    "numbers = [0, 1]\nwhile len(numbers) < 20:\n    numbers.append(sum(numbers[-2:]))",
    "print(numbers)",
]

signal.signal(signal.SIGTERM, lambda *_: sys.exit())

# The address comes from EXECUTOR_ADDRESS. Whoever can open the socket needs no token.
with Client() as client, client.session() as session:
    for code in TURNS:
        print(session.run(code).code_output, end="")

signal.pause()
