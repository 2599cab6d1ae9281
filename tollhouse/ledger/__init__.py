"""The platform's side: pulls fees from managers and turns them into credit, exactly once."""

from tollhouse.ledger.audit import Audit
from tollhouse.ledger.continuity import Incident
from tollhouse.ledger.errors import FeedError, LedgerError, StorageError
from tollhouse.ledger.events import Page, read_page
from tollhouse.ledger.ledger import Ledger, Settled
from tollhouse.ledger.parking import Parked
from tollhouse.ledger.puller import Pulled, Puller
from tollhouse.ledger.registry import Registration
from tollhouse.ledger.reports import Balance, Balances, Earnings, Invoice, Line
from tollhouse.ledger.transfers import Transfer

__all__ = [
    "Audit",
    "Balance",
    "Balances",
    "Earnings",
    "FeedError",
    "Incident",
    "Invoice",
    "Ledger",
    "LedgerError",
    "Line",
    "Page",
    "Parked",
    "Pulled",
    "Puller",
    "Registration",
    "Settled",
    "StorageError",
    "Transfer",
    "read_page",
]
