"""Gives a repeat the answer that its first call paid for."""

from tollhouse.manifest.price import Price
from tollhouse.proxy.call.idempotency import Key, is_key
from tollhouse.proxy.call.receipts import Receipting
from tollhouse.proxy.call.relay import presented
from tollhouse.proxy.call.request_hash import RequestHash, hash_request
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import Reply, Request
from tollhouse.proxy.core.hub import KeyStore
from tollhouse.proxy.core.memory_budget import MESSAGE_COPIES, count_buffered
from tollhouse.proxy.core.messages import Kept
from tollhouse.proxy.rules.gate import PAYER_REFUSED, approval_of
from tollhouse.wire.price import price_text


async def replay_if_paid(
    store: KeyStore,
    app: App,
    price: Price | None,
    request: Request,
    reply: Reply,
    refused: Refusal | None,
) -> bool:
    """For a call that would be refused, or run for nothing, were it new.

    Collecting an answer needs no running app, no slot and no credit. `price` is today's.
    """
    sent_key, payer = request.fields.get(b"idempotency-key"), request.context.payer
    if not (sent_key and payer and is_key(sent_key)) or request.method in ("HEAD", "OPTIONS"):
        return False
    approval = approval_of(request)
    if request.websocket or (price and refused and not approval):
        return False
    key = Key(sent_key, payer, app.name, request.context.api_key)
    holder = await store.find_key(key.name)
    if holder and not holder.answer and refused and refused.code == PAYER_REFUSED:
        # The first call may hold the missing credit, and a 402 would say that nothing is charged.
        await key.kept_for_repeat(holder, await hash_request(request))
    if not holder or not holder.answer:
        return False
    kept = key.unseal(holder.call_id, holder.answer)
    if price and refused:
        if approval not in (kept.approval or price_text(kept.fee.credits), price.text):
            return False
    elif not await _is_repeat(app, key, holder.request, kept, request):
        return False
    del kept  # the rest of the request may be slow to come
    request_hash = await hash_request(request)
    await replay(await key.kept_for_repeat(holder, request_hash), request, request_hash, reply)
    return True


async def _is_repeat(app: App, key: Key, first: bytes | None, kept: Kept, request: Request) -> bool:
    """A free call may share a paid one's key, and must then reach the app with its body."""
    if isinstance(request.body, bytes):
        return key.fingerprint(await hash_request(request)) == first
    # Comparing would use the body up, so it is done only if the tool has since become free.
    still_priced = any(t.price for t in app.manifest.tools if t.name == kept.fee.function)
    return kept.fee.app == app.name and not still_priced


async def replay(kept: Kept, request: Request, request_hash: RequestHash, reply: Reply) -> None:
    """Raises Refusal if there is no room for it, and the answer stays kept."""
    count_buffered(request, MESSAGE_COPIES * len(kept.body))
    request.context.record.call_id = kept.fee.call_id
    if b"x-billing-receipt" in request.fields:
        reply = Receipting(reply, request, request_hash, kept.fee, kept.manifest_hash)
    headers = [*kept.headers, (b"Idempotent-Replayed", b"true")]
    await presented(request, reply).send(kept.status, headers, kept.body, False, kept.reason)
