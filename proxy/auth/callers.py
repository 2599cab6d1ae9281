"""Works out who sent a request, and which of their credentials the app may see."""

from tollhouse.proxy.auth.tokens import Token, Tokens
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.caller import Caller
from tollhouse.proxy.core.exchange import Request
from tollhouse.tokens.errors import BadToken
from tollhouse.tokens.identity import bearer
from tollhouse.wire.headers import render

_MOST_SUBPROTOCOLS = 8  # that are judged apart. The rest are judged as one.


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
        if token and token.platform:
            caller.platform = token.claims
            caller.payer, caller.cannot_pay = token.claims.subject, token.cannot_pay
        else:
            if token:
                caller.bad_token = tokens.wrong_audience
            tool = _for_this_app(token, app)
            lines += _unless_withheld(request, b"authorization", token, tokens)

    if (value := fields.get(b"x-app-auth")) is not None:
        token = await _verified(value, tokens, caller)
        if token and token.platform and bearer(fields.get(b"authorization", b"")) is None:
            caller.payer, caller.cannot_pay = token.claims.subject, token.cannot_pay
        elif token and not token.platform:
            caller.bad_token = caller.bad_token or tokens.wrong_audience
        tool = tool or _for_this_app(token, app)
        lines += _unless_withheld(request, b"x-app-auth", token, tokens)

    if tool:
        caller.asserted, caller.via = tool.claims.subject, tool.via
        if caller.payer is None:
            caller.payer, caller.cannot_pay = caller.asserted, tool.cannot_pay
    elif request.subject:
        caller.asserted = request.subject
        caller.payer = caller.payer or (request.subject if request.subject_pays else None)

    if value := fields.get(b"sec-websocket-protocol"):
        items = value.split(b",", _MOST_SUBPROTOCOLS)
        offered = [item.strip() for item in items if not tokens.must_withhold(item)]
        if offered:
            lines += b"Sec-WebSocket-Protocol: %b\r\n" % b", ".join(offered)
    return caller, lines


async def _verified(sent: bytes, tokens: Tokens, caller: Caller) -> Token | None:
    try:
        return await tokens.check(sent)
    except BadToken as error:
        caller.bad_token = caller.bad_token or str(error)
        return None


def _for_this_app(token: Token | None, app: App) -> Token | None:
    return token if token and token.tool_of and token.tool_of == app.app_id else None


def _unless_withheld(request: Request, name: bytes, token: Token | None, tokens: Tokens) -> bytes:
    if token.withheld if token else tokens.must_withhold(request.fields[name]):
        return b""
    return render(header for header in request.headers if header[0].lower() == name)
