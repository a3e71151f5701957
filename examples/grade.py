"""Grades programs against test cases: `grade.py CASES PROGRAM...`.

CASES is a folder of pairs: NAME.in is the standard input, and NAME.out the expected output.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from executor import Client, Limits

LIMITS = Limits(cpu_time=1, timeout=10, memory_bytes=256 << 20)


def verdict(client: Client, program: Path, case: Path) -> str:
    code = program.read_text("utf-8-sig", errors="replace")
    # Each run has a new sandbox, and the expected output never enters it.
    result = client.run(code, script=True, stdin=case.read_bytes(), limits=LIMITS)
    if not result.ok:
        return f"{result.status} ({result.error.name})" if result.error else result.status
    expected = case.with_suffix(".out").read_text("utf-8-sig")
    whole = not result.response.stdout_truncated
    return "accepted" if whole and result.stdout.split() == expected.split() else "wrong answer"


def main(folder: Path, *programs: Path) -> None:
    runs = list(product(programs, sorted(folder.glob("*.in"))))
    if not runs:
        sys.exit("usage: grade.py CASES PROGRAM..., where CASES holds NAME.in and NAME.out")
    with Client() as client, ThreadPoolExecutor(8) as pool:
        verdicts = pool.map(lambda run: verdict(client, *run), runs)
        for (program, case), outcome in zip(runs, verdicts, strict=True):
            print(f"{program.name} {case.stem}: {outcome}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:] or ["."]))
