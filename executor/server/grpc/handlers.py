"""A handler for each RPC of the proto, all made alike."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from executor.access.tokens import Tokens
from executor.engine.refusal import Refusal, bad_request
from executor.engine.service import RPCS, STALL_SECONDS, Service, Streamed
from executor.server import errors
from executor.server.access import authenticate

Context = grpc.aio.ServicerContext[bytes, Any]


def make(service: Service, tokens: Tokens) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
    """Each is registered as if its caller streamed, so that gRPC reads only when asked."""
    handlers: dict[str, Any] = {}
    for name, rpc in RPCS.items():
        kind = "stream_stream" if rpc.server_streaming else "stream_unary"
        handlers[name] = getattr(grpc, f"{kind}_rpc_method_handler")(
            functools.partial(_handle, service, tokens, rpc),
            response_serializer=GetMessageClass(rpc.output_type).SerializeToString,
        )
    return handlers


async def _handle(
    service: Service, tokens: Tokens, rpc: MethodDescriptor, _: object, context: Context
) -> Any:
    try:
        caller = authenticate(context, tokens)
        caller.seconds_left = context.time_remaining()
        context.add_done_callback(lambda _: caller.until_answered.close())  # type: ignore[arg-type]
        if (request := await _read(rpc, context)) is None:
            raise bad_request("the request", "has no message")
        if rpc.client_streaming:
            request = Streamed(request, _rest(rpc, context))
        if not rpc.server_streaming:
            return await service.call(rpc.name, request, caller)
        # Not `yield`, so that a cancellation arrives at once.
        async with contextlib.aclosing(service.stream(rpc.name, request, caller)) as responses:
            async for response in responses:
                await context.write(response)
    except (Refusal, errors.LinkError) as error:
        await context.abort(*errors.to_grpc(error))


async def _read(rpc: MethodDescriptor, context: Context) -> Any:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            data = await context.read()
        return GetMessageClass(rpc.input_type).FromString(data) if isinstance(data, bytes) else None
    except TimeoutError:
        raise bad_request("a message", f"did not come within {STALL_SECONDS} s") from None
    except DecodeError:
        raise bad_request("a message", f"is not a valid {rpc.input_type.name}") from None


async def _rest(rpc: MethodDescriptor, context: Context) -> AsyncIterator[Any]:
    while (message := await _read(rpc, context)) is not None:
        yield message
