"""The one path to an app: route, authenticate, authorise, price, consent, dispatch, charge."""

from functools import partial

from tollhouse.manifest.model import Route
from tollhouse.manifest.price import Price
from tollhouse.manifest.routes import BadPath
from tollhouse.proxy.auth.callers import authenticate
from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.auth.wallet import proves_wallet
from tollhouse.proxy.call.relay import header_lines, presented, relay
from tollhouse.proxy.call.replay import replay_if_paid
from tollhouse.proxy.call.sale import Seller
from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.caller import Caller
from tollhouse.proxy.core.errors import AppFault, Refusal
from tollhouse.proxy.core.exchange import Backend, Reply, Request
from tollhouse.proxy.core.hub import Services
from tollhouse.proxy.core.memory_budget import read_counted
from tollhouse.proxy.core.messages import BlockedPayers
from tollhouse.proxy.core.shares.heavy_work import STEP_WEIGHT, HeavyWork, json_weight
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.rules import gate
from tollhouse.tokens.signatures import KeySet
from tollhouse.wire.headers import scrub_answer

_ALLOW = (b"Allow", b"GET, POST, PUT, PATCH, DELETE, OPTIONS")


class Calls:
    def __init__(
        self,
        config: Config,
        recorder: FeeRecorder,
        services: Services,
        tokens: Tokens,
        wallet_keys: KeySet | None,
    ) -> None:
        self.blocked = BlockedPayers()
        self.heavy = HeavyWork()
        self._audience = config.auth.audience
        self._top_up_url = config.fees.top_up_url
        self._recorder = recorder
        self._keys = services.keys
        self._hub = services.control
        self._tokens = tokens
        self._wallet_keys = wallet_keys
        self._when_bytes = min(config.limits.when_body_bytes, config.limits.body_bytes)
        self._seller = Seller(
            recorder, services.keys, self.heavy, config.auth.issuer, config.limits
        )

    async def serve(
        self,
        app: App,
        backend: Backend,
        key: str,
        request: Request,
        reply: Reply,
        route: Route | None = None,
    ) -> None:
        """`key` is the route key of the request's path. Raises Refusal.

        `route` is given for a tool of the app's MCP server, since no key leads to one.
        """
        if route is None:
            try:
                route = app.manifest.route(key)
            except BadPath as error:
                raise bad_path(error) from None
        caller, credentials = await authenticate(request, app, self._tokens)
        context = request.context
        context.payer, context.asserted = caller.payer, caller.asserted
        context.api_key = caller.api_key
        request.peer.count_as(caller.payer)
        price = route.price_for(request.method)
        refusal: Refusal | None = None
        try:
            configuring, role = gate.authorise(app, route, key, request, caller, self._audience)
            if route.choices and route.needs_choice(request.method) and not configuring:
                route = await self._choose(route, request)
                price = route.price_for(request.method)
            tool = None if configuring else route.priced
            if tool and tool.price:
                context.record.tool = tool.name
                if request.method == "OPTIONS":
                    await reply.send(204, [_ALLOW], b"")
                    return
                context.price = await self._admit(app, tool.price, price, request, caller)
        except Refusal as refused:
            refusal = refused
        if refusal:
            try:
                if await replay_if_paid(self._keys, app, price, request, reply, refusal):
                    return
                raise refusal
            finally:
                refusal = None  # its traceback and this frame would be a cycle

        lines = header_lines(app, request, credentials, caller, role)
        try:
            if tool and context.price and caller.payer:
                await self._seller.sell(
                    app, backend, tool.name, context.price, caller.payer, request, lines, reply
                )
            elif not await replay_if_paid(self._keys, app, price, request, reply, None):
                await self._serve_free(app, backend, configuring, request, lines, reply)
        except AppFault as fault:
            context.record.fault = str(fault)
            raise fault.refusal() from None

    async def _choose(self, route: Route, request: Request) -> Route:
        gate.refuse_upgrade(request)
        needed = route.needs_body(request.method)
        body = await read_counted(request, self._when_bytes) if needed else b""
        choose = partial(gate.choose, route, request, body)
        weight = json_weight(body) + STEP_WEIGHT * (len(request.target) + len(route.choices))
        return await self.heavy.run(request.owner, weight, choose)

    async def _admit(
        self, app: App, listed: Price, due: Price | None, request: Request, caller: Caller
    ) -> Price | None:
        """The approved price, with a slot and credit held for it; or None if a wallet waives it."""
        gate.refuse_upgrade(request)
        if listed.max:
            gate.refuse_uncountable(listed, request)
        recorder, context = self._recorder, request.context
        if not recorder.take_slot(app.name):
            await recorder.reserve(app.name, recall=caller.payer is not None)
        approved = None
        try:
            if not (due and due.free_for_wallet and await self._is_wallet(request)):
                payer = gate.payer_of(app, listed, caller, self.blocked, self._top_up_url)
                for name, most in gate.holds_for(app, due, payer, caller.api_key, recorder.terms):
                    if not recorder.credit.take(name, most):
                        await self._borrow(name, most)
                    context.holds += ((name, most),)
                approved = gate.consent(listed, due, request)
        finally:
            if approved is None:
                recorder.release(app.name, context.holds)
        return approved

    async def _borrow(self, name: str, credits: int) -> None:
        if missing := await self._recorder.credit.borrow_and_take(name, credits):
            raise gate.short_of(name, missing, self._top_up_url)

    async def _is_wallet(self, request: Request) -> bool:
        if self._wallet_keys is None:
            return False
        return await proves_wallet(request, self._wallet_keys, self._keys.first_use)

    async def _serve_free(
        self,
        app: App,
        backend: Backend,
        configuring: bool,
        request: Request,
        lines: bytes,
        reply: Reply,
    ) -> None:
        if b"idempotency-key" in request.fields:  # on a free call it is the app's to honour
            lines += b"Idempotency-Key: %b\r\n" % request.fields[b"idempotency-key"]
        answer = await backend.send(request, lines)
        try:
            if configuring and 200 <= answer.status < 300 and app.awaiting_config:
                await self._hub.configured(app.name, app.instance)
            headers = scrub_answer(answer.headers, paid=False)
            await relay(answer, headers, presented(request, reply))
        finally:
            answer.close()


def bad_path(error: BadPath) -> Refusal:
    return Refusal(400, "bad_path", str(error))
