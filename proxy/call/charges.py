"""Tells a payer what became of an idempotency key.

"Not charged" is final. A key that no call holds is closed first, so that a request which is still
on its way cannot take it.
"""

import msgspec

from tollhouse.proxy.call.idempotency import Key
from tollhouse.proxy.call.receipts import kept_for
from tollhouse.proxy.core.caller import Caller, may_see
from tollhouse.proxy.core.errors import Refusal, bad_request, retry_after
from tollhouse.proxy.core.exchange import Reply, Request, send_json
from tollhouse.proxy.core.hub import Services
from tollhouse.proxy.core.messages import CLOSED, KeyHolder
from tollhouse.wire.charges import Question, Sent, Statement
from tollhouse.wire.sizes import KIB

_QUESTION_BYTES = 4 * KIB
# For each payer. Closing a key takes a row and a sync, and needs no credit.
_CLOSINGS_A_SECOND, _CLOSINGS_AT_ONCE = 10, 200


class Charges:
    def __init__(self, services: Services, key_seconds: float) -> None:
        self._keys = services.keys
        self._limiter = services.limiter
        self._sure_seconds = key_seconds / 2  # the question, too, takes time to come

    async def serve(self, app: str, caller: Caller, request: Request, reply: Reply) -> None:
        if (payer := caller.payer) is None:
            message = "only its payer can ask about a call: send a valid token or API key"
            raise Refusal(403, "payer_required", message)
        request.peer.count_as(payer)
        try:
            question = msgspec.json.decode(await request.read(_QUESTION_BYTES), type=Question)
        except (ValueError, RecursionError) as error:
            raise bad_request(f"the question cannot be read: {error}") from None
        await send_json(reply, await self._answer(app, payer, caller, question))

    async def _answer(self, app: str, payer: str, caller: Caller, question: Question) -> Statement:
        key, sent = Key(question.key.strip(" ").encode(), payer, app), question.sent
        holder = await self._keys.trace_key(key.name)
        if holder is None and sent and not caller.cannot_pay and await self._would_remember(sent):
            holder = await self._close(key, payer)
        if holder is None or not holder.call_id:
            return Statement("unknown")
        if holder.call_id == CLOSED:
            statement = Statement("not_charged")
        else:
            statement = await self._of_call(app, caller, key, holder)
        if statement.state == "not_charged" and sent and not await self._would_remember(sent):
            return Statement("unknown")  # the asker's request may be another than the one we know
        return statement

    async def _would_remember(self, sent: Sent) -> bool:
        return sent.seconds_ago < self._sure_seconds and sent.store == await self._keys.store_id()

    async def _close(self, key: Key, payer: str) -> KeyHolder | None:
        if not await self._limiter.allow((CLOSED, payer), _CLOSINGS_A_SECOND, _CLOSINGS_AT_ONCE):
            message = "too many questions about keys that no call holds"
            raise Refusal(429, "rate_limited", message, retry_after(1))
        await self._keys.claim_key(key.closing_claim())  # a call may have got there first
        return await self._keys.trace_key(key.name)

    async def _of_call(self, app: str, caller: Caller, key: Key, holder: KeyHolder) -> Statement:
        call_id, usage = holder.call_id, None
        sold_by, credits = holder.app, holder.credits
        if holder.answer:
            fee = key.unseal(call_id, holder.answer).fee
            if not may_see(caller.api_key, fee.api_key):
                return Statement("unknown")
            sold_by, credits, usage = fee.app, fee.credits, fee.usage
        if sold_by != app:  # or the key is in the first format, which noted neither app nor fee
            return Statement("unknown")
        if not credits:
            return Statement("running" if holder.running else "not_charged", call_id)
        if not holder.answer and (kept := await kept_for(self._keys, "charge", caller, call_id)):
            usage = msgspec.json.decode(kept)["usage"]
        receipt = await kept_for(self._keys, "receipt", caller, call_id)
        return Statement("charged", call_id, credits, usage, receipt.decode() if receipt else None)
