"""Lets pages from the origins that the config names see a price, approve it and read the charge."""

from tollhouse.proxy.core.exchange import Reply, ReplyFilter, Request
from tollhouse.wire.headers import Headers

_EXPOSED = (
    b"X-Billing-Price, X-Billing-Charged, X-Billing-Call-Id, X-Billing-Receipt, Retry-After,"
    b" X-Billing-Usage, Idempotent-Replayed, X-Tollhouse-Refusal, X-Privasys-Payer-Refused,"
    b" X-Privasys-Inner-Status, X-Privasys-Reason, X-Privasys-EncAuth-Reject, WWW-Authenticate"
)
ALLOW_ORIGIN = b"Access-Control-Allow-Origin"


def preflight_method(request: Request) -> bytes | None:
    if request.method != "OPTIONS":
        return None
    return next(iter(request.header_values(b"access-control-request-method")), None)


def preflight_headers(method: bytes, allowed_headers: bytes) -> Headers:
    return [
        (b"Access-Control-Allow-Methods", method),
        (b"Access-Control-Allow-Headers", allowed_headers),
        (b"Access-Control-Max-Age", b"600"),
    ]


async def answer_preflight(request: Request, reply: Reply, method: bytes) -> None:
    asked = request.header_values(b"access-control-request-headers")
    allowed = b", ".join([b"Authorization, Content-Type, X-Billing-Approved", *asked])
    await reply.send(204, preflight_headers(method, allowed), b"")


class CorsReply(ReplyFilter):
    def __init__(self, inner: Reply, origin: bytes) -> None:
        super().__init__(inner)
        self._origin = origin

    def rewrite(self, status: int, headers: Headers) -> Headers:
        # Whether cookies may cross is the app's decision about its own choice of origin.
        replaced = [ALLOW_ORIGIN.lower()]
        if (ALLOW_ORIGIN.lower(), self._origin) not in ((n.lower(), v) for n, v in headers):
            replaced.append(b"access-control-allow-credentials")
        return [
            *(header for header in headers if header[0].lower() not in replaced),
            (ALLOW_ORIGIN, self._origin),
            (b"Access-Control-Expose-Headers", _EXPOSED),
            (b"Vary", b"Origin"),
        ]
