"""Turns one manager's events into one transaction: each call id once, and the rest refused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from operator import attrgetter
from typing import Any

import sqlalchemy as sa

from tollhouse.ledger import api_keys, daily, registry, schema
from tollhouse.ledger.balances import Account
from tollhouse.ledger.books import Books
from tollhouse.ledger.database import Session
from tollhouse.ledger.events import Event, Fee, Malformed
from tollhouse.ledger.money import MAX_NET_FEES
from tollhouse.ledger.names import subject_of
from tollhouse.ledger.registry import Registration
from tollhouse.ledger.schema import Kind, accounts, registrations, tools
from tollhouse.wire.price import usage_text


class Reason(StrEnum):
    MALFORMED = "malformed"
    CONFLICT = "conflict"
    UNREGISTERED = "unregistered_app"
    WRONG_MANAGER = "wrong_manager"
    WRONG_ISSUER = "wrong_issuer"
    TOO_LARGE = "too_large"


@dataclass(frozen=True, slots=True)
class Refused:
    event: Event
    reason: Reason
    detail: str


@dataclass(slots=True)
class Outcome:
    settled: list[Fee] = field(default_factory=list)
    refused: list[Refused] = field(default_factory=list)
    duplicates: int = 0
    credits: int = 0  # charged, so without owners' own calls


def settle(session: Session, manager: str, events: Sequence[Event]) -> Outcome:
    return _Settlement(session, manager).run(events)


_tool_key = attrgetter("app", "function", "image_digest")


def _content(fee: Fee) -> tuple[Any, ...]:
    """What must agree for a known call id to be the same fee. `seq` is the manager's own affair."""
    paid = fee.caller_sub, fee.credits, fee.api_key
    return fee.app, fee.function, *paid, fee.seconds, fee.image_digest


class _Settlement:
    def __init__(self, session: Session, manager: str) -> None:
        self._session = session
        self._manager = manager
        self._books = Books(session)
        self._apps = {each.app: each for each in registry.in_force(session, manager)}
        self._elsewhere: dict[str, str] | None = None
        self._net_fees: dict[int, int] = {}
        self._outcome = Outcome()

    def run(self, events: Sequence[Event]) -> Outcome:
        outcome = self._outcome
        fees = []
        for event in events:
            if isinstance(event, Malformed):
                outcome.refused.append(Refused(event, Reason.MALFORMED, event.fault))
            else:
                fees.append(event)
        stored = self._stored(fees)
        admitted: dict[str, Fee] = {}
        payers = []
        for fee in fees:
            if fee.call_id in stored:
                self._repeat(fee, *stored[fee.call_id])
            elif first := admitted.get(fee.call_id):
                self._repeat(fee, _content(first), self._apps[first.app].issuer)
            elif (payer := self._admit(fee)) is not None:
                admitted[fee.call_id] = fee
                payers.append(payer)
        outcome.settled = list(admitted.values())
        if admitted:
            self._post(outcome.settled, payers)
        return outcome

    def _stored(self, fees: list[Fee]) -> dict[str, tuple[tuple[Any, ...], str]]:
        """The content and issuer of each fee already settled under one of these call ids."""
        row, app = schema.fees.c, registrations.c
        query = sa.select(
            row.call_id, row.payer_id, row.tool_id, row.credits, row.time, row.api_key
        )
        calls = {bytes.fromhex(fee.call_id) for fee in fees}
        found = self._session.among(query, row.call_id, calls)
        named = sa.select(accounts.c.id, accounts.c.name)
        names = dict(self._session.among(named, accounts.c.id, {each[1] for each in found}))
        described = sa.select(
            tools.c.id, app.app, tools.c.name, tools.c.image_digest, app.issuer, app.qualified
        ).join(registrations, app.id == tools.c.registration_id)
        used = self._session.among(described, tools.c.id, {each[2] for each in found})
        tool_by_id = {tool[0]: tuple(tool[1:]) for tool in used}
        stored = {}
        for call, payer_id, tool_id, credits, time, key in found:
            name, function, digest, issuer, qualified = tool_by_id[tool_id]
            subject = subject_of(issuer, names[payer_id], qualified=qualified)
            stored[call.hex()] = (name, function, subject, credits, key, time, digest), issuer
        return stored

    def _repeat(self, fee: Fee, content: tuple[Any, ...], issuer: str) -> None:
        if _content(fee) == content and fee.issuer in ("", issuer):
            self._outcome.duplicates += 1
            return
        app, function, subject, credits, *_ = content
        first = f"{credits} credits from {subject!r} for {function!r} of {app!r}"
        self._refuse(fee, Reason.CONFLICT, f"this call id was settled with other content: {first}")

    def _admit(self, fee: Fee) -> str | None:
        """The name of the account that pays, or None if the fee is refused."""
        app = self._apps.get(fee.app)
        if app is None:
            self._refuse_stranger(fee)
            return None
        if fee.issuer not in (app.issuer, ""):
            detail = f"{fee.app!r} is registered with {app.issuer!r}, not {fee.issuer!r}"
            self._refuse(fee, Reason.WRONG_ISSUER, detail)
            return None
        payer = app.account_of(fee.caller_sub)
        if payer != app.owner:
            net = self._net_fees.get(app.owner_id) or self._books.account(app.owner_id).net_fees
            net += fee.credits
            if net > MAX_NET_FEES or self._outcome.credits + fee.credits > self._books.room:
                detail = "it would take its owner's fees or the ledger's total past the limit"
                self._refuse(fee, Reason.TOO_LARGE, detail)
                return None
            self._net_fees[app.owner_id] = net
            self._outcome.credits += fee.credits
        return payer

    def _refuse_stranger(self, fee: Fee) -> None:
        if self._elsewhere is None:
            self._elsewhere = {each.app: each.manager for each in registry.in_force(self._session)}
        if other := self._elsewhere.get(fee.app):
            detail = f"{fee.app!r} is registered with {other}, not {self._manager}"
            self._refuse(fee, Reason.WRONG_MANAGER, detail)
        else:
            self._refuse(fee, Reason.UNREGISTERED, f"{fee.app!r} is not registered")

    def _refuse(self, fee: Fee, reason: Reason, detail: str) -> None:
        self._outcome.refused.append(Refused(fee, reason, detail))

    def _post(self, fees: list[Fee], payer_names: list[str]) -> None:
        books = self._books
        payers = books.open_accounts(dict.fromkeys(payer_names))
        tool_keys = list(map(_tool_key, fees))
        targets = {
            key: (tool_id, books.account(self._apps[key[0]].owner_id))
            for key, tool_id in self._tool_ids(set(tool_keys)).items()
        }
        transaction = books.transaction_id
        charges: dict[tuple[Account, Account], int] = {}
        rows: dict[int, list[tuple[Any, ...]]] = {payer.id: [] for payer in payers.values()}
        totals = daily.Totals()
        by_key: Counter[tuple[str, int]] = Counter()
        for position, fee in enumerate(fees):
            payer = payers[payer_names[position]]
            tool_id, owner = targets[tool_keys[position]]
            if payer is not owner:
                pair = payer, owner
                charges[pair] = charges.get(pair, 0) + fee.credits
                totals.add_fee(payer.id, tool_id, fee.credits, fee.usage)
            if fee.api_key:
                by_key[fee.api_key, payer.id] += fee.credits
            call, usage = bytes.fromhex(fee.call_id), usage_text(fee.usage) if fee.usage else None
            paid = fee.credits, fee.seconds, usage, fee.api_key
            rows[payer.id].append((transaction, payer.id, position, call, tool_id, *paid))
        books.pockets.charge((payer, owner, total) for (payer, owner), total in charges.items())
        books.post(Kind.SETTLEMENT, self._outcome.credits, rows)
        # In the order of the primary key, so that the table only ever grows at its end.
        self._session.append(schema.fees, [row for key in sorted(rows) for row in rows[key]])
        totals.save(self._session)
        api_keys.spend(self._session, by_key)

    def _tool_ids(self, wanted: set[tuple[str, str, str]]) -> dict[tuple[str, str, str], int]:
        apps: dict[int, Registration] = {self._apps[app].id: self._apps[app] for app, *_ in wanted}
        theirs = tools.select().where(tools.c.registration_id.in_(apps))
        ids = {
            (apps[tool.registration_id].app, tool.name, tool.image_digest): tool.id
            for tool in self._session.among(theirs, tools.c.name, {name for _, name, _ in wanted})
        }
        if missing := sorted(wanted - ids.keys()):
            new = list(enumerate(missing, self._session.next_id(tools)))
            rows = [(number, self._apps[app].id, *tool) for number, (app, *tool) in new]
            self._session.append(tools, rows)
            ids |= {tool: number for number, tool in new}
        return {tool: ids[tool] for tool in wanted}
