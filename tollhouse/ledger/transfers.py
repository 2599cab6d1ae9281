"""The transactions that an operator makes: each happens once, however often it is asked for."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tollhouse.ledger import daily
from tollhouse.ledger.balances import Account
from tollhouse.ledger.books import Books, find_account
from tollhouse.ledger.database import Session
from tollhouse.ledger.errors import KeyReused, LedgerError, NotFound
from tollhouse.ledger.money import MAX_INTEGER, check_credits
from tollhouse.ledger.names import CALL_ID, check_text
from tollhouse.ledger.schema import Kind, Pocket, entries, fees, registrations, tools, transactions


@dataclass(frozen=True, slots=True)
class Transfer:
    transaction: int  # an invoice's number, too
    kind: Kind
    account: str
    credits: int
    balance: int  # the account's, now
    repeated: bool  # it had been done already, and nothing moved this time
    opened: bool = False  # the account did not exist before


class Transfers:
    """Good for one transfer."""

    def __init__(self, session: Session, key: str | None, note: str | None) -> None:
        for what, text in (("idempotency key", key), ("note", note)):
            if text is not None:
                check_text(what, text)
        self._session = session
        self._key = key
        self._note = note
        self._books = Books(session)
        self._pockets = self._books.pockets
        self._house = self._pockets.house

    def topup(self, name: str, credits: int) -> Transfer:
        check_credits(credits)
        account = self._books.open_account(name)
        if earlier := self._earlier(Kind.TOPUP, account, credits):
            return earlier
        self._house.outside -= credits
        self._pockets.give(account, credit=credits)
        return self._post(Kind.TOPUP, account, credits)

    def bill(self, name: str, credits: int) -> Transfer:
        check_credits(credits)
        account = self._books.account(find_account(self._session, name).id)
        if earlier := self._earlier(Kind.BILL, account, credits):
            return earlier
        self._pockets.bill(account, credits)
        return self._post(Kind.BILL, account, credits)

    def refund(self, call_id: str) -> Transfer:
        if not CALL_ID.fullmatch(call_id):
            raise LedgerError(f"a call id is 32 lower-case hex digits, not {call_id!r}")
        call = bytes.fromhex(call_id)
        fee = self._session.execute(
            sa.select(*fees.c["payer_id", "tool_id", "credits"], registrations.c.owner_id)
            .join(tools, tools.c.id == fees.c.tool_id)
            .join(registrations, registrations.c.id == tools.c.registration_id)
            .where(fees.c.call_id == call)
        ).first()
        if fee is None:
            raise NotFound(f"no fee has been settled for call {call_id}")
        if fee.payer_id == fee.owner_id:
            raise LedgerError(f"call {call_id} was the owner's own, and cost nothing")
        payer = self._books.account(fee.payer_id)
        if earlier := self._earlier(Kind.REFUND, payer, fee.credits, call_id=call):
            return earlier
        self._pockets.refund(payer, self._books.account(fee.owner_id), fee.credits)
        totals = daily.Totals()
        totals.add_refund(payer.id, fee.tool_id, fee.credits)
        totals.save(self._session)
        return self._post(Kind.REFUND, payer, fee.credits, call_id=call)

    def reverse(self, transaction: int, expected: tuple[str, int] | None) -> Transfer:
        mistake = self._find(transaction, (Kind.TOPUP, Kind.BILL), "top-up or bill")
        account, credits = self._books.account(mistake.account_id), mistake.credits
        if expected not in (None, (account.name, credits)):
            raise NotFound(f"transaction {transaction} is of another account or amount")
        if earlier := self._earlier(Kind.REVERSAL, account, credits, closes=transaction):
            return earlier
        if mistake.kind == Kind.TOPUP:
            self._pockets.take_back_topup(account, credits)
        else:
            from_earnings = sa.select(-entries.c.credits).filter_by(
                account_id=account.id, transaction_id=transaction, pocket=int(Pocket.EARNINGS)
            )
            offset = self._session.execute(from_earnings).scalar() or 0
            self._pockets.unbill(account, credit=credits - offset, earnings=offset)
        return self._post(Kind.REVERSAL, account, credits, closes=transaction)

    def invoice(self, name: str, credits: int) -> Transfer:
        check_credits(credits)
        account = self._books.account(find_account(self._session, name).id)
        if earlier := self._earlier(Kind.INVOICE, account, credits):
            return earlier
        if credits > account.earnings:
            raise LedgerError(
                f"{name!r} can cash out {account.earnings:,} credits, not {credits:,}: top-ups "
                f"never count, nor do {account.held:,} earned from payers who have yet to pay"
            )
        account.earnings -= credits
        self._house.invoiced += credits
        return self._post(Kind.INVOICE, account, credits)

    def close_invoice(self, number: int, kind: Kind) -> Transfer:
        invoice = self._find(number, (Kind.INVOICE,), "invoice")
        account, credits = self._books.account(invoice.account_id), invoice.credits
        if earlier := self._earlier(kind, account, credits, closes=number):
            return earlier
        self._house.invoiced -= credits
        if kind == Kind.PAID:
            self._house.outside += credits
        else:
            self._pockets.give(account, earnings=credits)
        return self._post(kind, account, credits, closes=number)

    def _find(self, number: int, kinds: tuple[Kind, ...], what: str) -> sa.Row[Any]:
        row = self._transaction(id=number) if 0 < number <= MAX_INTEGER else None
        if row is None or row.kind not in kinds:
            raise NotFound(f"there is no {what} numbered {number}")
        return row

    def _transaction(self, **match: Any) -> sa.Row[Any] | None:
        return self._session.execute(transactions.select().filter_by(**match)).first()

    def _earlier(
        self, kind: Kind, account: Account, credits: int, **target: Any
    ) -> Transfer | None:
        """This transfer, if it has been made: under its key, or to the same fee or transaction."""
        row = None if self._key is None else self._transaction(key=self._key)
        if row is not None:
            asked = {"kind": kind, "account_id": account.id, "credits": credits} | target
            if any(getattr(row, column) != value for column, value in asked.items()):
                raise KeyReused(
                    f"the key {self._key!r} was used for something else: transaction {row.id} "
                    f"({row.kind}, {row.credits:,} credits)"
                )
        elif target and (row := self._transaction(**target)) and row.kind != kind:
            raise LedgerError(f"invoice {row.closes} is already {row.kind}")
        if row is None:
            return None
        return Transfer(row.id, kind, account.name, credits, account.balance, repeated=True)

    def _post(self, kind: Kind, account: Account, credits: int, **target: Any) -> Transfer:
        details = {"account_id": account.id, "key": self._key, "note": self._note} | target
        self._books.post(kind, credits, {account.id}, **details)
        number, opened = self._books.transaction_id, self._books.is_new(account)
        return Transfer(number, kind, account.name, credits, account.balance, False, opened)
