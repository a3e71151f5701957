"""`executor download`."""

from pathlib import Path

import click

from executor.cli.common import options, transfers
from executor.cli.common.connection import Connection, connection_options


@click.command("download")
@click.argument("paths", nargs=-1, required=True)
@options.output_dir_option(".")
@options.overwrite_option
@options.session_option
@connection_options
def command(
    *,
    paths: tuple[str, ...],
    output_dir: Path,
    overwrite: bool,
    session_id: str | None,
    connection: Connection,
) -> None:
    """Copy files out of a session's workspace."""
    with connection.client() as client:
        session = client.attach(options.required(session_id))
        for path in paths:
            transfers.download(session, path, output_dir, overwrite=overwrite)
