import json
import os
import pickle

import lxml.html
import pytest

from executor import File, FilesNotSavedError, Result
from executor.client.files import charts, saving
from executor.v1 import executor_pb2 as pb


def save(folder, name, content, **options):
    return saving.save(folder, File(name, len(content), "", content), **options)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["../up", "a/../../up", "/{root}/absolute", "..", "", "a//b/.", "bell\a\x1b[2J\n", "\0"]
)
def test_no_name_leads_outside_the_folder(tmp_path, name):
    folder = tmp_path / "out"
    path = save(folder, name.format(root=tmp_path), b"x")
    assert path.resolve().is_relative_to(folder) and str(path).isprintable()
    assert files_in(tmp_path) == {path: b"x"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_links_in_the_folder_are_not_followed(tmp_path, overwrite):
    folder, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    folder.mkdir()
    elsewhere.mkdir()
    (folder / "dir").symlink_to(elsewhere)
    (folder / "file").symlink_to(elsewhere / "file")
    assert save(folder, "dir/a", b"x", overwrite=overwrite) == folder / "dir-2" / "a"
    assert save(folder, "file", b"x", overwrite=overwrite) == folder / "file-2"
    assert not files_in(elsewhere)


def test_a_taken_name_gets_a_number_unless_overwriting(tmp_path):
    names = [save(tmp_path, "a.txt", content).name for content in (b"1", b"2", b"3")]
    assert names == ["a.txt", "a-2.txt", "a-3.txt"]
    assert (tmp_path / "a.txt").read_bytes() == b"1"
    assert save(tmp_path, "a.txt", b"4", overwrite=True) == tmp_path / "a.txt"
    assert (tmp_path / "a.txt").read_bytes() == b"4"


def test_a_saved_file_is_executable_only_if_it_was(tmp_path):
    files = [{"path": "a", "content": b"", "executable": True}, {"path": "b", "content": b""}]
    saved = Result("", pb.ExecuteResponse(files=files)).save(tmp_path)
    assert [os.access(path, os.X_OK) for path in saved] == [True, False]


def test_the_longest_name_can_be_saved_twice(tmp_path):
    name = "数" * 85
    assert len({save(tmp_path, name, b"x"), save(tmp_path, name, b"x")}) == 2


def test_a_result_saves_its_files_and_images(client, tmp_path):
    result = client.run(
        "import os, matplotlib.pyplot as plt\n"
        "os.mkdir('dir'); open('dir/empty', 'w').close(); print(1, file=open('plot-1.png', 'w'))\n"
        "plt.plot([1]);"
    )
    empty, namesake, plot = result.save(tmp_path, overwrite=True)
    assert (empty, empty.read_bytes()) == (tmp_path / "dir" / "empty", b"")
    assert namesake.read_text() == "1\n"
    assert plot.read_bytes().startswith(b"\x89PNG")


TWO_FILES = "!head -c 3M /dev/zero > big; echo 1 > small"


def test_a_sessions_result_fetches_what_did_not_fit(any_session, tmp_path):
    ran = any_session.run(TWO_FILES, max_response_bytes=1 << 20)
    *_, streamed = any_session.stream(TWO_FILES, max_response_bytes=1 << 20)
    for result in (ran, streamed):
        assert result.files[0].content is None
        assert [path.stat().st_size for path in result.save(tmp_path)] == [3 << 20, 2]
    copied = pickle.dumps(ran)
    assert pickle.loads(copied) == ran and any_session.id.encode() not in copied


@pytest.mark.parametrize("cause", ["only a session", "has changed", "session"])
def test_a_file_that_cannot_be_had_is_an_error_after_the_rest(client, session, tmp_path, cause):
    runner = client if cause == "only a session" else session
    result = runner.run(TWO_FILES, max_response_bytes=1 << 20)
    session.upload(b"other", "big") if cause == "has changed" else session.close()
    with pytest.raises(FilesNotSavedError, match=f"'big'.*{cause}") as caught:
        result.save(tmp_path)
    assert (caught.value.saved, caught.value.missing) == ([tmp_path / "small"], ["big"])
    assert os.listdir(tmp_path) == ["small"]


@pytest.mark.parametrize("library", ["/* plotly.js */", None], ids=["installed", "hosted"])
def test_a_hostile_chart_stays_data_in_its_page(tmp_path, monkeypatch, library):
    monkeypatch.setattr(charts, "_installed_library", lambda: library)
    figure = {"layout": {"title": "é</script><script>alert(1)</script><!--<script>\\<"}}
    shown = {"data": {charts.PLOTLY: json.dumps(figure, ensure_ascii=False).encode()}}
    (path,) = Result("", pb.ExecuteResponse(displays=[shown])).save(tmp_path)
    page = lxml.html.parse(path)
    data, _library, _draw = page.findall(".//script")
    assert (path.name, data.get("type")) == ("chart-1.html", "application/json")
    assert json.loads(data.text) == figure
    (policy,) = page.xpath("//meta[@http-equiv='Content-Security-Policy']/@content")
    assert policy.startswith("default-src 'none'")
