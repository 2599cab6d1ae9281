"""The platform's side: pulls fees from managers and turns them into credit, exactly once."""

from tollhouse.ledger.api_keys import ApiKey
from tollhouse.ledger.audit import Audit
from tollhouse.ledger.continuity import Incident
from tollhouse.ledger.csv_text import csv_chunks
from tollhouse.ledger.earnings import Earnings, Spending
from tollhouse.ledger.errors import (
    FeedError,
    KeyReused,
    LedgerError,
    LimitReached,
    NotFound,
    StorageError,
)
from tollhouse.ledger.events import Page, read_page
from tollhouse.ledger.ledger import Ledger, Settled
from tollhouse.ledger.parking import Parked
from tollhouse.ledger.puller import Pulled, Puller
from tollhouse.ledger.registry import Registration
from tollhouse.ledger.reports import Balance, Balances, Invoice, Summary
from tollhouse.ledger.statements import MAX_PAGE_LINES, Line, StatementPage
from tollhouse.ledger.transfers import Transfer

__all__ = [
    "MAX_PAGE_LINES",
    "ApiKey",
    "Audit",
    "Balance",
    "Balances",
    "Earnings",
    "FeedError",
    "Incident",
    "Invoice",
    "KeyReused",
    "Ledger",
    "LedgerError",
    "LimitReached",
    "Line",
    "NotFound",
    "Page",
    "Parked",
    "Pulled",
    "Puller",
    "Registration",
    "Settled",
    "Spending",
    "StatementPage",
    "StorageError",
    "Summary",
    "Transfer",
    "csv_chunks",
    "read_page",
]
