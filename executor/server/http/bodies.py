"""Turns JSON into an ExecuteRequest, and an ExecuteResponse into JSON."""

import json
import re
from typing import Any

from google.protobuf import json_format

from executor.engine.refusal import bad_request
from executor.v1 import executor_pb2 as pb

# More than any valid request has. Without it, 64 MiB of `[{},{},...` would parse into gigabytes.
_MOST_PUNCTUATION = 1 << 21
_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]*+={0,2}\s*")


def parse(body: bytes | bytearray) -> pb.ExecuteRequest:
    if sum(map(body.count, b",[{")) > _MOST_PUNCTUATION:
        raise bad_request("the body", "holds too many values")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise bad_request("the body", f"is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise bad_request("the body", 'must be an object, such as {"code": "6 * 7"}')
    _check_base64("stdin", fields.get("stdin"))
    if isinstance(files := fields.get("files"), list):
        for index, file in enumerate(files):
            if isinstance(file, dict):
                _check_base64(f"files[{index}].content", file.get("content"))
    try:
        return json_format.ParseDict(fields, pb.ExecuteRequest())
    except Exception as error:  # not only ParseError: an enum of 1e400 gives an OverflowError
        problem = " ".join(str(error)[:500].split()).encode(errors="replace").decode()
        raise bad_request("the body", f"is not an ExecuteRequest: {problem}") from None


def render(response: pb.ExecuteResponse) -> bytes:
    # With the empty fields too, so that `.stdout` and `.exitCode` are always there.
    fields = json_format.MessageToDict(response, always_print_fields_with_no_presence=True)
    return json.dumps(fields, ensure_ascii=False).encode()


def _check_base64(field: str, value: Any) -> None:
    """protobuf would drop the other characters in silence, and decode what is left."""
    if isinstance(value, str) and not _BASE64.fullmatch(value):
        raise bad_request(field, "must be base64")
