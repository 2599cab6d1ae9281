"""An approved call, from dispatch to its fee. This is the only place where a fee is made.

| How the call ends                               | Fee                       | Its key    |
|-------------------------------------------------|---------------------------|------------|
| 2xx, delivered whole                            | one                       | held       |
| 2xx head sent, then the caller leaves or stalls | one                       | held       |
| 2xx, caller left before the head, keyed         | one if the answer is kept | held       |
| 2xx head sent, then the app or we break off     | none                      | held       |
| any other status, complete                      | none                      | freed      |
| the app was never reached                       | none                      | freed      |
| anything else                                   | none                      | held       |
"""

import asyncio
import os

from tollhouse.proxy.call.idempotency import Kept, Key, KeyedCall
from tollhouse.proxy.call.receipts import Receipting
from tollhouse.proxy.call.relay import relay
from tollhouse.proxy.call.request_hash import RequestHash, hash_request
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.exchange import AppFault, Backend, CallerGone, Refusal, Reply, Request
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.fees.ring import Fee
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.rules.gate import price_text
from tollhouse.wire.headers import scrub_answer


class Seller:
    def __init__(self, till: FeeRecorder, store: FeeStore, issuer: str, limits: Limits) -> None:
        self._till = till
        self._store = store
        self._issuer = issuer
        self._kept_bytes = limits.stored_answer_bytes

    async def sell(
        self,
        app: App,
        backend: Backend,
        tool: str,
        credits: int,
        payer: str,
        request: Request,
        header_lines: bytes,
        reply: Reply,
    ) -> None:
        """Runs the call. It takes over the slot that was reserved for it, however it ends."""
        peer = request.peer
        call_id = os.urandom(16).hex()
        fee = Fee(
            app.name,
            tool,
            call_id,
            payer,
            credits,
            peer.record.time,
            app.image_digest,
            self._issuer,
        )
        manifest_hash = app.workload.manifest_hash
        keyed: KeyedCall | None = None
        receipting: Receipting | None = None
        earned = came_to_nothing = False
        try:
            if peer.before_sale:
                await peer.before_sale(payer)
            sent_key = request.fields.get(b"idempotency-key")
            if sent_key is not None or b"x-billing-receipt" in request.fields:
                request_hash = await hash_request(request)
                outer = reply
                if b"x-billing-receipt" in request.fields:
                    receipting = Receipting(reply, peer.leaf, request_hash, fee, manifest_hash)
                    reply = receipting
                if sent_key is not None:
                    key = Key(sent_key, payer, app.name)
                    claimant = KeyedCall(reply, peer, key, request_hash, self._kept_bytes)
                    if holder := await claimant.claim(self._store, call_id):
                        kept = await key.kept_for_repeat(holder, request_hash)
                        await self._replay(kept, request, request_hash, outer)
                        return
                    reply = keyed = claimant

            peer.record.call_id = call_id
            encoded_id = call_id.encode()
            try:
                answer = await backend.send(
                    request, b"%bX-Tollhouse-Call-Id: %b\r\n" % (header_lines, encoded_id)
                )
            except AppFault as fault:
                came_to_nothing = not fault.reached
                raise

            succeeded = 200 <= answer.status < 300
            try:
                headers = scrub_answer(answer.headers, paid=succeeded)
                if succeeded:
                    headers.append((b"X-Billing-Charged", price_text(credits)))
                    headers.append((b"X-Billing-Call-Id", encoded_id))
                await relay(answer, headers, reply)
                earned = succeeded
            except (CallerGone, asyncio.CancelledError):
                # Otherwise a stream would be free to whoever hangs up before its end.
                app_broke_off = isinstance(answer.fault, AppFault)
                earned = succeeded and reply.started and peer.gone and not app_broke_off
                raise
            except Refusal:
                # The same goes for whoever spoils their own upload after the answer has begun.
                earned = succeeded and reply.started
                raise
            finally:
                came_to_nothing = not succeeded and answer.complete
                answer.close()
        finally:
            delivered = earned and reply.started
            if delivered:
                peer.record.credits = credits
                self._till.record(fee)
            slot_used = delivered
            if keyed:
                ending = keyed.ending(fee, manifest_hash, earned, freed=came_to_nothing)
                slot_used = slot_used or ending.fee_if_kept is not None
                self._till.end_key(ending)
            if receipting and delivered:
                receipting.keep_if_unsent(self._till)
            if not slot_used:
                self._till.release(app.name)

    async def replay_if_paid(self, app: App, payer: str, request: Request, reply: Reply) -> bool:
        """Gives a refused repeat the answer that it has already paid for, if there is one.

        That needs no slot and no credit, and the approval may be of the price as it then was.
        """
        sent_key = request.fields.get(b"idempotency-key")
        approved = request.fields.get(b"x-billing-approved")
        if not sent_key or not approved or request.method == "HEAD":
            return False
        key = Key(sent_key, payer, app.name)
        holder = await self._store.find_key(key.id)
        if not holder or not holder.answer:
            return False
        if approved.strip() != price_text(key.unseal(holder.call_id, holder.answer).fee.credits):
            return False
        request_hash = await hash_request(request)
        await self._replay(
            await key.kept_for_repeat(holder, request_hash), request, request_hash, reply
        )
        return True

    async def _replay(
        self, kept: Kept, request: Request, request_hash: RequestHash, reply: Reply
    ) -> None:
        request.peer.record.call_id = kept.fee.call_id
        if b"x-billing-receipt" in request.fields:
            reply = Receipting(reply, request.peer.leaf, request_hash, kept.fee, kept.manifest_hash)
        headers = [*kept.headers, (b"Idempotent-Replayed", b"true")]
        await reply.send(kept.status, headers, kept.body, False, kept.reason)
