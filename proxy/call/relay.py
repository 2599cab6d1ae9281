"""What passes between the caller and the app: our word on the request, and the answer."""

from tollhouse.proxy.core.caller import Caller
from tollhouse.proxy.core.exchange import Answer, Reply, Request
from tollhouse.wire.headers import Headers, render


def header_lines(request: Request, credentials: bytes, caller: Caller, role: str | None) -> bytes:
    """What the app is sent: the caller's headers that may pass, then what we assert."""
    peer = request.peer
    # Apps know three tags, and a batched quote binds the session just as a challenge does.
    tag = "challenge" if peer.attestation == "batched" else peer.attestation
    ours = (
        f"X-Forwarded-For: {peer.address}\r\nX-Forwarded-Proto: https\r\n"
        f"X-Privasys-Transport: {request.leg}\r\nX-Privasys-Attestation: {tag}\r\n"
    )
    if caller.asserted:
        ours += f"X-Privasys-Sub: {caller.asserted}\r\n"
        if caller.via:
            ours += f"X-Privasys-Sub-Via: {caller.via}\r\n"
    if role and caller.platform:
        ours += f"X-Privasys-Configure-Authorized: role={role}; sub={caller.platform.subject}\r\n"
    return b"%b%bX-Forwarded-Host: %b\r\n%b" % (
        render(request.passed),
        credentials,
        request.fields[b"host"],
        ours.encode(),
    )


def presented(request: Request, reply: Reply) -> Reply:
    """Takes a tool's answer, and gives it in the form of the route that the caller used."""
    alias = request.context.alias
    return alias.present(reply) if alias else reply


async def relay(answer: Answer, headers: Headers, reply: Reply) -> None:
    """Passes the answer on as it arrives."""
    more = not answer.complete
    await reply.send(answer.status, headers, answer.take(), more, answer.reason)
    while more:
        await answer.wait()
        more = not answer.complete
        await reply.write(answer.take(), more)
