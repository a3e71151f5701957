"""`executor session`."""

import click

from executor.cli import options, transfers
from executor.cli.connection import Connection, connection_options
from executor.client import Limits


@click.group("session")
def command() -> None:
    """Keep variables and files between commands.

    \b
    export EXECUTOR_SESSION=$(executor session new)
    executor upload sales.xlsx
    executor run analysis.py
    executor session close
    """


@command.command()
@options.env_option
@options.idle_timeout_option
@options.limit_options
@connection_options
def new(
    *, env: dict[str, str], idle_timeout: float | None, limits: Limits, connection: Connection
) -> None:
    """Start a session and print its id, which is a secret."""
    with connection.client() as client:
        click.echo(client.session(limits=limits, idle_timeout=idle_timeout, env=env).id)


@command.command()
@options.session_option
@connection_options
def files(*, session_id: str | None, connection: Connection) -> None:
    """List the workspace's files, with their sizes in bytes."""
    with connection.client() as client:
        transfers.print_files(client.attach(options.required(session_id)))


@command.command()
@options.session_option
@connection_options
def close(*, session_id: str | None, connection: Connection) -> None:
    """End the session, with its processes and files."""
    with connection.client() as client:
        client.attach(options.required(session_id)).close()
