from pathlib import Path

from executor import Client
from executor.cli import COMMANDS


def test_a_session_from_start_to_end(cli):
    Path("id").write_text(cli("session", "new", "--memory", "256MiB", "-e", "A=a").stdout)
    Path("é 1.txt").write_text("one")

    def step(*arguments):
        return cli(*arguments, "--session-file", "id")

    assert step("upload", "é 1.txt", "--to", "in").returncode == 0
    step("run", "-c", "import os; x = open('in/é 1.txt').read() + os.environ['A']")
    assert step("run", "-c", "x").stdout == "'onea'\n"
    assert step("session", "files").stdout.split(maxsplit=1) == ["3", "in/é 1.txt\n"]
    assert "saved é 1-2.txt" in step("download", "/workspace/in/é 1.txt").stderr
    assert Path("é 1-2.txt").read_text() == "one"
    assert step("session", "close").returncode == 0
    assert step("run", "-c", "x").returncode == 125


def test_a_transfer_needs_a_named_session(cli):
    done = cli("download", "file")
    assert done.returncode == 2 and "executor session new" in done.stderr


def test_a_missing_file_leaves_nothing(cli, named_session):
    done = cli("download", "missing")
    assert done.returncode == 125 and "missing" in done.stderr
    assert not list(Path().iterdir())


def test_a_long_transfer_shows_progress(terminal, named_session):
    Path("big").write_bytes(bytes(8 << 20))
    for arguments in (["upload", "big"], ["download", "big", "-o", "back"]):
        screen = terminal(*arguments)
        screen.expect("50%")
        screen.expect("100%")
        assert screen.process.wait() == 0
    assert Path("back/big").stat().st_size == 8 << 20


def test_health_on_tcp_and_on_a_unix_socket(cli):
    assert cli("health").stdout == "SERVING\n"
    with Client.local(preload="none") as private:
        assert cli("health", "--address", private.address).returncode == 0
    assert cli("health", "--address", private.address).returncode == 1


def test_help_lists_every_command(cli):
    listed = cli("--help").stdout.partition("Commands:\n")[2]
    assert [line.split()[0] for line in listed.splitlines()] == list(COMMANDS)


def test_an_empty_file_names_no_session_and_no_snapshot(cli):
    Path("id").write_text("\n")
    for arguments in (["files", "--session-file"], ["new", "--snapshot-file"]):
        done = cli("session", *arguments, "id")
        assert done.returncode == 2 and "id is empty" in done.stderr
