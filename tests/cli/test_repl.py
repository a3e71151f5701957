from pathlib import Path

PIPED = """\
def double(x):
    return 2 * x

1 / 0
double(
    21)
!echo shell
:upload 'my data.txt' data.txt
:upload missing.txt
print(open('data.txt').read().upper(), file=open('new.txt', 'w'), flush=True)
:download new.txt
:quit
print('not reached')
"""


def test_piped_cells_share_state_and_outlast_mistakes(cli):
    Path("my data.txt").write_text("data")
    done = cli("repl", stdin=PIPED)
    assert (done.stdout, done.returncode) == ("42\nshell\n", 0)
    assert "ZeroDivisionError" in done.stderr and "missing.txt" in done.stderr
    assert Path("outputs/new.txt").read_text() == "DATA\n"


def test_a_named_session_is_left_open(cli, named_session):
    cli("repl", stdin="x = 1")
    assert named_session.run("x").result == "1"


def test_typing_streaming_and_ctrl_c(terminal, monkeypatch):
    # With a private server, which Ctrl-C must not reach.
    monkeypatch.delenv("EXECUTOR_ADDRESS")
    screen = terminal("repl")
    screen.expect(">>>")
    screen.type("for x in [111]:\rprint(x * 2); __import__('time').sleep(600)\r\r")
    screen.expect("222")
    screen.type("\x03")
    screen.expect("interrupted")
    screen.expect(">>>")
    screen.type("half a line\x03")
    screen.type("x * 3\r")
    screen.expect("333")
    screen.expect(">>>")
    screen.type("\x04")
    assert screen.process.wait() == 0
