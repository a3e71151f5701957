"""Answers that a real server gives rarely, or not yet, from a scripted one."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from executor import ExecutorError, RemoteFileChangedError
from executor.v1 import executor_pb2 as pb
from executor.v1 import executor_pb2_grpc


def refuse(context, code, reason):
    status = status_pb2.Status(code=code.value[0], message="as scripted")
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason))
    context.abort_with_status(rpc_status.to_status(status))


class Scripted(executor_pb2_grpc.ExecutorServiceServicer):
    downloads = 0

    def Execute(self, request, context):
        refuse(context, grpc.StatusCode.UNAVAILABLE, "NEW_REASON")

    def ExecuteStream(self, request, context):
        if request.request.code == "refused":
            self.Execute(request, context)
        yield pb.ExecuteStreamResponse.FromString(b"\xfa\x06\x00")  # Field 111, empty.
        yield pb.ExecuteStreamResponse(done={"status": 99})

    def GetServerInfo(self, request, context):
        return pb.GetServerInfoResponse(enforcement=99)

    def GetSession(self, request, context):
        return pb.GetSessionResponse(session={"id": request.session_id})

    def DownloadFile(self, request, context):
        """The path is the number of attempts that fail."""
        self.downloads += 1
        yield pb.DownloadFileResponse(chunk=b"version %d" % self.downloads)
        if self.downloads <= int(request.path):
            refuse(context, grpc.StatusCode.ABORTED, "FILE_CHANGED")


@pytest.fixture
def scripted(connect):
    server = grpc.server(ThreadPoolExecutor(2))
    executor_pb2_grpc.add_ExecutorServiceServicer_to_server(Scripted(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield connect(f"127.0.0.1:{port}")
    server.stop(None).wait()


def test_unknown_values_and_events_do_not_raise(scripted):
    (result,) = scripted.stream("1")
    assert (result.status, result.ok) == ("unknown", False)
    assert result.to_entry()["info"]["status"] == "unknown" and "unknown" in repr(result)
    assert scripted.info().enforcement == "unknown"


def test_an_unknown_reason_is_no_broken_connection(scripted):
    with pytest.raises(ExecutorError, match="as scripted") as caught:
        scripted.run("refused")
    assert (type(caught.value), caught.value.reason) == (ExecutorError, "NEW_REASON")


def test_a_download_of_a_changing_file_starts_again(scripted):
    assert scripted.attach("id").download("3") == b"version 4"


def test_a_file_that_keeps_changing_is_an_error(scripted, tmp_path):
    with pytest.raises(RemoteFileChangedError):
        scripted.attach("id").download("4", tmp_path / "file")
    assert not list(tmp_path.iterdir())
