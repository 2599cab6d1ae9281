"""An SDK's request: what of it goes to the app, and what tells its retries from other requests."""

import hashlib
import re
import time
from collections.abc import AsyncIterable, AsyncIterator

from tollhouse.client.errors import BadRequest
from tollhouse.client.options import RequestOptions
from tollhouse.wire.headers import BadHeader, Headers, content_length, sort_request_headers
from tollhouse.wire.sizes import MIB

# Where SDKs put their key. It is a placeholder or a local secret, and may be a vendor's real one.
API_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
# Up to this stated length a body keeps its Content-Length, since some apps cannot read chunks.
WHOLE_BYTES = 8 * MIB
RETRY_BYTES = 256 * MIB  # a retry is read whole, to find out which call it repeats

_WITHHELD = frozenset((*API_KEY_HEADERS, "host"))
# These are the same in every attempt. Any other header may differ.
_IDENTIFYING = (b"idempotency-key", b"accept", b"accept-encoding", b"content-encoding", b"range")
# And these, which count or trace attempts, do.
_PER_ATTEMPT = (
    *("x-stainless-", "traceparent", "tracestate", "baggage", "b3", "x-b3-", "sentry-trace"),
    *("x-datadog-", "x-amzn-trace-id", "x-cloud-trace-context", "x-request-id"),
    *("request-id", "x-ms-client-request-id", "amz-sdk-request", "x-amz-date", "x-retry", "date"),
)
_BOUNDARY = re.compile(rb'multipart/.*;\s*boundary="?([^";\s]+)', re.IGNORECASE)


class BodyHash:
    """Blind to a form's boundary, which an SDK draws anew for each attempt."""

    def __init__(self, boundary: bytes) -> None:
        self._delimiter = boundary and b"--" + boundary
        self._parts = hashlib.sha256()
        self._part = hashlib.sha256()
        self._undecided = b""  # it may be the start of a delimiter

    def update(self, piece: bytes) -> None:
        if not self._delimiter:
            self._part.update(piece)
            return
        *ended, rest = (self._undecided + piece).split(self._delimiter)
        for end in ended:
            self._part.update(end)
            self._parts.update(self._part.digest())
            self._part = hashlib.sha256()
        self._part.update(rest[: -len(self._delimiter)])
        self._undecided = rest[-len(self._delimiter) :]

    def finish(self) -> bytes:
        self._part.update(self._undecided)
        self._parts.update(self._part.digest())
        return self._parts.digest()


class SdkRequest:
    def __init__(
        self, method: str, target: str, headers: Headers, body: bytes | AsyncIterable[bytes]
    ) -> None:
        """Raises BadRequest."""
        try:
            fields, lines = sort_request_headers(headers)
        except BadHeader as error:
            raise BadRequest(str(error)) from None
        self.method = method
        self.target = target
        names = (line.partition(b":")[0].decode().lower() for line in lines.splitlines())
        self._headers = {
            name: fields[name.encode()].decode(errors="replace")
            for name in names
            if name not in _WITHHELD
        }
        key = fields.get(b"idempotency-key")
        self.key = None if key is None else key.decode(errors="replace")
        count = fields.get(b"x-stainless-retry-count", b"")
        self.retries = int(count) if count.isdigit() and len(count) < 10 else None
        form = _BOUNDARY.match(fields.get(b"content-type", b""))
        self.boundary = form[1] if form else b""
        length = fields.get(b"content-length", b"")
        self.is_short = length.isdigit() and content_length(length) <= WHOLE_BYTES
        identity = method, target, self.is_short, [fields.get(name) for name in _IDENTIFYING]
        self.head_hash = hashlib.sha256(repr(identity).encode()).digest()
        self.traits = frozenset(
            hash((name, value.partition(";")[0] if form and name == "content-type" else value))
            for name, value in self._headers.items()
            if not name.startswith(_PER_ATTEMPT)
        )
        self.body_hash = b""  # until the body's end has been seen
        self.progress_time = 0.0  # of an upload
        self._hash = BodyHash(self.boundary)
        self._body = body if isinstance(body, bytes) else self._hashed(body)
        if isinstance(body, bytes):
            self._hash.update(body)
            self.body_hash = self._hash.finish()

    async def read_whole(self) -> None:
        if isinstance(self._body, bytes):
            return
        body = bytearray()
        async for piece in self._body:
            body += piece
            if len(body) > RETRY_BYTES:
                raise BadRequest(f"a request of over {RETRY_BYTES // MIB} MiB cannot be retried")
        self._body = bytes(body)

    def use_boundary(self, boundary: bytes) -> None:
        """Under one key the manager takes only the very same bytes."""
        if boundary and self.boundary and isinstance(self._body, bytes):
            self._body = self._body.replace(b"--" + self.boundary, b"--" + boundary)
            kind = self._headers["content-type"].partition(";")[0]
            self._headers["content-type"] = f"{kind}; boundary={boundary.decode(errors='replace')}"
            self.boundary = boundary

    def options(self) -> RequestOptions:
        return {"headers": self._headers, "body": self._body, "idempotency_key": self.key}

    async def _hashed(self, body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        async for piece in body:
            self._hash.update(piece)
            self.progress_time = time.monotonic()
            yield piece
        self.body_hash = self._hash.finish()
