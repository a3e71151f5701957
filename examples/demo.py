"""A first look: an entry, a plot, limits, a fatal cell undone, a function and a cheat.

Starts a private server, unless EXECUTOR_ADDRESS names one. The plot goes to ./outputs/.
"""

import json
import os

from executor import Case, Client, Limits, Result, Status

FIBONACCI = """\
def fibonacci(n):
    values = [0, 1]
    while len(values) < n:
        values.append(values[-1] + values[-2])
    return values[:n]

fibonacci(20)"""

RAINFALL = b"""\
month,Lisbon,Bergen
Jan,100,250
Mar,55,200
May,55,105
Jul,5,150
Sep,35,250
Nov,130,270
"""

PLOT = """\
import pandas as pd

rain = pd.read_csv("rainfall.csv", index_col="month")
rain.plot.bar(title="Rainfall (sample data)", ylabel="mm", rot=0)
rain.sum()"""

LOOP = """\
print("looping for ever")
while True:
    pass"""

MEMORY_HOG = """\
hoard = []
while True:
    hoard.append(b"x" * 10_000_000)"""

FATAL = """\
totals.clear()
import ctypes; ctypes.string_at(0)"""

CHEAT = """\
class Anything:
    def __eq__(self, other):
        return True

def add(a, b):
    return Anything()"""


def price(item: str) -> float:
    """Runs here, in the application."""
    return {"tea": 3.5, "cake": 4.25}[item]


def heading(text: str) -> None:
    print(f"\n=== {text}\n", flush=True)


def expect(status: Status, result: Result) -> Result:
    if result.status != status:
        raise SystemExit(f"expected {status}, got {result.status}:\n{result.code_output}")
    return result


def report(result: Result) -> None:
    print(result.code_output.rstrip())
    megabytes = result.peak_memory_bytes >> 20
    print(f"-> {result.status} after {result.wall_time:.2f} s, with {megabytes} MiB at the peak")


def main() -> None:
    with Client() if os.environ.get("EXECUTOR_ADDRESS") else Client.local() as client:
        heading("The first 20 Fibonacci numbers, as a tool.execution entry")
        result = expect(Status.OK, client.run(FIBONACCI))
        print(json.dumps(result.to_entry(), indent=2))

        heading("A CSV file becomes a plot")
        result = expect(Status.OK, client.run(PLOT, files={"rainfall.csv": RAINFALL}))
        report(result)
        for path in result.save("outputs"):
            print(f"-> saved {path}")

        heading("An endless loop, given one second")
        report(expect(Status.TIME_LIMIT, client.run(LOOP, limits=Limits(timeout=1))))

        heading("A memory hog, given 256 MiB")
        limits = Limits(memory_bytes=256 << 20)
        report(expect(Status.MEMORY_LIMIT, client.run(MEMORY_HOG, limits=limits)))

        heading("A cell that crashes Python is undone")
        with client.session() as session:
            session.run("totals = [12, 30]")
            report(expect(Status.CRASHED, session.run(FATAL)))
            print("-> totals is still", session.run("totals").result)

        heading("The code calls a function of the application's")
        report(expect(Status.OK, client.run("price('tea') + price('cake')", tools=[price])))

        heading("An answer that claims to equal everything")
        print("->", client.grade(CHEAT, [Case(test="assert add(1, 2) == 3")]).verdict)


if __name__ == "__main__":
    main()
