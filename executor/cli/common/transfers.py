"""Uploads and downloads for a person: a bar on a long one, and a note of where the file went."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from executor.cli.common.terminal import note, printable
from executor.client import File, FilesNotSavedError, Result, Session
from executor.client.files.file import stored_path
from executor.client.files.saving import place, save_all
from executor.client.files.transfer import Progress

# Below this a bar would only flicker.
LONG_BYTES = 4 << 20


def upload(session: Session, file: Path, path: str) -> None:
    with _bar(f"Uploading {file.name}", file.stat().st_size) as progress:
        uploaded = session.upload(file, path, progress=progress)
    note(f"uploaded {uploaded.path} ({uploaded.size_bytes:,} bytes)")


def download(session: Session, path: str, folder: Path, *, overwrite: bool) -> None:
    """Save a workspace file in `folder` under its last name, as `cp` would."""
    relative = stored_path(path)
    size = next((file.size_bytes for file in session.list_files() if file.path == relative), 0)
    target = place(folder, path.rpartition("/")[2], overwrite=overwrite)
    _download(session, path, size, target, overwrite)
    note(f"saved {target}")


def save(result: Result, session: Session | None, folder: Path, *, overwrite: bool) -> None:
    """As `Result.save`. A missing file only gets a note, so that the code's exit code stands."""

    def fetch(file: File, target: Path, overwrite: bool) -> None:
        assert session
        _download(session, file.path, file.size_bytes, target, overwrite)

    shown, failure = result.images + result.charts, None
    try:
        saved = save_all(
            folder, result.files, shown, overwrite=overwrite, fetch=fetch if session else None
        )
    except FilesNotSavedError as error:
        saved, failure = list(error.saved), error
    for path in saved:
        note(f"saved {path}")
    if failure:
        note(f"{failure}" if session else f"{failure} (executor session --help)")


def _download(session: Session, path: str, size: int, target: Path, overwrite: bool) -> None:
    with _bar(f"Downloading {path}", size) as progress:
        session.download(path, target, overwrite=overwrite, progress=progress)


def print_files(session: Session) -> None:
    for file in session.list_files():
        click.echo(f"{file.size_bytes:>13,}  {printable(file.path)}")


@contextmanager
def _bar(label: str, size: int) -> Iterator[Progress]:
    hidden = size < LONG_BYTES or not sys.stderr.isatty()
    with click.progressbar(
        length=size, label=printable(label), file=sys.stderr, hidden=hidden, width=0
    ) as bar:
        yield lambda done, _: bar.update(done - bar.pos)
