"""`executor upload`."""

import posixpath
from pathlib import Path

import click

from executor.cli.common import options, transfers
from executor.cli.common.connection import FILE, Connection, connection_options
from executor.client.files.file import named_sources


@click.command("upload")
@click.argument("files", type=FILE, nargs=-1, required=True)
@click.option("--to", default="", metavar="FOLDER", help="A folder in the workspace.")
@options.session_option
@connection_options
def command(
    *, files: tuple[Path, ...], to: str, session_id: str | None, connection: Connection
) -> None:
    """Copy local files into a session's workspace."""
    named_sources(files)  # Refuses two files of one name, before either has replaced the other.
    with connection.client() as client:
        session = client.attach(options.required(session_id))
        for file in files:
            transfers.upload(session, file, posixpath.join(to, file.name))
