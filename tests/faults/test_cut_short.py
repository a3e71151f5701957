"""Work that is cut short, or has run out of something, leaves nothing stuck or mixed up."""

import contextlib
import queue
import resource
import time

import grpc
import psutil

from executor.v1 import executor_pb2 as pb
from tests.support import MIB, refusal, start_server, wait_until


def test_an_upload_ends_with_its_session(api_session):
    messages = queue.SimpleQueue()
    messages.put(pb.UploadFileRequest(session_id=api_session.id, path="file", size_bytes=1))
    upload = api_session.stub.UploadFile.future(iter(messages.get, None), timeout=60)
    wait_until(lambda: api_session.value("import os; os.listdir()"))
    api_session.call("DeleteSession")
    messages.put(pb.UploadFileRequest(chunk=b"x"))
    messages.put(None)
    assert refusal(upload.result)[0] == "SESSION_NOT_FOUND"


def test_stdin_of_a_call_that_never_ran_is_dropped(api_session):
    # A stopped worker takes no input, so the interrupt comes while it is being sent.
    api_session.bash("(sleep 0.1; kill -STOP 2; sleep 1; kill -CONT 2) &")
    time.sleep(0.4)
    request = pb.ExecuteRequest(code="1", session_id=api_session.id, stdin=bytes(4 * MIB))
    call = api_session.stub.Execute.future(request)
    time.sleep(0.3)
    api_session.call("InterruptSession")
    call.result()
    assert api_session.value("import sys; sys.stdin.read()") == ""


def test_a_workspace_that_the_code_has_locked_still_takes_a_new_worker(api_session):
    assert api_session.run("import os; os.chmod('.', 0); os.abort()").state_lost
    assert api_session.value("6 * 7") == 42


def test_code_that_has_used_up_its_descriptors_keeps_its_variables(api_session):
    code = "held = []\nfor _ in range(2000): held.append(open('/dev/null'))"
    assert "Too many open files" in api_session.run(code).error.message
    assert api_session.value("count = len(held); held.clear(); count") > 900


def test_output_cut_between_calls_is_flagged(api_session):
    api_session.bash("(while [ ! -e go ]; do sleep 0.01; done; seq 20000; touch done) &")
    api_session.upload("go", b"")
    wait_until(lambda: len(api_session.call("ListFiles").files) == 2)
    response = api_session.run("1")
    assert response.truncated and response.stdout_truncated and response.stdout.endswith("20000\n")


def test_code_that_cannot_be_measured_does_not_go_on():
    with start_server() as server, server.api.session() as session:
        events = session.stream("import time; time.sleep(600)", request_id="once")
        next(events)
        process = psutil.Process(server.process.pid)
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            # The watchdog's own thread may notice first, and kill it.
            with contextlib.suppress(grpc.RpcError):
                assert list(events)[-1].done.status == pb.STATUS_CRASHED
            assert events.code() in (grpc.StatusCode.ABORTED, grpc.StatusCode.OK)
        finally:
            process.rlimit(resource.RLIMIT_NOFILE, limits)
        with contextlib.suppress(grpc.RpcError):
            assert session.run("1", request_id="once").result != "1"
        assert session.value("'time' in globals()") is False
