"""Why a request is refused, as the API says it."""

import logging
from collections.abc import Mapping

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from tollhouse.ledger.errors import KeyReused, LedgerError, LimitReached, NotFound, StorageError

log = logging.getLogger(__name__)

_CODES = {404: "not_found", 405: "wrong_method", 413: "too_large"}


class Refusal(msgspec.Struct):
    """`error` is for people, and `code` for programs."""

    error: str
    code: str


class Problem(Exception):
    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or {}


def bad_request(message: str) -> Problem:
    return Problem(400, "bad_request", message)


def try_later(status: int, code: str, message: str) -> Problem:
    return Problem(status, code, message, {"Retry-After": "1"})


def json_answer(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    body = msgspec.json.encode(document) + b"\n"
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


@web.middleware
async def refusing(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (Problem, LedgerError, web.HTTPError) as error:
        problem = _as_problem(error)
    # A message may quote a request's bytes that were not UTF-8.
    message = str(problem).encode(errors="replace").decode()
    return json_answer(Refusal(message, problem.code), problem.status, problem.headers)


def _as_problem(error: Problem | LedgerError | web.HTTPError) -> Problem:
    match error:
        case Problem():
            return error
        case web.HTTPError():
            allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
            code = _CODES.get(error.status, "bad_request")
            return Problem(error.status, code, error.text or error.reason, allow)
        case StorageError():
            log.error("%s", error)  # it names the database, which is no caller's business
            return try_later(503, "unavailable", "the ledger's database is out of reach")
        case NotFound():
            return Problem(404, "not_found", str(error))
        case LimitReached():
            return Problem(409, "too_many_keys", str(error))
        case KeyReused():
            return Problem(422, "idempotency_mismatch", str(error))
    return bad_request(str(error))
