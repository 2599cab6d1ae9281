"""Who may call what, and at what price. Each step passes or raises a Refusal; none does I/O."""

import re
from typing import Literal
from urllib.parse import parse_qsl

from tollhouse.manifest import overrides
from tollhouse.manifest.model import Access, Route
from tollhouse.manifest.price import REQUEST_BYTES, Price
from tollhouse.manifest.when import Unclear
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.caller import Caller, Claims, KeyFault
from tollhouse.proxy.core.errors import Refusal, retry_after
from tollhouse.proxy.core.exchange import Request
from tollhouse.proxy.core.holds import CAP_MARK, Holds
from tollhouse.proxy.core.messages import BlockedPayers, Terms
from tollhouse.wire.headers import JSON, is_encoded, render
from tollhouse.wire.price import price_text

PAYER_REFUSED = "payer_refused"
_CONTENT_TYPES = (b"content-type", b"content_type")
_ECHOED_CHARACTERS = 64
_KEY_FAULTS: dict[KeyFault, str] = {
    "key_unknown": "the API key is mistyped, revoked, or too new to have reached this manager",
    "key_expired": "the API key has expired",
    "key_not_for_app": "the API key is not for this app",
}


def owner_role(
    claims: Claims | None, audience: str, app_id: str | None, owners: frozenset[str]
) -> Literal["owner", "admin"] | None:
    if claims is None:
        return None
    if claims.subject in owners or (app_id and f"{audience}:app:{app_id}:owner" in claims.roles):
        return "owner"
    return "admin" if app_id and f"{audience}:app:{app_id}:admin" in claims.roles else None


def authorise(
    app: App, route: Route, key: str, request: Request, caller: Caller, audience: str
) -> tuple[bool, str | None]:
    """Whether this is a configure request, and the role by which an owner's rule admitted it."""
    if app.frozen is not None:
        raise Refusal(503, "app_paused", f"app paused: {app.frozen}", retry_after(30))

    on_configure_path = app.configure is not None and app.configure.matches(key)
    if on_configure_path and _names_configure_method(app, request):
        role = owner_role(caller.platform, audience, app.app_id, app.owners)
        if role is None:
            message = f"configure requires the app owner or admin: {_why_not(caller)}"
            raise Refusal(403, "configure_forbidden", message)
        return True, role

    role = None
    if (tool := route.guarded) and (access := tool.access):
        if access.kind == "owner":
            role = owner_role(caller.platform, audience, app.app_id, app.owners)
        if role is None and not _admits(access, caller):
            named = tool.endpoint or tool.name
            message = f"route {named} requires {access.label}: {_why_not(caller)}"
            raise Refusal(403, "route_forbidden", message)

    if app.awaiting_config:
        message = "container is awaiting initial configuration"
        raise Refusal(503, "awaiting_config", message, retry_after(5))
    if not route.declared and app.manifest.deny_undeclared and not on_configure_path:
        raise Refusal(404, "undeclared_route", "the app declares no such route")
    return False, role


def _admits(access: Access, caller: Caller) -> bool:
    if access.kind == "authenticated":
        return bool(caller.platform or caller.asserted or caller.api_key)
    return caller.platform is not None and not caller.platform.roles.isdisjoint(access.roles)


def _why_not(caller: Caller) -> str:
    if caller.platform:
        return "the caller does not have that role"
    if caller.api_key:
        return "an API key carries no role"
    if caller.key_fault:
        return _KEY_FAULTS[caller.key_fault]
    return _because("no valid platform bearer token in Authorization", caller.bad_token)


def _because(message: str, reason: str) -> str:
    return f"{message} ({reason})" if reason else message


def _names_configure_method(app: App, request: Request) -> bool:
    named = [request.method]
    for name, value in request.headers:
        if name.lower().replace(b"_", b"-") in overrides.HEADERS:
            named += value.decode("latin-1").split(",")
    query = request.target.partition("?")[2].replace(";", "&")
    named += [value for name, value in parse_qsl(query) if name.lower() in overrides.PARAMETERS]
    methods = {method.strip().upper().replace("HEAD", "GET") for method in named}
    return request.method == "POST" or (
        app.configure is not None and app.configure.method.replace("HEAD", "GET") in methods
    )


def approval_of(request: Request) -> str:
    return request.fields.get(b"x-billing-approved", b"").strip().decode("utf-8", "replace")


def refuse_upgrade(request: Request) -> None:
    if b"upgrade" in request.fields:
        raise Refusal(400, "upgrade_refused", "a priced route cannot be upgraded")


def choose(route: Route, request: Request, body: bytes) -> Route:
    """The route of the one tool that the request is for."""
    if body:
        _refuse_encoded(request)
    fields = request.fields
    media_type = b",".join(fields[name] for name in _CONTENT_TYPES if name in fields)
    try:
        chosen = route.chosen(
            request.method, request.target, fields, media_type.decode("latin-1"), body
        )
    except Unclear as error:
        raise Refusal(400, "unknown_choice", str(error)) from None
    if body and not media_type and route.methods.get(request.method, route).choices:
        request.passed += render([JSON])  # or some frameworks would read it as a form
    return chosen


def refuse_uncountable(price: Price, request: Request) -> None:
    if REQUEST_BYTES in price.zeros:
        _refuse_encoded(request)


def _refuse_encoded(request: Request) -> None:
    fields = request.fields
    if is_encoded(fields.get(b"content-encoding", b"") + fields.get(b"content_encoding", b"")):
        message = "this route's price depends on the request's body, so it must not be compressed"
        raise Refusal(415, "encoded_request", message, [(b"Accept-Encoding", b"identity")])


def payer_of(
    app: App, listed: Price, caller: Caller, blocked: BlockedPayers, top_up_url: str | None
) -> str:
    payer = caller.payer
    if payer is None or caller.cannot_pay:
        if caller.key_fault:
            raise _payer_refused(caller.key_fault, _KEY_FAULTS[caller.key_fault])
        price = listed.text
        message = (
            f"payment required: this call charges {price} and must be attributable to a"
            " caller — authenticate with a platform bearer token or a wallet sealed session"
        )
        reason = caller.cannot_pay or caller.bad_token
        raise _payment("payer_required", _because(message, reason), price)
    if payer in blocked.payers and blocked.owners.get(app.name) != payer:
        raise short_of(payer, None, top_up_url)
    return payer


def holds_for(app: App, due: Price | None, payer: str, api_key: str | None, terms: Terms) -> Holds:
    """What a call must hold before it is dispatched. A cap bounds even an owner's own calls."""
    if not due:
        return ()
    of_cap = ((CAP_MARK + api_key, due.most),) if api_key else ()
    pays = terms.prepaid and terms.owners.get(app.name) != payer
    return (*of_cap, (payer, due.most)) if pays else of_cap


def short_of(name: str, missing: int | None, top_up_url: str | None) -> Refusal:
    """`name` is that of a hold."""
    if name.startswith(CAP_MARK):
        return _payer_refused("key_exhausted", "the API key's cap is used up", missing)
    why = "the user's credit balance is exhausted"
    return _payer_refused("no_credit", why, missing, top_up_url)


def _payer_refused(
    reason: str, why: str, missing: int | None = None, top_up_url: str | None = None
) -> Refusal:
    """It states no price, which a client would take for a request to approve one."""
    message = f"payment required: {why}"
    details: dict[str, object] = {"reason": reason}
    if missing:
        message += f", {price_text(missing)} short"
        details["missing"] = missing
    if top_up_url:
        message += f" — top up at {top_up_url}"
        details["top_up_url"] = top_up_url
    refused = [(b"X-Privasys-Payer-Refused", b"true")]
    return Refusal(402, PAYER_REFUSED, message, refused, details=details)


def consent(listed: Price, due: Price | None, request: Request) -> Price:
    """`due`, once the payer has approved exactly that. HEAD, with none due, gets the 402."""
    price = listed.text
    approved = approval_of(request)
    if due and approved == price:
        return due
    retry = f"this call charges {price} — retry with X-Billing-Approved: {price}"
    if not approved or approved == price:
        raise _payment("approval_required", f"payment approval required: {retry}", price)
    message = f"payment approval mismatch: approved '{_echo(approved)}' but {retry}"
    raise _payment("approval_mismatch", message, price)


def _payment(code: str, message: str, price: str) -> Refusal:
    return Refusal(402, code, message, [(b"X-Billing-Price", price.encode())])


def _echo(approved: str) -> str:
    """Clients take the first `charges N credits` in the message for the price."""
    return re.sub(r"(?i)(charges)\s", r"\1_", approved[:_ECHOED_CHARACTERS])
