"""Works out who sent a request, and which of their credentials the app may see."""

from tollhouse.proxy.auth.tokens import BadKey, Token, Tokens
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.caller import Caller
from tollhouse.proxy.core.exchange import Request
from tollhouse.proxy.core.messages import ApiKey
from tollhouse.tokens.errors import BadToken
from tollhouse.tokens.identity import bearer
from tollhouse.wire.api_keys import MUCH_OF_A_SECRET
from tollhouse.wire.headers import render

_MOST_SUBPROTOCOLS = 8  # that are judged apart. The rest are judged as one.
_ELSEWHERE = "the token's audience is an MCP endpoint, and it is good only there"


async def authenticate(request: Request, app: App, tokens: Tokens) -> tuple[Caller, bytes]:
    """The caller, and the header lines of those credentials that are the app's own affair."""
    fields = request.fields
    caller = Caller()
    lines = b""
    tool = None

    if (value := fields.get(b"authorization")) is not None:
        token = tokens.remembered(value)
        if token is None and (sent := bearer(value)):
            token = await _verified(sent, tokens, caller)
        if token and (token.platform or _for_this_endpoint(token, request, app)):
            caller.platform = token.claims
            caller.payer, caller.cannot_pay = token.claims.subject, token.cannot_pay
        elif token and token.api_key:
            _pay_by_key(caller, token.api_key, app)
        else:
            if token:
                caller.bad_token = _ELSEWHERE if token.mcp_hosts else tokens.wrong_audience
            tool = _for_this_app(token, app)
            lines += _unless_withheld(request, b"authorization", token, tokens)

    if (value := fields.get(b"x-app-auth")) is not None:
        token = await _verified(value, tokens, caller)
        in_its_place = bearer(fields.get(b"authorization", b"")) is None
        if token and token.platform and in_its_place:
            caller.payer, caller.cannot_pay = token.claims.subject, token.cannot_pay
        elif token and token.api_key and in_its_place:
            _pay_by_key(caller, token.api_key, app)
        elif token and not token.platform:
            caller.bad_token = caller.bad_token or tokens.wrong_audience
        tool = tool or _for_this_app(token, app)
        lines += _unless_withheld(request, b"x-app-auth", token, tokens)

    # Nobody pays in place of a refused key, since whoever sent it meant to be bound by it.
    may_stand_in = caller.payer is None and caller.key_fault is None
    if tool:
        caller.asserted, caller.via = tool.claims.subject, tool.via
        if may_stand_in:
            caller.payer, caller.cannot_pay = caller.asserted, tool.cannot_pay
    elif request.subject:
        caller.asserted = request.subject
        if may_stand_in and request.subject_pays:
            caller.payer = request.subject

    if value := fields.get(b"sec-websocket-protocol"):
        items = value.split(b",", _MOST_SUBPROTOCOLS)
        offered = [item.strip() for item in items if not tokens.must_withhold(item)]
        if offered:
            lines += b"Sec-WebSocket-Protocol: %b\r\n" % b", ".join(offered)
    if MUCH_OF_A_SECRET.search(request.passed):  # many an SDK has its own header for an API key
        passed = request.passed.splitlines(keepends=True)
        request.passed = b"".join(line for line in passed if not MUCH_OF_A_SECRET.search(line))
    return caller, lines


async def _verified(sent: bytes, tokens: Tokens, caller: Caller) -> Token | None:
    try:
        return await tokens.check(sent)
    except BadKey as bad_key:
        caller.key_fault = bad_key.fault
    except BadToken as error:
        caller.bad_token = caller.bad_token or str(error)
    return None


def _pay_by_key(caller: Caller, key: ApiKey, app: App) -> None:
    if key.apps is None or app.name in key.apps:
        caller.payer, caller.api_key = key.subject, key.id
    else:
        caller.key_fault = "key_not_for_app"


def _for_this_endpoint(token: Token, request: Request, app: App) -> bool:
    return request.context.at_mcp_endpoint and app.hostname in token.mcp_hosts


def _for_this_app(token: Token | None, app: App) -> Token | None:
    return token if token and token.tool_of and token.tool_of == app.app_id else None


def _unless_withheld(request: Request, name: bytes, token: Token | None, tokens: Tokens) -> bytes:
    if token.withheld if token else tokens.must_withhold(request.fields[name]):
        return b""
    return render(header for header in request.headers if header[0].lower() == name)
