"""POST /__privasys/attest and the documents against which callers check its evidence."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import msgspec

from tollhouse.attestation import binding
from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.proxy.core.errors import Refusal, method_not_allowed
from tollhouse.proxy.core.exchange import Peer, Reply, Request, send_json
from tollhouse.proxy.core.hub import QuoteSource, Services
from tollhouse.proxy.core.memory_budget import count_buffered
from tollhouse.proxy.core.messages import Quoted
from tollhouse.wire.charges import STORE_HEADER
from tollhouse.wire.headers import JSON, NO_STORE, Headers

BODY_BYTES = 64 * 1024
MODES = ("challenge", "deterministic", "batched")

_BINARY = (b"Content-Type", b"application/octet-stream")
_JWS = (b"Content-Type", b"application/jose")


class AttestRefusal(Refusal):
    """A refusal in the shape of the attest protocol."""

    def render(self) -> tuple[int, Headers, bytes]:
        status, headers, _ = super().render()
        document = {"v": 2, "error": self.message, "code": self.code}
        return status, headers, msgspec.json.encode(document) + b"\n"


class Pacer:
    """Holds requests that come faster than `rate` a second, each for a second at most."""

    BURST_SECONDS = 0.5
    LONGEST_HOLD = 1.0

    def __init__(self, rate: float) -> None:
        self._interval = 1 / rate
        self._booked_until = 0.0

    async def wait(self) -> None:
        now = time.monotonic()
        ahead = min(max(self._booked_until - now, 0), self.BURST_SECONDS + self.LONGEST_HOLD)
        self._booked_until = now + ahead + self._interval
        if ahead > self.BURST_SECONDS:
            await asyncio.sleep(ahead - self.BURST_SECONDS)


# Single challenges, repeats on one connection and 503s are paced, or callers who ask in a loop
# would take this process's time from paid calls. Hardware gives one challenge a second, and
# 10,000 connections that re-attest every five minutes need 33.
_pacer = Pacer(rate=50)


class _Ask(msgspec.Struct):
    v: int = 0
    mode: str | None = None
    leaf: str = ""
    context: str | None = None


async def attest(request: Request, reply: Reply, hub: Services) -> None:
    peer = request.peer
    paced = False
    try:
        if request.method != "POST":
            raise method_not_allowed("POST")
        mode, context = _read_ask(await request.read(BODY_BYTES), peer.leaf.spki_hash)
        if paced := mode == "challenge" or peer.attestation != "none":
            await _pacer.wait()
        quoted = await _evidence(mode, context, peer, hub.quotes)
    except Refusal as refusal:
        if refusal.status == 503 and not paced:
            await _pacer.wait()
        raise AttestRefusal(
            refusal.status, refusal.code, refusal.message, refusal.headers
        ) from None
    document: dict[str, object] = {
        "v": 2,
        "mode": mode,
        "tee": quoted.tee,
        "quote": b64u(quoted.quote),
        "gpu_evidence": None,
        "quote_time": quoted.time,
        "client_evidence": "none",
        "client_context": None,
    }
    if quoted.proof is not None:
        document["proof"] = [b64u(node) for node in quoted.proof]
    peer.attestation = mode
    await send_json(reply, document, headers=[await store_header(hub)])


async def store_header(hub: Services) -> tuple[bytes, bytes]:
    return STORE_HEADER.encode(), (await hub.keys.store_id()).encode()


async def collateral(request: Request, reply: Reply, hub: Services) -> None:
    await _send_document(request, reply, JSON, hub.quotes.collateral)


async def boot_log(request: Request, reply: Reply, hub: Services) -> None:
    await _send_document(request, reply, _BINARY, hub.control.boot_log)


async def release(request: Request, reply: Reply, hub: Services) -> None:
    await _send_document(request, reply, _JWS, hub.control.release)


async def _send_document(
    request: Request, reply: Reply, kind: tuple[bytes, bytes], read: Callable[[], Awaitable[bytes]]
) -> None:
    if request.method != "GET":
        raise method_not_allowed("GET")
    document = await read()
    count_buffered(request, 2 * len(document))  # as the hub sent it, and encrypted
    await reply.send(200, [kind, NO_STORE], document)


def _read_ask(body: bytes, spki_hash: bytes) -> tuple[str, bytes]:
    try:
        ask = msgspec.json.decode(body, type=_Ask)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _malformed(f"invalid JSON: {error}") from None
    if ask.v != 2:
        raise _malformed("v must be 2")
    mode = ask.mode or "challenge"
    if mode not in MODES:
        raise _malformed(f"mode must be one of {', '.join(MODES)}")
    leaf = _32_bytes("leaf", ask.leaf)
    context = b"" if mode == "deterministic" else _32_bytes("context", ask.context or "")
    if leaf != spki_hash:
        raise Refusal(404, "unknown_leaf", "unknown leaf: ask for this connection's own")
    return mode, context


def _32_bytes(name: str, text: str) -> bytes:
    try:
        if len(value := from_b64u(text)) == 32:
            return value
    except ValueError:
        pass
    raise _malformed(f"{name} must be 32 bytes in base64url")


def _malformed(message: str) -> Refusal:
    return Refusal(400, "bad_attest_request", message)


async def _evidence(mode: str, context: bytes, peer: Peer, quotes: QuoteSource) -> Quoted:
    client = peer.client
    if mode == "deterministic":
        return await quotes.deterministic(peer.leaf.spki_hash, client)
    exported = peer.export_keying_material(binding.EXPORTER_LABEL, context)
    value = binding.challenge_data(peer.leaf.spki_hash, context, exported)
    if mode == "batched":
        return await quotes.batched(value, client)
    return await quotes.challenge(value, client)
