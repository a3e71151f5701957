"""`executor health`."""

import click
import grpc

from executor.cli.common.connection import Connection, connection_options
from executor.cli.common.options import SECONDS
from executor.client.endpoint import Endpoint, is_serving
from executor.client.errors import translate


@click.command("health")
@click.option(
    "--timeout", type=SECONDS, default=5, metavar="SECONDS", help="How long to wait. [default: 5]"
)
@connection_options
def command(*, timeout: float, connection: Connection) -> None:
    """Exit with 0 if a server is ready for work, else with 1. Needs no token."""
    endpoint = Endpoint(connection.address, "", connection.tls)
    with endpoint.channel() as channel:
        try:
            serving = is_serving(channel, timeout=timeout)
        except grpc.RpcError as failure:
            raise click.ClickException(str(translate(failure, endpoint.address))) from None
    if not serving:
        raise click.ClickException(f"the server at {endpoint.address} is starting or stopping")
    click.echo("SERVING")
