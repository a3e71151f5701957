"""`executor doctor`."""

from typing import Any

import click

from executor.cli.common import server_options

_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


@click.command("doctor", params=server_options.options())
def command(**given: Any) -> None:
    """Try each protection on this host. Exits with 0 if serving is safe.

    It takes the settings of `executor serve`, and listens on none of their addresses.
    """
    settings = server_options.parse(given)
    server_options.prepare_grpc()
    from executor.server.doctor import checks
    from executor.server.telemetry import logs

    logs.configure("error")

    async def report() -> bool:
        safe = True
        async for grade, subject, text in checks.examine(settings):
            click.echo(f"{click.style(f'{grade:4}', fg=_COLOURS[grade])}  {subject}: {text}")
            safe &= grade != "FAIL"
        return safe

    if not server_options.run(report):
        raise click.ClickException("Serving is not safe on this host as it is set up.")
    click.echo("Serving is safe.")
