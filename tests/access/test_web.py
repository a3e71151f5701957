import asyncio
import json

import pytest

from executor.access.address import Address
from executor.access.gate import Gate
from executor.access.tokens import Tokens
from executor.access.web import Guard

TOKEN = "0123456789abcdef"


def post(headers, *, tokens="", address="127.0.0.1:8000"):
    """The owner that the app saw, or the status and reason of the refusal."""
    headers = {"host": "localhost:8000", "content-type": "application/json"} | headers
    pairs = [(key.encode(), value.encode()) for key, value in headers.items()]
    owners, sent = [], []

    async def app(scope, receive, send):
        owners.append(scope["tenant"])

    async def send(message):
        sent.append(message)

    guard = Guard(
        app, gate=Gate(Tokens.load(tokens), open_to_all=True), address=Address.parse(address)
    )
    asyncio.run(guard({"type": "http", "method": "POST", "headers": pairs}, None, send))
    if owners:
        return owners[0]
    return sent[0]["status"], json.loads(sent[1]["body"])["error"]["reason"]


@pytest.mark.parametrize(
    ("headers", "outcome"),
    [
        ({}, ""),
        ({"host": "[::1]", "content-type": "Application/JSON; charset=utf-8"}, ""),
        ({"origin": "https://page.example"}, (403, "BAD_ORIGIN")),
        ({"origin": "http://localhost:3000"}, (403, "BAD_ORIGIN")),
        ({"origin": "null"}, (403, "BAD_ORIGIN")),
        ({"host": "page.example:8000"}, (403, "BAD_HOST")),
        ({"host": "unix:8000"}, (403, "BAD_HOST")),
        ({"content-type": "text/plain; application/json"}, (415, "BAD_REQUEST")),
    ],
)
def test_a_web_page_cannot_call_loopback(headers, outcome):
    assert post(headers) == outcome


def test_a_token_names_the_caller_behind_any_host():
    tokens = f"ada:{TOKEN}"
    assert post({}, tokens=tokens) == (401, "BAD_TOKEN")
    proxied = {"authorization": f"Bearer {TOKEN}", "host": "proxy.example"}
    assert post(proxied, tokens=tokens) == "ada"


def test_an_open_listener_takes_any_host_but_no_origin():
    assert post({"host": "executor:8000"}, address="0.0.0.0:8000") == ""
    assert post({"origin": "null"}, address="0.0.0.0:8000") == (403, "BAD_ORIGIN")
