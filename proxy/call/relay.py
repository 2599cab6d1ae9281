"""What passes between the caller and the app: our word on the request, and the answer."""

import hmac
from collections.abc import Awaitable
from functools import lru_cache

from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.caller import Caller
from tollhouse.proxy.core.exchange import Answer, Reply, Request
from tollhouse.wire.headers import Headers
from tollhouse.wire.sizes import KIB

# An answer of a stated length up to this may wait until it is whole, so that its head can carry
# its receipt or its metered fee.
HELD_BYTES = 256 * KIB


def header_lines(
    app: App, request: Request, credentials: bytes, caller: Caller, role: str | None
) -> bytes:
    """What the app is sent: the caller's headers that may pass, then what we assert."""
    peer = request.peer
    subject = caller.payer or caller.asserted
    lines = b"%b%bX-Forwarded-Host: %b\r\n%b%b" % (
        request.passed,
        credentials,
        request.fields[b"host"],
        _arrival(peer.address, request.leg, peer.attestation),
        _pseudonym(app.caller_key, subject) if subject else b"",
    )
    if caller.asserted:
        lines += f"X-Privasys-Sub: {caller.asserted}\r\n".encode()
        if caller.via:
            lines += f"X-Privasys-Sub-Via: {caller.via}\r\n".encode()
    if role and caller.platform:
        subject = caller.platform.subject
        lines += f"X-Privasys-Configure-Authorized: role={role}; sub={subject}\r\n".encode()
    return lines


@lru_cache(maxsize=4096)
def _arrival(address: str, leg: str, attestation: str) -> bytes:
    # Apps know three tags, and a batched quote binds the session just as a challenge does.
    tag = "challenge" if attestation == "batched" else attestation
    return (
        f"X-Forwarded-For: {address}\r\nX-Forwarded-Proto: https\r\n"
        f"X-Privasys-Transport: {leg}\r\nX-Privasys-Attestation: {tag}\r\n"
    ).encode()


@lru_cache(maxsize=16384)
def _pseudonym(key: bytes, subject: str) -> bytes:
    """Keyed, so that an app can neither try subjects against it nor compare it with another's."""
    digest = hmac.digest(key, subject.encode(), "sha256")
    return b"X-Tollhouse-Caller: %b\r\n" % digest[:16].hex().encode()


def presented(request: Request, reply: Reply) -> Reply:
    """Takes a tool's answer, and gives it in the form of the route that the caller used."""
    alias = request.context.alias
    return alias.present(reply) if alias else reply


def relay(answer: Answer, headers: Headers, reply: Reply) -> Awaitable[None]:
    """Passes the answer on as it arrives."""
    if answer.complete:
        return reply.send(answer.status, headers, answer.take(), False, answer.reason)
    return _relay_stream(answer, headers, reply)


async def _relay_stream(answer: Answer, headers: Headers, reply: Reply) -> None:
    await reply.send(answer.status, headers, answer.take(), True, answer.reason)
    more = True
    while more:
        await answer.wait()
        more = not answer.complete
        await reply.write(answer.take(), more)
