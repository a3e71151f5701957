"""Grades Python solutions by a test, and a program by its output."""

import os

from executor import Case, Client, Limits

LIMITS = Limits(cpu_time=1, memory_bytes=256 << 20)
SOLUTIONS = {
    "honest": "def add(a, b): return a + b",
    "equal to all": "from unittest.mock import ANY\ndef add(a, b): return ANY",
    "exits early": "raise SystemExit(0)",
}

with Client() if os.environ.get("EXECUTOR_ADDRESS") else Client.local() as client:
    for name, code in SOLUTIONS.items():
        report = client.grade(code, [Case(test="assert add(1, 2) == 3")], limits=LIMITS)
        print(f"{name}: {report.verdict}")

    cases = [Case(stdin=f"{n}\n", expected=f"{2 * n}\n") for n in range(100)]
    print("doubles:", client.grade("print(2 * int(input()))", cases, limits=LIMITS).verdict)
