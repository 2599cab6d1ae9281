"""An approved call, from dispatch to its fee. It notes what happens; `rules/charge.py` decides."""

import asyncio
from contextlib import nullcontext

from tollhouse.manifest.price import Price
from tollhouse.proxy.call.idempotency import Key, KeyedCall, refuse_several_keys
from tollhouse.proxy.call.metering import Metering
from tollhouse.proxy.call.receipts import Receipting, keep_charge
from tollhouse.proxy.call.relay import presented, relay
from tollhouse.proxy.call.replay import replay
from tollhouse.proxy.call.request_hash import hash_request
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.call_ids import call_ids
from tollhouse.proxy.core.errors import AppFault, CallerGone, Refusal
from tollhouse.proxy.core.exchange import Backend, Context, Reply, Request
from tollhouse.proxy.core.hub import KeyStore
from tollhouse.proxy.core.messages import Fee, KeyEnding
from tollhouse.proxy.core.shares.heavy_work import HeavyWork
from tollhouse.proxy.core.shares.lane import Lane
from tollhouse.proxy.core.tasks import finish
from tollhouse.proxy.core.together import Together
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.rules.charge import KeyFate, Outcome, Stop, charge_for, is_chargeable
from tollhouse.wire.headers import scrub_answer
from tollhouse.wire.sizes import KIB

_LARGE_ANSWER_BYTES = 32 * KIB


class Seller:
    def __init__(
        self, recorder: FeeRecorder, keys: KeyStore, heavy: HeavyWork, issuer: str, limits: Limits
    ) -> None:
        self._recorder = recorder
        self._keys = keys
        self._new_keys = Together(keys.claim_new_keys)
        self._heavy = heavy
        self._large_answers = Lane()
        self._issuer = issuer
        self._call_ids = call_ids(recorder.worker)
        self._kept_bytes = limits.stored_answer_bytes

    async def sell(
        self,
        app: App,
        backend: Backend,
        tool: str,
        price: Price,
        payer: str,
        request: Request,
        header_lines: bytes,
        reply: Reply,
    ) -> None:
        """Runs the call. It takes over the slot and the credit held for it, however it ends."""
        context, fields = request.context, request.fields
        call_id, time = next(self._call_ids), context.record.time
        fee = Fee(app.name, tool, call_id, payer, 0, time, app.image_digest, self._issuer)
        fee.api_key = context.api_key
        manifest_hash = app.workload.manifest_hash
        outcome = Outcome()
        keyed: KeyedCall | None = None
        receipting: Receipting | None = None
        metering: Metering | None = None
        failure: BaseException | None = None
        to_caller, holder = reply, None
        try:
            if context.check_payer:
                await context.check_payer(payer)
            sent_key = fields.get(b"idempotency-key")
            if sent_key is not None or b"x-billing-receipt" in fields:
                request_hash = await hash_request(request)
                if b"x-billing-receipt" in fields:
                    reply = receipting = Receipting(
                        reply, request, request_hash, fee, manifest_hash
                    )
            reply = presented(request, reply)
            if sent_key is not None:
                if b"," in sent_key:
                    refuse_several_keys(request)
                key = Key(sent_key, payer, app.name, context.api_key)
                # Set first: the hub may grant a claim whose call is cancelled before it hears so.
                keyed = KeyedCall(reply, request, key, call_id, request_hash, self._kept_bytes)
                self._recorder.keyed_calls.add(call_id)
                reply, holder = keyed, await keyed.claim(self._new_keys, self._keys)
                if not holder:
                    self._recorder.took_key(key.name)
            if holder:
                keyed = None
                kept = await key.kept_for_repeat(holder, request_hash)
                await replay(kept, request, request_hash, to_caller)
            else:
                if price.depends_on_answer:
                    context.meter = metering = Metering(price, fee, request, self._heavy)
                    header_lines = metering.header_lines(header_lines)
                await _dispatch(
                    backend, price, metering, fee, request, header_lines, reply, outcome
                )
        except BaseException as error:  # not `finally`, where compiled code must not wait
            failure = error
        try:
            if metering:
                outcome.reading, context.meter = metering, None  # which would be a cycle
            outcome.copied = keyed is not None and keyed.copied
            fee.credits, fate = charge_for(price, outcome)
            if keyed and fate is KeyFate.OWED:
                await self._keep_in_turn(keyed, fee, manifest_hash, context)
            else:
                self._record(fee, context)
                if keyed:
                    self._recorder.end_key(keyed.ending(fate, fee, manifest_hash))
                if receipting:
                    receipting.keep_if_unsent(self._recorder)
            if metering and (metering.streamed or (keyed and fee.credits and not outcome.copied)):
                keep_charge(fee, self._recorder)
            if failure is not None:
                raise failure
        finally:
            failure = None  # its traceback and this frame would be a cycle

    async def _keep_in_turn(
        self, keyed: KeyedCall, fee: Fee, manifest_hash: bytes, context: Context
    ) -> None:
        """Nobody waits for an abandoned call's answer, but every keyed call waits for the disk."""
        large, ending = keyed.copied_bytes > _LARGE_ANSWER_BYTES, None
        try:
            async with (
                self._large_answers.turn((fee.app, fee.caller_sub)) if large else nullcontext()
            ):
                ending = keyed.ending(KeyFate.OWED, fee, manifest_hash)
                await finish(self._record_once_kept(fee, ending, context))
        finally:
            if ending is None:  # cut while it waited
                fee.credits = 0
                self._record(fee, context)
                self._recorder.end_key(keyed.ending(KeyFate.HELD, fee, manifest_hash))

    async def _record_once_kept(self, fee: Fee, ending: KeyEnding, context: Context) -> None:
        kept = False
        try:
            kept = await self._keys.keep_owed(ending)
        finally:
            if not kept:
                fee.credits = 0
            self._record(fee, context)

    def _record(self, fee: Fee, context: Context) -> None:
        self._recorder.keyed_calls.discard(fee.call_id)
        if credits := fee.credits:
            context.record.credits = credits
            self._recorder.record(fee, context.holds)
        else:
            self._recorder.release(fee.app, context.holds)


async def _dispatch(
    backend: Backend,
    price: Price,
    metering: Metering | None,
    fee: Fee,
    request: Request,
    header_lines: bytes,
    reply: Reply,
    outcome: Outcome,
) -> None:
    request.context.record.call_id = fee.call_id
    call_id = fee.call_id.encode()
    outcome.reached = True
    try:
        answer = await backend.send(
            request, b"%bX-Tollhouse-Call-Id: %b\r\n" % (header_lines, call_id)
        )
    except AppFault as fault:
        outcome.stop, outcome.reached = Stop.APP, fault.reached
        raise
    try:
        outcome.status = answer.status
        paid = is_chargeable(outcome.status)
        headers = scrub_answer(answer.headers, paid)
        if paid:
            headers.append((b"X-Billing-Call-Id", call_id))
            if not metering:
                fee.credits = price.credits
                headers.append((b"X-Billing-Charged", price.text.encode()))
        await (metering.relay if paid and metering else relay)(answer, headers, reply)
        outcome.stop = Stop.NOBODY
    except (AppFault, Refusal, CallerGone, asyncio.CancelledError) as error:
        # An app that had already broken off ended the call, even if the caller then left.
        if isinstance(broke := answer.fault or error, AppFault):
            outcome.stop = Stop.APP
            outcome.upload_wait_seconds = broke.upload_wait_seconds
            outcome.unread_seconds = broke.unread_seconds
        elif isinstance(error, Refusal) or request.peer.gone:  # a Refusal here is of their upload
            outcome.stop = Stop.CALLER
        raise
    finally:
        outcome.answer_complete, outcome.head_sent = answer.complete, reply.started
        answer.close()
