"""What the hub's aiohttp applications share: JSON in and out, and our form of refusal."""

from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from tollhouse.proxy.core.errors import (
    Refusal,
    bad_request,
    body_too_large,
    internal_error,
    method_not_allowed,
)
from tollhouse.proxy.core.logs import log_bug

Document = TypeVar("Document")


def json_response(document: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(document) + b"\n"
    return web.Response(status=status, body=body, content_type="application/json")


def read_json(body: bytes, shape: type[Document]) -> Document:
    try:
        return msgspec.json.decode(body.decode("utf-8-sig"), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise bad_request(f"invalid request body: {error}") from None


async def read_body(request: web.Request) -> bytes:
    if (request.content_length or 0) > request.client_max_size:
        raise body_too_large(request.client_max_size)
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise body_too_large(request.client_max_size) from None
    except (web.RequestPayloadError, ConnectionError):
        raise bad_request("the request body broke off") from None


def refusals(not_found: str) -> Middleware:
    @web.middleware
    async def answer(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except Refusal as raised:
            refusal = raised
        except web.HTTPNotFound:
            refusal = Refusal(404, "not_found", not_found)
        except web.HTTPMethodNotAllowed as error:
            refusal = method_not_allowed(*sorted(error.allowed_methods))
        except Exception as error:
            log_bug(error)
            refusal = internal_error()
        status, headers, body = refusal.render()
        fields = [(name.decode(), value.decode()) for name, value in headers]
        return web.Response(status=status, headers=fields, body=body)

    return answer
