"""The hash of a request, which an idempotency key and a receipt both name."""

from tollhouse.attestation.receipts import request_hasher
from tollhouse.proxy.core.exchange import BodyStream, Request
from tollhouse.wire.sizes import KIB

_READ_FIRST_BYTES = 64 * KIB


class RequestHash:
    """Stands in for a streamed body, and hashes it as it passes."""

    def __init__(self, request: Request, target: str) -> None:
        self.digest: bytes | None = None  # until the body has been read to its end
        self.length: int | None = None
        self._hasher = request_hasher(request.method, target)
        self._body: BodyStream
        if isinstance(request.body, bytes):
            self._hasher.update(request.body)
            self.digest = self._hasher.digest()
        else:
            self._body, request.body = request.body, self
            self.length = self._body.length

    async def read(self) -> bytes:
        piece = await self._body.read()
        self._hasher.update(piece)
        if not piece:
            self.digest = self._hasher.digest()
        return piece

    async def finish(self) -> None:
        """Reads the rest of a body that will not be forwarded."""
        while self.digest is None:
            await self.read()


async def hash_request(request: Request) -> RequestHash:
    """A small body is read first, so that its hash is known even if the app ignores it."""
    body = request.body
    if not isinstance(body, bytes) and body.length is not None and body.length <= _READ_FIRST_BYTES:
        await request.read(_READ_FIRST_BYTES)
    return RequestHash(request, request.target)


def as_sent(request: Request, request_hash: RequestHash) -> RequestHash:
    """A key names the tool's request, but a receipt the one that the caller really sent."""
    alias = request.context.alias
    return RequestHash(request, alias.target) if alias else request_hash
