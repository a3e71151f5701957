"""`executor serve`."""

from typing import Any

import click

from executor.cli.common import server_options


@click.command("serve", params=server_options.options())
def command(**given: Any) -> None:
    """Serve the code interpreter over gRPC.

    Each flag is also a variable: --max-memory is EXECUTOR_MAX_MEMORY.
    """
    settings = server_options.parse(given)
    server_options.prepare_grpc()
    from executor.server import main
    from executor.server.telemetry import logs

    logs.configure(settings.log_level)
    server_options.run(lambda: main.serve(settings))
