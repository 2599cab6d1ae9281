"""Fills a ledger with more accounts than transfers could open in the time."""

import hashlib
import uuid

from tollhouse.ledger.books import Books
from tollhouse.ledger.database import Database
from tollhouse.ledger.schema import Kind

BATCH = 20_000


def subject(number):
    """In no order, as real ones are."""
    return str(uuid.UUID(bytes=hashlib.sha256(b"%d" % number).digest()[:16]))


def open_accounts(location, count, credits):
    """Each gets `credits`, or owes as much if they are negative. The audit would object."""
    database = Database(location, create=False, clock=lambda: 0)
    for start in range(0, count, BATCH):
        with database.write() as session:
            books = Books(session)
            names = [subject(number) for number in range(start, min(start + BATCH, count))]
            for account in books.open_accounts(names).values():
                if credits > 0:
                    books.pockets.house.outside -= credits
                    books.pockets.give(account, credit=credits)
                else:
                    books.pockets.bill(account, -credits)
            books.post(Kind.TOPUP if credits > 0 else Kind.BILL, abs(credits) * len(names), ())
    database.close()
