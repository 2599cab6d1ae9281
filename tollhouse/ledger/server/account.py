"""What any subject may ask about their own account. One who has none gets empty answers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from datetime import date
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from tollhouse.ledger import (
    MAX_PAGE_LINES,
    ApiKey,
    Earnings,
    Invoice,
    Line,
    NotFound,
    StatementPage,
    Summary,
    csv_chunks,
)
from tollhouse.ledger.api_keys import DEFAULT_DAYS
from tollhouse.ledger.earnings import USUAL_GROUPINGS
from tollhouse.ledger.server.operations import Access, Call, Csv, Input, Operations

OWN = Operations()
_USUALLY_BY = ",".join(USUAL_GROUPINGS)

Row = TypeVar("Row")


class Nothing(Input):
    pass


class Period(Input):
    since: Annotated[date, Meta(description="The first day")] | None = None
    until: Annotated[date, Meta(description="The last day")] | None = None


class PageWanted(Period):
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE_LINES)] = 100
    newest_first: bool = False
    cursor: Annotated[str, Meta(description="The last page's `next`")] | None = None


class Grouping(Period):
    by: Annotated[str, Meta(description="Any of app, tool, day and month")] = _USUALLY_BY


class KeyWanted(Input):
    cap: Annotated[int, Meta(description="The most that it can spend")]
    days: Annotated[int, Meta(description="Until it expires")] = DEFAULT_DAYS
    apps: Annotated[list[str], Meta(description="The only apps that it pays")] | None = None
    name: str | None = None


class KeyId(Input):
    id: str


class Spent(Struct):
    day: date
    app: str
    tool: str
    calls: int = 0
    fees: int = 0
    refunds: int = 0


class SpendingList(Struct):
    spending: list[Spent]


class EarningsList(Struct):
    earnings: list[Earnings]


class InvoiceList(Struct):
    invoices: list[Invoice]


class KeyList(Struct):
    api_keys: list[ApiKey]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewKey(ApiKey):
    """`key` is the secret."""

    key: str


def _rows(report: Callable[[], Iterable[Row]]) -> list[Row]:
    with contextlib.suppress(NotFound):
        return list(report())
    return []


@OWN.declare("GET", "/v1/account", Access.OWN)
def get_account(call: Call[Nothing]) -> Summary:
    """The balance, its parts, and what can be spent."""
    return call.ledger.summary(call.account)


@OWN.declare("GET", "/v1/account/statement", Access.OWN)
def get_statement(call: Call[PageWanted]) -> StatementPage:
    """A page of fees and transfers, with the period's opening and closing balances.

    For the next page, add `cursor` to the same query. All pages show the books as of the first.
    """
    given = call.given
    with contextlib.suppress(NotFound):
        return call.ledger.statement_page(
            call.account,
            since=given.since,
            until=given.until,
            limit=given.limit,
            cursor=given.cursor,
            newest_first=given.newest_first,
        )
    return StatementPage(0, 0, [], None)


@OWN.declare("GET", "/v1/account/statement.csv", Access.OWN)
def download_statement(call: Call[Period]) -> Csv:
    """The whole statement for a period, safe to open in a spreadsheet."""
    given = call.given
    with contextlib.suppress(NotFound):
        return call.ledger.statement_csv(call.account, since=given.since, until=given.until)
    return csv_chunks([field.name for field in dataclasses.fields(Line)], [])


@OWN.declare("GET", "/v1/account/spending", Access.OWN)
def get_spending(call: Call[Period]) -> SpendingList:
    """Fees paid and refunded, by day and tool."""
    since, until = call.given.since, call.given.until
    # Which manager ran an app is left out: its address may be a private one.
    merged: dict[tuple[date, str, str], Spent] = {}
    for row in _rows(lambda: call.ledger.spending(call.account, since=since, until=until)):
        key = row.day, row.app, row.tool
        spent = merged.setdefault(key, Spent(*key))
        spent.calls += row.calls
        spent.fees += row.fees
        spent.refunds += row.refunds
    return SpendingList(list(merged.values()))


@OWN.declare("GET", "/v1/account/earnings", Access.OWN)
def get_earnings(call: Call[Grouping]) -> EarningsList:
    """What this account's apps earned."""
    by, since, until = call.given.by.replace(",", " ").split(), call.given.since, call.given.until
    return EarningsList(
        _rows(lambda: call.ledger.earnings(by, owner=call.account, since=since, until=until))
    )


@OWN.declare("GET", "/v1/account/invoices", Access.OWN)
def list_invoices(call: Call[Nothing]) -> InvoiceList:
    """The invoices by which earnings were cashed out."""
    return InvoiceList(_rows(lambda: call.ledger.invoices(call.account)))


@OWN.declare("GET", "/v1/account/api-keys", Access.OWN)
def list_api_keys(call: Call[Nothing]) -> KeyList:
    """All live keys and the latest others, newest first."""
    return KeyList(_rows(lambda: call.ledger.api_keys(call.account)))


@OWN.declare(
    "POST",
    "/v1/account/api-keys",
    Access.PAYING,
    status=201,
    refusals={404: "The account has never had credit.", 409: "It has too many keys."},
)
def create_api_key(call: Call[KeyWanted]) -> NewKey:
    """Makes a key that pays from this account. Its secret is in this answer alone."""
    given = call.given
    made, secret = call.ledger.create_api_key(
        call.account, cap=given.cap, apps=given.apps, days=given.days, name=given.name
    )
    return NewKey(**dataclasses.asdict(made), key=secret)


@OWN.declare(
    "DELETE", "/v1/account/api-keys/{id}", Access.OWN, refusals={404: "It has no such key."}
)
def revoke_api_key(call: Call[KeyId]) -> ApiKey:
    """Revokes a key. Managers refuse it after their next pull."""
    return call.ledger.revoke_api_key(call.given.id, account=call.account)
