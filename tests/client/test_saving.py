import pytest

from executor import File
from executor.client.files import saving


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
