"""The flags of `serve` and `doctor`, made from the settings, and how both of them run."""

import os
import sys
import typing
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import click
import pydantic

from executor.server.settings import Settings

_T = TypeVar("_T")


class _Several(click.ParamType):  # type: ignore[type-arg]
    name = "value"
    envvar_list_splitter = ","


def options() -> list[click.Parameter]:
    made: list[click.Parameter] = []
    for name, field in Settings.model_fields.items():
        flag, text = name.replace("_", "-"), (field.description or "").replace("\n", " ")
        details: dict[str, Any] = {"metavar": "VALUE"}
        if field.annotation is bool:
            flag, details = f"{flag}/--no-{flag}", {"is_flag": True}
        elif typing.get_origin(field.annotation) is list:
            details = {"multiple": True, "type": _Several()}
        elif typing.get_origin(field.annotation) is typing.Literal:
            details = {"type": click.Choice(typing.get_args(field.annotation))}
        if field.default not in (None, []) and "Default:" not in text:
            text += f" Default: {default_text(field.default)}."
        details |= {"envvar": f"EXECUTOR_{name.upper()}", "show_envvar": True}
        made.append(click.Option([f"--{flag}"], default=None, help=text, **details))
    return made


def default_text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return (
        value.human_readable().replace(".0", "")
        if isinstance(value, pydantic.ByteSize)
        else str(value)
    )


def parse(given: dict[str, Any]) -> Settings:
    if sys.platform != "linux":
        raise click.ClickException(
            "The server needs Linux. On macOS and Windows, `make run` and `make demo` start it in"
            " a container (see docs/deploy.md), and the client works as it is."
        )
    try:
        return Settings(**{name: value for name, value in given.items() if value not in (None, ())})
    except pydantic.ValidationError as error:
        problems = [
            f"--{str(each['loc'][0]).replace('_', '-')} (EXECUTOR_{str(each['loc'][0]).upper()})"
            f" is {each['input']!r}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()
        ]
        raise click.UsageError("\n".join(problems)) from None


def prepare_grpc() -> None:
    """Must come before grpc is imported."""
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # the server starts nsjail, which runs no gRPC
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its lines are not JSON, and may name peers


def run(work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
    import uvloop

    from executor.sandbox.errors import HostError

    try:
        return uvloop.run(work())
    except HostError as error:
        raise click.ClickException(str(error)) from None
