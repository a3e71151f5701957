import io
import os
import random

import pytest

from executor import BadRequestError, Limits, RemoteFileNotFoundError, WorkspaceFullError

CONTENT = random.Random(0).randbytes(5 * 2**20 + 1)


def test_a_path_goes_up_and_down_with_progress(any_session, tmp_path):
    source, target = tmp_path / "数据 é.bin", tmp_path / "new" / "copy.bin"
    source.write_bytes(CONTENT)
    up, down = [], []
    file = any_session.upload(source, progress=lambda *step: up.append(step))
    assert (file.path, file.size_bytes) == (source.name, len(CONTENT))
    any_session.download(file.path, target, progress=lambda *step: down.append(step))
    assert target.read_bytes() == CONTENT
    assert os.listdir(target.parent) == ["copy.bin"]
    assert len(up) > 1 and up[-1] == (len(CONTENT), len(CONTENT))
    assert len(down) > 1 and down[-1] == (len(CONTENT), None)


@pytest.mark.parametrize("content", [b"", b"some bytes"])
def test_bytes_go_up_and_down(any_session, content):
    any_session.upload(content, "folder/file")
    assert any_session.download("folder/file") == content


def test_file_objects_are_used_from_their_position_and_left_open(any_session):
    source, target = io.BytesIO(b"skip:rest"), io.BytesIO()
    source.seek(5)
    target.write(b"kept:")
    any_session.upload(source, "file")
    any_session.download("file", target)
    assert target.getvalue() == b"kept:rest"
    assert not source.closed


def test_a_pipe_can_be_uploaded(any_session):
    reader, writer = os.pipe()
    os.write(writer, b"piped")
    os.close(writer)
    with open(reader, "rb") as pipe:
        any_session.upload(pipe, "file")
    assert any_session.download("file") == b"piped"


def test_bytes_need_a_name(any_session):
    with pytest.raises(BadRequestError, match="need a path"):
        any_session.upload(b"x")


def test_a_source_that_fails_raises_its_own_error_and_changes_nothing(any_session):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise OSError("the disk is gone")
            return super().read(size)

    any_session.upload(b"old", "file")
    with pytest.raises(OSError, match="the disk is gone"):
        any_session.upload(Failing(CONTENT), "file")
    assert any_session.download("file") == b"old"


def test_a_refused_upload_has_a_typed_error(any_client):
    with any_client.session(limits=Limits(disk_bytes=2 << 20)) as session:
        # The refusal races with the sending, so try it several times.
        for _ in range(10):
            with pytest.raises(WorkspaceFullError):
                session.upload(CONTENT, "file")
            with pytest.raises(BadRequestError, match="path"):
                session.upload(CONTENT[: 1 << 20], "../file")
        assert session.list_files() == []


def test_a_failed_download_leaves_the_destination_as_it_was(any_session, tmp_path):
    def give_up(done, total):
        raise RuntimeError("enough")

    any_session.upload(CONTENT, "file")
    target, stream = tmp_path / "target", io.BytesIO()
    target.write_text("old")
    for to in (target, tmp_path / "new", stream):
        with pytest.raises(RuntimeError, match="enough"):
            any_session.download("file", to, overwrite=True, progress=give_up)
        with pytest.raises(RemoteFileNotFoundError):
            any_session.download("missing", to, overwrite=True)
    assert os.listdir(tmp_path) == ["target"]
    assert (target.read_text(), stream.getvalue()) == ("old", b"")


def test_a_download_overwrites_only_when_asked(any_session, tmp_path):
    target = tmp_path / "target"
    any_session.upload(b"new", "file")
    with pytest.raises(FileExistsError):
        any_session.download("file", target, progress=lambda *_: target.write_text("meanwhile"))
    with pytest.raises(FileExistsError):
        any_session.download("file", target)
    assert target.read_text() == "meanwhile"
    any_session.download("file", target, overwrite=True)
    assert target.read_text() == "new"


def test_a_listing_has_every_page(any_session):
    any_session.run("for n in range(5000): open(f'{n:04}', 'w').close()")
    assert [file.path for file in any_session.list_files()] == [f"{n:04}" for n in range(5000)]


def test_a_returned_file_can_be_sent_back(any_client, any_session):
    (file,) = any_client.run("mkdir d; echo hi > d/f", language="bash").files
    assert any_client.run("!cat d/f", files=[file]).stdout.strip() == "hi"
    assert any_client.run("!cat g", files={"g": file}).stdout.strip() == "hi"
    listed = any_session.upload(file)
    assert any_session.download(listed) == b"hi\n" and listed.path == "d/f"
    with pytest.raises(BadRequestError, match="without its content"):
        any_session.upload(listed)


def test_a_script_stays_executable_on_its_way_in_and_out(any_client, any_session, tmp_path):
    script = tmp_path / "go.sh"
    script.write_text("#!/bin/sh\necho ran\n")
    script.chmod(0o755)
    made = any_client.run("./go.sh; cp go.sh copy; touch plain", language="bash", files=[script])
    assert made.stdout == "ran\n"
    copy, plain = made.files
    assert (copy.executable, plain.executable) == (True, False)
    assert any_client.run("./copy", language="bash", files=[copy]).stdout == "ran\n"
    for source in (script, copy, plain):
        any_session.upload(source)
    assert any_session.run("./go.sh; ./copy", language="bash").stdout == "ran\nran\n"
    for name in ("copy", "plain"):
        any_session.download(name, tmp_path / name)
        assert os.access(tmp_path / name, os.X_OK) == (name == "copy")
