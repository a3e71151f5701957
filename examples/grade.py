"""Grades Python programs against test cases: `grade.py CASES PROGRAM...`.

CASES is a folder of pairs: NAME.in is the standard input, and NAME.out the expected output.
"""

import sys
from pathlib import Path

from executor import Case, Client, Limits

LIMITS = Limits(cpu_time=1, timeout=10, memory_bytes=256 << 20)

folder, *programs = map(Path, sys.argv[1:] or ["."])
cases = [
    Case(name=path.stem, stdin=path, expected=path.with_suffix(".out"))
    for path in sorted(folder.glob("*.in"))
]
if not (cases and programs):
    sys.exit("usage: grade.py CASES PROGRAM..., where CASES holds NAME.in and NAME.out")
with Client() as client:
    for program in programs:
        code = program.read_text("utf-8-sig", errors="replace")
        for case in client.grade(code, cases, limits=LIMITS).cases:
            print(f"{program.name} {case.name}: {case.verdict}")
