"""The recipes that need no framework, and the page that shows them all."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, start_server

TOKEN = "0123456789abcdef"


def run(*command):
    return subprocess.check_output(command, text=True)


@pytest.fixture(scope="module")
def guarded_server():
    with start_server(env={"EXECUTOR_TOKENS": f"ada:{TOKEN}"}) as server:
        yield server


@pytest.fixture
def with_token(guarded_server, monkeypatch, as_a_user_would):
    monkeypatch.setenv("EXECUTOR_ADDRESS", guarded_server.address)
    monkeypatch.setenv("EXECUTOR_TOKEN", TOKEN)


@pytest.mark.grpcurl
def test_grpcurl(with_token):
    printed = run(ROOT / "examples/grpcurl.sh")
    _, error, answer = map(json.loads, re.findall(r"^\{$.*?^\}$", printed, re.M | re.S))
    assert "ZeroDivisionError" in error["code_output"]
    assert answer["code_output"] == "42\n"


@pytest.mark.node
def test_node(with_token, tmp_path):
    shutil.copy(ROOT / "examples/node_client.mjs", tmp_path)
    shutil.copy(ROOT / "proto/executor/v1/executor.proto", tmp_path)
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
    run("npm", "install", "--prefix", tmp_path, *quiet, "@grpc/grpc-js@1", "@grpc/proto-loader@0.8")
    printed = run("node", "node_client.mjs")
    assert re.search("STATUS_ERROR .*ZeroDivisionError.*STATUS_OK 42\n", printed, re.S)


def test_grading(tmp_path):
    programs = {
        "right": ("print(sum(map(int, open(0).read().split())))", "accepted"),
        "wrong": ("print(0)", "wrong_answer"),
        "unprinted": ("sum(map(int, input().split()))", "wrong_answer"),
        "raises": ("input(); input()", "error"),
        "loops": ("while True: pass", "cpu_limit"),
        "hogs": ("data = b'x' * (1 << 30)", "memory_limit"),
    }
    for name, (code, _) in programs.items():
        (tmp_path / name).write_text(code)
    for case, (given, expected) in {"a": ("1 2\n", "3\n"), "b": ("40 2\r\n", "42\r\n")}.items():
        (tmp_path / f"{case}.in").write_text(given)
        (tmp_path / f"{case}.out").write_text(expected)
    lines = run(sys.executable, ROOT / "examples/grade.py", tmp_path, *programs).splitlines()
    wanted = [f"{name} {case}: {end}" for name, (_, end) in programs.items() for case in "ab"]
    assert [line[: len(start)] for line, start in zip(lines, wanted, strict=True)] == wanted


def test_each_block_in_the_docs_is_a_tested_example():
    page = (ROOT / "docs/integrations.md").read_text()
    blocks = re.findall(r"\(\.\./examples/([\w.]+)\):\n\n```\w+\n(.*?)```", page, re.S)
    assert len(blocks) * 2 == page.count("```")
    tests = "".join(path.read_text() for path in (ROOT / "tests/integrations").glob("test_*.py"))
    for name, block in blocks:
        # A block is the whole file, but for its opening comment.
        heading = r'\A(""".*?"""|(?:(?:#|//)[^\n]*\n)+)\n+'
        assert re.sub(heading, "", (ROOT / "examples" / name).read_text(), flags=re.S) == block, (
            name
        )
        assert name.removesuffix(".py") in tests
