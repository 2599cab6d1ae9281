"""The one path to an app: route, authenticate, authorise, price, consent, dispatch, charge."""

from collections.abc import Awaitable, Callable

from tollhouse.manifest.model import Price
from tollhouse.manifest.routes import BadPath
from tollhouse.proxy.auth.callers import authenticate
from tollhouse.proxy.auth.tokens import KeySet, Tokens
from tollhouse.proxy.auth.wallet import proves_wallet
from tollhouse.proxy.call.relay import refusal_for, relay
from tollhouse.proxy.call.sale import Seller
from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.exchange import AppFault, Backend, Refusal, Reply, Request
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.rules import gate
from tollhouse.wire.headers import render, scrub_answer

_ALLOW = (b"Allow", b"GET, POST, PUT, PATCH, DELETE, OPTIONS")


class Calls:
    def __init__(
        self,
        config: Config,
        till: FeeRecorder,
        store: FeeStore,
        tokens: Tokens,
        wallet_keys: KeySet | None,
        configured: Callable[[str, str], Awaitable[None]],
    ) -> None:
        self.blocked = gate.BlockedPayers()
        self._audience = config.auth.audience
        self._till = till
        self._store = store
        self._tokens = tokens
        self._wallet_keys = wallet_keys
        self._configured = configured
        self._seller = Seller(till, store, config.auth.issuer, config.limits)

    async def serve(
        self, app: App, backend: Backend, key: str, request: Request, reply: Reply
    ) -> None:
        """`key` is the route key of the request's path. Raises Refusal."""
        try:
            route = app.manifest.route(key)
        except BadPath as error:
            raise bad_path(error) from None
        caller, credentials = await authenticate(request, app, self._tokens)
        configuring, role = gate.authorise(app, route, key, request, caller, self._audience)
        lines = _header_lines(request, credentials, caller, role)

        try:
            tool = route.priced
            if tool and tool.price and not configuring:
                request.peer.record.tool = tool.name
                if request.method == "OPTIONS":
                    await reply.send(204, [_ALLOW], b"")
                    return
                if b"upgrade" in request.fields:
                    raise Refusal(400, "upgrade_refused", "a priced route cannot be upgraded")

                try:
                    payer = await self._admit(app, tool.price, request, caller)
                except Refusal:
                    payer = caller.payer
                    if payer and await self._seller.replay_if_paid(app, payer, request, reply):
                        return
                    raise
                if payer is not None:
                    await self._seller.sell(
                        app, backend, tool.name, tool.price.credits, payer, request, lines, reply
                    )
                    return

            if b"idempotency-key" in request.fields:  # on a free call it is the app's to honour
                lines += b"Idempotency-Key: %b\r\n" % request.fields[b"idempotency-key"]
            answer = await backend.send(request, lines)
            try:
                if configuring and 200 <= answer.status < 300 and app.awaiting_config:
                    await self._configured(app.name, app.instance)
                await relay(answer, scrub_answer(answer.headers, paid=False), reply)
            finally:
                answer.close()
        except AppFault as fault:
            request.peer.record.fault = str(fault)
            raise refusal_for(fault) from None

    async def _admit(
        self, app: App, price: Price, request: Request, caller: gate.Caller
    ) -> str | None:
        """The payer, with a slot reserved for the fee; or None for a call that a wallet frees."""
        await self._till.reserve(app.name)
        payer = None
        try:
            if not (price.free_for_wallet and await self._is_wallet(request)):
                payer = gate.consent(app, price.credits, request, caller, self.blocked)
        finally:
            if payer is None:
                self._till.release(app.name)
        return payer

    async def _is_wallet(self, request: Request) -> bool:
        if self._wallet_keys is None or request.method == "HEAD":
            return False
        return await proves_wallet(request, self._wallet_keys, self._store.first_use)


def bad_path(error: BadPath) -> Refusal:
    return Refusal(400, "bad_path", str(error))


def _header_lines(
    request: Request, credentials: bytes, caller: gate.Caller, role: str | None
) -> bytes:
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
