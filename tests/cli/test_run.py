import json
from pathlib import Path

import pytest

MAKE_FILES = """\
import matplotlib.pyplot as plt
plt.plot([1, 2])
with open("out.txt", "w") as file:
    file.write(open("in.txt").read().upper())
"""


def test_output_and_exit_code_are_passed_on(cli):
    done = cli("run", "-c", "import sys; print('out'); print('err', file=sys.stderr); exit(3)")
    assert (done.stdout, done.stderr, done.returncode) == ("out\n", "err\n", 3)
    assert not Path("outputs").exists()


def test_it_starts_a_private_server_when_none_is_named(cli, monkeypatch):
    monkeypatch.delenv("EXECUTOR_ADDRESS")
    done = cli("run", stdin="6 * 7")
    assert (done.stdout, done.stderr, done.returncode) == ("42\n", "", 0)


def test_piped_input_and_variables_reach_the_code(cli, monkeypatch):
    monkeypatch.setenv("B", "b")
    Path("job.SH").write_bytes(b'\xef\xbb\xbfread line\r\necho "$line $A $B"\r\n')
    assert cli("run", "job.SH", "-e", "A=a=", "-e", "B", stdin="in\n").stdout == "in a= b\n"
    assert cli("run", "-n", "job.SH", stdin="in\n").stdout == "  \n"


@pytest.mark.parametrize("mode", [[], ["--script"]])
@pytest.mark.parametrize(
    "saved",
    [
        "print('''é\nb''')\n".encode("utf-8-sig"),
        "print('''é\r\nb''')\r\n".encode(),
        "#!/usr/bin/env python\n# coding: latin-1\nprint('''é\nb''')".encode("latin-1"),
    ],
    ids=["bom", "crlf", "coding"],
)
def test_source_files_as_people_save_them(cli, saved, mode):
    Path("main.py").write_bytes(saved)
    assert cli("run", "main.py", *mode).stdout == "é\nb\n"


def test_an_undeclared_encoding_is_named_not_guessed(cli):
    Path("main.py").write_bytes("print('é')".encode("latin-1"))
    done = cli("run", "main.py")
    assert done.returncode == 125 and "main.py" in done.stderr and "UTF-8" in done.stderr


@pytest.mark.parametrize("mode", [[], ["--script"]])
def test_a_traceback_is_shown_once(cli, mode):
    done = cli("run", "-c", "1 / 0", *mode)
    assert (done.stdout, done.returncode) == ("", 1)
    assert done.stderr.count("ZeroDivisionError: division by zero") == 1


def test_a_table_is_shown_once(cli):
    done = cli("run", "-c", "import pandas as pd; print('a', end=''); pd.DataFrame({'col': [1]})")
    assert done.stdout == "a\n   col\n0    1\n"


def test_a_limit_is_explained(cli):
    done = cli("run", "-c", "while True: pass", "--timeout", "0.2")
    assert done.returncode == 130 and "time limit" in done.stderr
    done = cli("run", "-c", "print('x' * 5000); print('end')", "--max-output", "1KiB")
    assert done.returncode == 0 and "--max-output" in done.stderr and done.stderr.endswith("end\n")


def test_plots_and_files_are_saved_without_overwriting(cli):
    def run(text, *more):
        Path("in.txt").write_text(text)
        return cli("run", "-c", MAKE_FILES, "-f", "in.txt", *more).stderr

    assert run("one") == "executor: saved outputs/out.txt\nexecutor: saved outputs/plot-1.png\n"
    assert Path("outputs/plot-1.png").read_bytes().startswith(b"\x89PNG")
    assert "outputs/out-2.txt" in run("two")
    assert Path("outputs/out.txt").read_text() == "ONE"
    run("three", "--overwrite")
    assert Path("outputs/out.txt").read_text() == "THREE"


def test_a_file_too_large_for_the_response(cli, session, monkeypatch):
    run = ["run", "-c", "open('big', 'wb').truncate(65 << 20)"]
    assert "not saved" in cli(*run).stderr
    monkeypatch.setenv("EXECUTOR_SESSION", session.id)
    assert "saved outputs/big" in cli(*run).stderr
    assert Path("outputs/big").stat().st_size == 65 << 20


def notebook(*cells, language="python"):
    """Each cell is its code, or its code and a tag."""
    code = [
        {"cell_type": "code", "source": source.splitlines(True), "metadata": {"tags": tags}}
        for source, *tags in ([cell] if isinstance(cell, str) else cell for cell in cells)
    ]
    cells = [{"cell_type": "markdown", "source": "# Title"}, *code]
    metadata = {"kernelspec": {"language": language}}
    return json.dumps({"nbformat": 4, "metadata": metadata, "cells": cells})


def test_a_notebook_runs_in_order_until_a_cell_fails(cli):
    Path("in.txt").write_text("a")
    cells = [
        "x = 6\n!echo b >> in.txt; touch scratch\nx",
        ("x = 0", "skip-execution"),
        ("x / 0", "raises-exception"),
        "!echo c >> in.txt; rm scratch\nx * 7",
        "raise SystemExit(3)",
        "print('never')",
    ]
    Path("n.ipynb").write_text(notebook(*cells), "utf-8-sig")
    done = cli("run", "n.ipynb", "-f", "in.txt", "--memory", "300MiB")
    assert (done.stdout, done.returncode) == ("6\n42\n", 3)
    assert "stopped at code cell 4 of 5" in done.stderr
    assert {path.name: path.read_text() for path in Path("outputs").iterdir()} == {
        "in.txt": "ab\nc\n"
    }


def test_a_piped_notebook_gives_an_entry_for_each_cell(cli):
    done = cli("run", "--json", stdin=notebook("x = 6", "", "x * 7"))
    assert [entry["info"]["result"] for entry in json.loads(done.stdout)] == [None, None, "42"]


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (notebook("1")[:-9], [], "not a notebook"),
        ('{"nbformat": 3, "worksheets": []}', [], "format 4"),
        ('{"nbformat": 4, "cells": [7]}', [], "damaged"),
        (notebook(), [], "no code cell"),
        (notebook("1", language="cobol"), [], "language"),
        (notebook("1"), ["--script"], "--script"),
    ],
    ids=range(6),
)
def test_a_notebook_that_cannot_run_is_refused(cli, content, flags, words):
    Path("n.ipynb").write_text(content)
    done = cli("run", "n.ipynb", *flags)
    assert done.returncode in (2, 125) and words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["run", "repl"])
def test_a_plotly_chart_is_saved(cli, command):
    code = 'display({"application/vnd.plotly.v1+json": {"data": [{"name": "Oslo"}]}}, raw=True)\n'
    assert "saved outputs/chart-1.html" in cli(command, stdin=code).stderr
    assert '"Oslo"' in Path("outputs/chart-1.html").read_text()


def test_json_prints_only_the_entry(cli):
    done = cli("run", "--json", "-c", "print('a'); exit(2)")
    entry = json.loads(done.stdout)
    assert (entry["type"], entry["info"]["stdout"], done.returncode) == ("tool.execution", "a\n", 2)


@pytest.mark.parametrize(
    ("arguments", "exit_code", "words"),
    [
        (["missing.py"], 2, "missing.py"),
        (["-", "-c", "1"], 2, "not both"),
        (["-c", "1", "--memory", "lots"], 2, "512MiB"),
        (["-c", "1", "-e", "NOT_SET_HERE"], 2, "NOT_SET_HERE=VALUE"),
        (["-c", "1", "-l", "cobol"], 125, "language"),
        (["-c", "1", "--address", "unix:nothing-here"], 125, "unix:nothing-here"),
    ],
)
def test_the_commands_own_failures_are_short(cli, arguments, exit_code, words):
    done = cli("run", *arguments)
    assert done.returncode == exit_code
    assert words in done.stderr and "Traceback" not in done.stderr


def test_output_is_live_and_ctrl_c_stops_the_code(terminal, named_session):
    screen = terminal("run", "-c", "import time; x = 6 * 7; print(x); time.sleep(600)")
    screen.expect("42")
    screen.type("\x03")
    assert screen.process.wait() == 130
    assert named_session.run("x").result == "42"


def test_a_checker_in_no_known_language_is_not_blamed_on_the_language_option(cli):
    for name in ("solution.py", "1.in", "check"):
        Path(name).write_text("1")
    done = cli("grade", "solution.py", ".", "--language", "python", "--checker", "check")
    assert done.returncode == 2 and "rename it" in done.stderr and "--language" not in done.stderr
