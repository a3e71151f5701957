"""Uploads and downloads for a person: a bar on a long one, and a note of where the file went."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from executor.cli.terminal import note, printable
from executor.client import Session
from executor.client.files.saving import place
from executor.client.files.transfer import Progress

# Below this a bar would only flicker.
LONG_BYTES = 4 << 20


def upload(session: Session, file: Path, path: str) -> None:
    with _bar(f"Uploading {file.name}", file.stat().st_size) as progress:
        uploaded = session.upload(file, path, progress=progress)
    note(f"uploaded {uploaded.path} ({uploaded.size_bytes:,} bytes)")


def download(session: Session, path: str, folder: Path, *, overwrite: bool) -> None:
    """Save a workspace file in `folder` under its last name, as `cp` would."""
    relative = path.removeprefix("/workspace/").removeprefix("/mnt/data/").removeprefix("./")
    size = next((file.size_bytes for file in session.list_files() if file.path == relative), 0)
    target = place(folder, path.rpartition("/")[2], overwrite=overwrite)
    fetch(session, path, size, target, overwrite=overwrite)


def fetch(session: Session, path: str, size: int, target: Path, *, overwrite: bool) -> None:
    with _bar(f"Downloading {path}", size) as progress:
        session.download(path, target, overwrite=overwrite, progress=progress)
    note(f"saved {target}")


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
