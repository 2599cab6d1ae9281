"""Reads what a request gives an operation. Whatever could be read in two ways is refused."""

from collections import Counter

import msgspec
from aiohttp import web

from tollhouse.ledger.server.operations import Input, Operation
from tollhouse.ledger.server.problems import Problem, bad_request
from tollhouse.wire.strict_json import read_json

KEY_HEADER = "Idempotency-Key"
MAX_KEY_LENGTH = 255


async def read_input(operation: Operation, request: web.Request) -> Input:
    try:
        if operation.method != "POST":
            return msgspec.convert(_parameters(request), operation.takes, strict=False)
        if request.query_string:
            raise bad_request("this takes a JSON body, and no query")
        return msgspec.convert(await _body(request), operation.takes)
    except msgspec.ValidationError as error:
        raise bad_request(str(error)) from None


def _parameters(request: web.Request) -> dict[str, str]:
    pairs = [*request.query.items(), *request.match_info.items()]
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise bad_request(f"`{name}` is given twice")
    return dict(pairs)


async def _body(request: web.Request) -> object:
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise Problem(415, "compressed", "send the body uncompressed")
    body = await request.read()
    try:
        return read_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise bad_request(f"the body must be JSON: {error}") from None


def read_idempotency_key(operation: Operation, request: web.Request) -> str | None:
    keys = request.headers.getall(KEY_HEADER, [])
    if operation.needs_key is None or not (keys or operation.needs_key):
        return None
    if len(keys) != 1:
        raise bad_request(f"send one {KEY_HEADER}, such as the payment's id")
    key = keys[0].strip()
    if not (0 < len(key) <= MAX_KEY_LENGTH and key.isascii() and key.isprintable()):
        raise bad_request(f"an {KEY_HEADER} is 1 to {MAX_KEY_LENGTH} printable ASCII characters")
    return key
