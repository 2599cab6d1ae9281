"""One app's MCP endpoint. A tool call becomes a request to the gate, which alone decides on it."""

from dataclasses import replace
from functools import partial

from msgspec import UNSET

from tollhouse.manifest.invocation import BadArguments, Invocation, Invoker
from tollhouse.manifest.mcp_catalogue import Catalogue
from tollhouse.manifest.model import Tool
from tollhouse.manifest.routes import route_key
from tollhouse.proxy.auth.callers import authenticate
from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.backends.mcp.sessions import Sessions
from tollhouse.proxy.call.calls import Calls
from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import Backend, Reply, Request
from tollhouse.proxy.core.hub import KeyStore
from tollhouse.proxy.core.memory_budget import count_buffered, read_counted
from tollhouse.proxy.core.shares.heavy_work import json_weight
from tollhouse.proxy.protocols.mcp import elicitation, transport
from tollhouse.proxy.protocols.mcp.app_tools import AppTools
from tollhouse.proxy.protocols.mcp.authorization import challenge
from tollhouse.proxy.protocols.mcp.elicitation import Question
from tollhouse.proxy.protocols.mcp.progress import ProgressReply
from tollhouse.proxy.protocols.mcp.results import Gathering, ResultBackend, ResultReply
from tollhouse.proxy.protocols.mcp.wasm_routes import WasmRoutes
from tollhouse.tokens.identity import bearer
from tollhouse.tokens.signatures import unverified_claims
from tollhouse.wire import mcp
from tollhouse.wire.headers import JSON, NO_STORE
from tollhouse.wire.mcp import Message, RpcError, failure
from tollhouse.wire.price import credits_in, price_text

_WANT_A_TOKEN = ("payer_required", "route_forbidden")


class McpServer:
    def __init__(
        self,
        app: App,
        backend: Backend,
        config: Config,
        calls: Calls,
        tokens: Tokens,
        store: KeyStore,
        sessions: Sessions,
    ) -> None:
        manifest = replace(app.manifest, configure=app.configure)
        self.catalogue = Catalogue(manifest, app.name, app.image_digest)
        self._invoker = Invoker(manifest)
        self._origins = frozenset(origin.encode() for origin in config.cors.origins)
        self._body_limit = min(config.limits.mcp_body_bytes, config.limits.body_bytes)
        self._result_limit = config.limits.mcp_result_bytes
        self._auth = config.auth
        self._calls = calls
        self._tokens = tokens
        self._store = store
        self._heavy = calls.heavy
        self._backend = backend
        self._quiet_seconds = config.limits.mcp_progress_seconds
        self._own = AppTools(app, backend, self.catalogue, calls, sessions, self._result_limit)
        self._wasm_routes: WasmRoutes | None = None

    @property
    def wasm_routes(self) -> WasmRoutes:
        self._wasm_routes = self._wasm_routes or WasmRoutes(self.catalogue, self._calls)
        return self._wasm_routes

    async def serve_tool(self, app: App, key: str, request: Request, reply: Reply) -> None:
        """The plain route to a tool of the app's own server. Raises Refusal."""
        tool = self._own.find(request.path)
        transport.admit(request, self._origins)
        await self._own.serve(app, tool, key, request, await self._read(app, request), reply)

    async def serve(self, app: App, request: Request, reply: Reply) -> None:
        """Raises Refusal."""
        transport.admit(request, self._origins)
        request.context.at_mcp_endpoint = True
        if (sent := request.fields.get(b"authorization")) and self._is_endpoint_token(sent):
            await self._require_good_token(app, request)
        message = None
        try:
            text = await self._read(app, request)
            read = partial(mcp.read_message, text)
            message = await self._heavy.run(request.owner, json_weight(text), read)
            if message.id is UNSET:  # a notification runs nothing, whatever its method
                await reply.send(202, [], b"")
                return
            routing, inherited = transport.sort_headers(request)
            transport.check_version(message, routing)
            if message.method == "tools/call":
                await self._call(app, message, request, routing, inherited, reply)
            else:
                answer = message.answer(self.catalogue.answer(message))
                count_buffered(request, len(answer))
                await reply.send(200, [JSON, NO_STORE], answer)
            return
        except RpcError as error:
            request.context.record.code = "bad_mcp_request"
            status, body = error.status, error.render(message.id if message else None)
        # Only now, since the error's traceback holds all that was decoded.
        await reply.send(status, [JSON, NO_STORE], body)

    def _is_endpoint_token(self, authorization: bytes) -> bool:
        if token := self._tokens.remembered(authorization):
            return bool(token.mcp_hosts)
        return bool(self._tokens.mcp_hosts_in(unverified_claims(bearer(authorization) or b"")))

    async def _require_good_token(self, app: App, request: Request) -> None:
        """Even for what is free, or its client would go on unnamed and never renew it."""
        caller, _ = await authenticate(request, app, self._tokens)
        if caller.platform is None:
            invalid = challenge(app, self._auth, request, "invalid_token")
            raise Refusal(401, "invalid_token", caller.bad_token, [invalid])

    async def _read(self, app: App, request: Request) -> bytes:
        if not isinstance(request.body, bytes):  # so that a payer's upload is in their own share
            request.context.payer = (await authenticate(request, app, self._tokens))[0].payer
        return await read_counted(request, self._body_limit)

    async def _call(
        self,
        app: App,
        message: Message,
        request: Request,
        routing: dict[bytes, bytes],
        inherited: list[tuple[bytes, bytes]],
        reply: Reply,
    ) -> None:
        tool = self.catalogue.find(message)
        arguments = message.arguments()
        if message.modern and (mirrors := self.catalogue.mirrors(tool)):
            check = partial(transport.check_mirrors, mirrors, arguments, routing)
            await self._heavy.run(request.owner, json_weight(arguments), check)
        progress: ProgressReply | None = None
        result: ResultReply | None = None
        try:
            try:
                method, target, body, media = await self._invocation(tool, arguments, request)
                approvals = {
                    request.fields.get(b"x-billing-approved", b"").strip(),
                    (message.params.meta.approved or "").encode().strip(),
                }
                if elicitation.is_answer(message):
                    elicited = await self._elicited(app, tool, message, request)
                    approvals = {elicited, *approvals} if elicited else set()
                # Two that differ make one that matches no price.
                approval = b", ".join(sorted(filter(None, approvals)))

                headers = transport.tool_headers(request, inherited, message, approval, media)
                call = request.unwrapped(method, target, headers, body, request.leg)
                if (token := message.progress_token) and transport.takes_events(request):
                    reply = progress = ProgressReply(reply, call, token, self._quiet_seconds)
                backend: ResultBackend
                if route := app.manifest.mcp_route(tool):
                    relay = progress.relay if progress else None
                    backend = self._own.backend_for(tool, body, message.modern, relay)
                else:
                    backend = Gathering(self._backend, self._heavy, self._result_limit)
                result = ResultReply(reply, call, message, backend)
                # Straight to the gate: a Wasm app's own door would find an approval in the body.
                await self._calls.serve(app, backend, route_key(call.path), call, result, route)
                return
            except Refusal as refusal:
                if result and result.answered:
                    raise
                refused = refusal.with_traceback(None)
            await self._refuse(app, tool, message, request, reply, refused)
        finally:
            if progress:
                progress.close()

    async def _invocation(self, tool: Tool, arguments: bytes, request: Request) -> Invocation:
        are_read = tool.method == "GET" or "{" in tool.endpoint or tool.places or tool.when
        weight = json_weight(arguments) if are_read else 0
        invoke = partial(self._invoker.request, tool, arguments)
        try:
            return await self._heavy.run(request.owner, weight, invoke)
        except BadArguments as error:
            raise Refusal(400, "bad_arguments", str(error)) from None

    async def _question(
        self, app: App, payer: str, tool: Tool, message: Message, request: Request
    ) -> Question:
        pose = partial(Question, request.peer.leaf, app, payer, tool, message)
        return await self._heavy.run(request.owner, json_weight(message.arguments()), pose)

    async def _elicited(self, app: App, tool: Tool, message: Message, request: Request) -> bytes:
        caller, _ = await authenticate(request, app, self._tokens)
        if caller.payer is None:
            return b""
        question = await self._question(app, caller.payer, tool, message, request)
        credits = await question.approved(self._store.first_use)
        if tool.price and tool.price.most == credits:  # the question was for this price list
            return tool.price.text.encode()
        return price_text(credits).encode() if credits else b""

    async def _refuse(
        self,
        app: App,
        tool: Tool,
        message: Message,
        request: Request,
        reply: Reply,
        refusal: Refusal,
    ) -> None:
        """As a failed result, since clients lose the body of any status but 200."""
        request.context.record.code = refusal.code
        caller, _ = await authenticate(request, app, self._tokens)
        said = dict(refusal.headers)
        meta = {mcp.REFUSAL: refusal.code}
        if price := said.get(b"X-Billing-Price"):
            meta[mcp.ASKED_PRICE] = price.decode()
        if call_id := said.get(b"X-Billing-Call-Id"):
            meta[mcp.CALL_ID] = call_id.decode()
        headers = [JSON, NO_STORE, *refusal.headers]

        unnamed = refusal.code in _WANT_A_TOKEN and not (caller.payer or caller.asserted)
        if unnamed or (refusal.code == "payer_required" and caller.cannot_pay):
            invalid = "invalid_token" if b"authorization" in request.fields else None
            status, why = (401, invalid) if unnamed else (403, "insufficient_scope")
            headers.append(challenge(app, self._auth, request, why))
            headers.append((b"X-Tollhouse-Refusal", refusal.code.encode()))
            error = RpcError(status, refusal.message, data=meta)
            await reply.send(status, headers, error.render(message.id))
            return
        result = failure(refusal.message, meta)
        unapproved = refusal.code == "approval_required"
        if unapproved and price and caller.payer and elicitation.can_be_asked(message):
            question = await self._question(app, caller.payer, tool, message, request)
            if tool.price and tool.price.text == price.decode():
                result = question.ask(tool.price.most, tool.price)
            elif credits := credits_in(price.decode()):  # that of a route which overlaps the tool's
                result = question.ask(credits)
        await reply.send(200, headers, message.answer(result))
