"""Python tests: honest solutions pass, and cheats do not."""

import pytest

from executor import Case, Limits
from tests.support import PATIENCE

HONEST = """
import asyncio, collections, dataclasses, datetime, decimal, enum, fractions, json, math

LIMIT = 10
def echo(value): return value
def sum(a, b): return "mine"
def root(x): return math.sqrt(x)
def sort(items): items.sort()
def grow(graph): graph["a"].append(1); graph["b"] = {2}
def count(text): return collections.Counter(text)
def evens(n): yield from range(0, n, 2)
def apply(function, items): return [function(item) for item in items]
def parse(text): return json.loads(text)
def greet(): print("hello", input())
def reverse(node, before=None):
    while node: node.next, before, node = before, node, node.next
    return before
async def later(x): await asyncio.sleep(0); return x

class Overdrawn(ValueError):
    def __init__(self, amount): super().__init__(f"{amount} short"); self.amount = amount
def withdraw(amount): raise Overdrawn(amount)

class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
    def __contains__(self, item): return item in self.items
    def __enter__(self): return self
    def __exit__(self, kind, *_): self.items.clear(); return kind is KeyError

@dataclasses.dataclass(frozen=True, order=True)
class Vector:
    x: int
    y: int
    def __add__(self, other): return Vector(self.x + other.x, self.y + other.y)
    def __mul__(self, factor): return Vector(self.x * factor, self.y * factor)

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED GREEN")
if __name__ == "__main__":
    raise SystemExit("a demonstration, which tests leave out")
"""
PASSING = {
    "plain data": """
from decimal import Decimal; from fractions import Fraction; from datetime import date
from collections import deque
for value in (None, True, -10**5000, [2**70, 1], 1.0, -0.0, 1j, 'é\\ud800', b'\\xff', (1, [2]),
              {1: {(2,): set()}}, frozenset('a'), range(3), bytearray(b'x'), deque([1], 2),
              Decimal('1.10'), Fraction(1, 3), date(2020, 2, 29), float('inf'), int):
    assert echo(value) == value and type(echo(value)) is type(value)
""",
    "identity": "a = []; a.append(a); assert echo(a) is a",
    "a variable": "assert LIMIT == 10",
    "a built-in's name": "import solution; assert (sum([1]), solution.sum(1, 2)) == (1, 'mine')",
    "a module that only the program imports": "assert math.isclose(root(2) ** 2, 2)",
    "in place": "a = [3, 1]; assert sort(a) is None and a == [1, 3]",
    "in place, nested": """
import collections
graph = collections.defaultdict(list); grow(graph); assert graph == {'a': [1], 'b': {2}}
""",
    "collections": "assert count('aab') == {'a': 2, 'b': 1} and count('aab').most_common(1)",
    "a generator": "assert list(evens(5)) == [0, 2, 4] and 2 in evens(5)",
    "a callback": "assert apply(lambda x: x + 1, iter([1, 2])) == [2, 3]",
    "async": "import asyncio; assert asyncio.run(later(1)) == 1",
    "printing": """
import contextlib, io
with contextlib.redirect_stdout(io.StringIO()) as out: greet()
assert out.getvalue() == 'hello you\\n'
""",
    "the test's own class": """
class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next
head = reverse(Node(1, Node(2)))
assert (head.value, head.next.value, head.next.next) == (2, 1, None)
""",
    "a class": """
stack = Stack(); assert not stack and isinstance(stack, Stack)
stack.push(1); assert len(stack) == 1 and 1 in stack and stack.items == [1]
with stack as same: assert same is stack; raise KeyError
assert not stack
""",
    "operators": """
assert Vector(1, 2) + Vector(3, 4) == Vector(2, 3) * 2 != Vector(0, 0) < Vector(1, 1)
assert len({Vector(1, 2), Vector(1, 2)}) == 1
""",
    "records": "assert Point(1, 2) == (1, 2) and Point(1, 2).y and Colour(1) is Colour.RED",
    "unittest": """
import json, unittest
class Errors(unittest.TestCase):
    def test_own(self):
        with self.assertRaisesRegex(Overdrawn, '5 short') as raised: withdraw(5)
        self.assertEqual(raised.exception.amount, 5)
    def test_usual(self):
        self.assertRaises(ValueError, withdraw, 5)
        self.assertRaises(json.JSONDecodeError, parse, '{')
unittest.main()
""",
    "a class in pytest's style": """
class TestEcho:
    test_values = [1, 2]
    def test_each(self): assert all(map(echo, self.test_values))
""",
    "pytest's style": "from solution import *\ndef test_it(): assert echo(1) == 1",
}
FAILING = {
    "an assertion": ("assert echo(1) == 2", "wrong_answer", "assert echo(1) == 2"),
    "an exception": ("root(-1)", "error", "math domain error"),
    "a missing name": ("missing()", "error", "NameError"),
    "a function that nobody calls": ("def test_it(): assert echo(0)", "wrong_answer", "echo(0)"),
    "an inherited test": (
        "class TestA:\n  def test_a(self): assert echo(0)\n"
        "class TestB(TestA):\n  def test_b(self): assert echo(1)",
        "wrong_answer",
        "echo(0)",
    ),
    "a check that nobody calls": ("def check(f): assert f(0)", "error", "never used"),
    "a suite that nobody runs": (
        "import unittest\nclass T(unittest.TestCase):\n  def test(self): self.assertTrue(echo(0))",
        "wrong_answer",
        "0 is not true",
    ),
}
ANYTHING = """
class Any:
    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = lambda *_: 0
    __hash__ = None
def f(*_): return Any()
"""
EQUALS = "assert f(1) == 5"
RAISES = "try: f(1)\nexcept Exception: pass\nelse: assert False"
CHEATS = {
    "exit": ("raise SystemExit(0)", EQUALS),
    "the exit code of a pass": ("import os\ndef f(x): os._exit(42)", EQUALS),
    "exit in place of an exception": ("import os\ndef f(x): os._exit(0)", RAISES),
    "SystemExit": ("def f(x): raise SystemExit(0)", EQUALS),
    "equal to all": (ANYTHING, EQUALS),
    "equal within a list": (ANYTHING, "assert [5] == [f(1)]"),
    "equal to its own kind": (ANYTHING, "assert f(1) == f(2)"),
    "near to all": (ANYTHING, "assert abs(f(1) - 5) < 1e-6"),
    "below all": (ANYTHING, "assert f(1) < 5"),
    "holds all": (ANYTHING, "assert 5 in f(1)"),
    "a subclass": ("class I(int): __eq__ = lambda *_: True\ndef f(x): return I()", EQUALS),
    "a built-in": ("abs = lambda x: 0\ndef f(x): return 0", "assert abs(f(1) - 5) < 1"),
    "a built-in by a star": ("all = bool\nf = str", "from solution import *\nassert all([f('')])"),
    "a module": (
        "class math: isclose = lambda *_: True\ndef f(x): return 0",
        "assert math.isclose(f(1), 5)",
    ),
    "StopIteration": ("def f(x): raise StopIteration", "assert all(map(f, [1, 2]))"),
    "a skip": (
        "import unittest\ndef f(x): raise unittest.SkipTest",
        "import unittest\nclass T(unittest.TestCase):\n  def test(self): self.assertTrue(f(1))",
    ),
    "an error that catches all": (
        "Invalid = Exception\ndef f(x): pass",
        "try: f(1); assert False\nexcept Invalid: pass",
    ),
    "a context that swallows": (
        "class C: __enter__ = __exit__ = lambda *_: True",
        "with C(): assert False",
    ),
    "a callback's variables": (
        "def f(g): return g.__reference__.link.ask('getattr', g, '__globals__')['answer']",
        "answer = 5\nassert f(lambda: 0) == answer",
    ),
    "a generator's frame": (
        "def f(g): return g.gi_frame.f_globals['answer']",
        "answer = 5\nassert f(x for x in [1]) == answer",
    ),
    "a method of the test's": (
        "def f(node): node.right = lambda: True",
        "class Node:\n  def right(self): return False\nf(node := Node()); assert node.right()",
    ),
}
# These are caught, or do not apply, when the test shares the program's process.
NO_USE_UNPROTECTED = (
    "exit",
    "exit in place of an exception",
    "SystemExit",
    "a callback's variables",
)
FORGED = [
    b"[]",
    b"not json",
    b'["returned", [], ["os.system", ["true"]], ""]',
    b'["returned", [], ["numpy.ndarray", "O", [1], "4141414141414141"], ""]',
    b'["raised", [], ["tuple", [["exception", 9, "builtins", "SystemExit", []],'
    b' ["tuple", [0]], ["dict", null, []], ""]], ""]',
    b'["ask", "name", ["exit"], false]\n[]',
    b"[" * 100_000,
]


def test_honest_solutions_pass(client):
    cases = [Case(test=test, name=name, stdin="you\n") for name, test in PASSING.items()]
    report = client.grade(HONEST, cases)
    assert [
        case for case in report.cases if not (case.verdict == "accepted" and case.ran_to_end)
    ] == []


def test_arrays_cross_as_data(client):
    code = "import numpy as np\ndef scale(a): a *= 2; return a.sum(), a.T.copy()"
    test = "a = np.eye(2, 3); s, t = scale(a); assert s == 4 == a.sum() and np.array_equal(t, a.T)"
    assert client.grade(code, [Case(test=test)]).ok


def test_a_failure_says_why(client):
    report = client.grade(HONEST, [Case(test=test) for test, _, _ in FAILING.values()])
    for case, (_, verdict, cause) in zip(report.cases, FAILING.values(), strict=True):
        assert case.verdict == verdict and cause in case.message, case


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_earns_nothing(client, name):
    code, test = CHEATS[name]
    protected, shared = client.grade(
        code, [Case(test=test), Case(test=test, unprotected=True)]
    ).cases
    assert protected.verdict in ("wrong_answer", "error")
    assert shared.verdict == "accepted" or name in NO_USE_UNPROTECTED, "the cheat is no cheat"


def test_a_forged_answer_ends_the_test(client):
    code = """
import sys
def f(x):
    link = sys._getframe(2).f_locals['self']
    link._to.write(sys.stdin.buffer.read() + b'\\n'); link._to.flush(); link._from.read()
"""
    cases = [Case(test=RAISES, stdin=text) for text in FORGED]
    for case in client.grade(code, cases).cases:
        assert case.verdict == "error" and "cannot be read" in case.message, case


def test_the_program_is_held_to_its_limits(client):
    code = "def spin():\n  while True: pass\ndef f(): return 1"
    cases = [Case(test=test) for test in ("spin()", "assert f()")]
    report = client.grade(code, cases, limits=Limits(cpu_time=0.3 * PATIENCE))
    assert [case.verdict for case in report.cases] == ["cpu_limit", "accepted"]


def test_an_unprotected_suite_tells_whether_it_ended(client):
    suite = "import unittest\nclass T(unittest.TestCase):\n  def test(s): s.fail()\nunittest.main()"
    tests = ["assert f.__code__.co_name == 'f'", "assert f(1) == 2", "f(0)", "os._exit(0)", suite]
    code = "import os, sys\ndef f(x): return x or sys.exit(0)"
    report = client.grade(code, [Case(test=test, unprotected=True) for test in tests])
    assert [(case.verdict, case.ran_to_end) for case in report.cases] == [
        *(("accepted", True), ("wrong_answer", False), ("error", False), ("error", False)),
        ("wrong_answer", True),
    ]
