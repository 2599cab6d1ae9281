"""Issues, lists and revokes API keys, and counts what each has spent. Managers enforce them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from tollhouse.ledger import revisions
from tollhouse.ledger.books import find_account
from tollhouse.ledger.database import Session
from tollhouse.ledger.errors import LedgerError, LimitReached, NotFound
from tollhouse.ledger.money import MAX_INTEGER, check_credits
from tollhouse.ledger.names import API_KEY_ID, check_text
from tollhouse.ledger.periods import DAY, moment
from tollhouse.ledger.schema import accounts, api_keys
from tollhouse.wire.api_keys import hash_of, id_of, new_secret
from tollhouse.wire.balances import MAX_KEY_APPS

DEFAULT_DAYS = 30
MAX_DAYS = 366
# Every manager of the account's issuer stores each live key.
MAX_LIVE = 100
# The ledger keeps a revoked key for ever, so revoking must not make room without end.
MAX_IN_A_DAY = 100
MAX_ENDED_LISTED = 100
MAX_APPS_BYTES = 2048
MAX_NAME_BYTES = 100

_key = api_keys.c


@dataclass(frozen=True, slots=True)
class ApiKey:
    id: str
    account: str
    name: str | None
    state: str  # active, exhausted, expired or revoked
    cap: int
    spent: int  # in settled fees, refunded or not
    left: int
    apps: list[str] | None  # None for any
    created: datetime
    expires: datetime
    revoked: datetime | None


def create(
    session: Session,
    account: str,
    *,
    cap: int,
    apps: Sequence[str] | None,
    days: int,
    name: str | None,
) -> tuple[ApiKey, str]:
    check_credits(cap, what="the cap")
    if type(days) is not int or not 1 <= days <= MAX_DAYS:
        raise LedgerError(f"a key lasts a whole number of days, from 1 to {MAX_DAYS}")
    if name is not None:
        check_text("key's name", name, MAX_NAME_BYTES)
    app_list = None if apps is None else _app_list(apps)
    account_id = find_account(session, account).id
    _make_room(session, account_id)
    secret = new_secret()
    key_hash = hash_of(secret.encode())
    key_id, expires = id_of(key_hash), session.now + days * DAY
    [number] = revisions.allot(session, 1)
    row = key_id, key_hash, account_id, cap, 0, session.now, expires, None, name, app_list, number
    session.append(api_keys, [row])
    return _describe(_find(session, key_id), session.now), secret


def _app_list(apps: Sequence[str]) -> str:
    if isinstance(apps, str) or not 1 <= len(apps) <= MAX_KEY_APPS:
        raise LedgerError(f"a key is for any app, or for a list of 1 to {MAX_KEY_APPS}")
    for app in apps:
        check_text("app name", app)
    text = msgspec.json.encode(list(dict.fromkeys(apps)))
    if len(text) > MAX_APPS_BYTES:
        raise LedgerError(f"a key's list of apps is longer than {MAX_APPS_BYTES} bytes")
    return text.decode()


def apps_in(text: str | None) -> list[str] | None:
    return None if text is None else msgspec.json.decode(text, type=list[str])


def _make_room(session: Session, account_id: int) -> None:
    own = api_keys.select().filter_by(account_id=account_id)
    if len(session.execute(own.where(_key.created > session.now - DAY)).all()) >= MAX_IN_A_DAY:
        raise LimitReached(f"an account can make {MAX_IN_A_DAY} API keys in 24 hours")
    held = session.execute(own.filter_by(revoked=None).order_by(_key.expires)).all()
    if len(held) >= MAX_LIVE:
        if held[0].expires > session.now:
            raise LimitReached(f"an account can have {MAX_LIVE} live API keys: revoke one")
        # Managers keep an expired key, to say why it is refused, until it is revoked.
        _save(session, [held[0]._asdict() | {"revoked": session.now}])


def revoke(session: Session, key_id: str, account: str | None) -> ApiKey:
    if not API_KEY_ID.match(key_id):
        # Not quoted, since it may well be the secret.
        raise NotFound("an API key's id is key_ and 16 hex digits")
    row = _find(session, key_id, account)
    if row.revoked is None:
        _save(session, [row._asdict() | {"revoked": session.now}])
    return _describe(_find(session, key_id), session.now)


def listing(session: Session, account: str) -> list[ApiKey]:
    own = with_accounts().where(_key.account_id == find_account(session, account).id)
    live = _live(session.now)
    ended = own.where(~live).order_by(_key.created.desc(), _key.id).limit(MAX_ENDED_LISTED)
    rows = [*session.execute(own.where(live)), *session.execute(ended)]
    rows.sort(key=lambda row: (-row.created, row.id))
    return [_describe(row, session.now) for row in rows]


def all_live(session: Session) -> Iterator[ApiKey]:
    query = with_accounts().where(_live(session.now)).order_by(_key.created.desc(), _key.id)
    return (_describe(row, session.now) for row in session.stream(query))


def _live(now: int) -> sa.ColumnElement[bool]:
    return _key.revoked.is_(None) & (_key.expires > now)


def spend(session: Session, totals: Mapping[tuple[str, int], int]) -> None:
    """Takes credits by key and payer. Only its own account's fees count against a key."""
    rows = session.among(api_keys.select(), _key.id, {key_id for key_id, _ in totals})
    spent = [
        # An owner's own calls are under no limit, so their sum could pass 64 bits.
        row._asdict() | {"spent": min(row.spent + credits, MAX_INTEGER)}
        for row in rows
        if (credits := totals.get((row.id, row.account_id)))
    ]
    _save(session, spent)


def send_again(session: Session, ids: Collection[str]) -> None:
    _save(session, [row._asdict() for row in session.among(api_keys.select(), _key.id, ids)])


def _save(session: Session, rows: list[dict[str, Any]]) -> None:
    if rows:
        for row, number in zip(rows, revisions.allot(session, len(rows)), strict=True):
            row["changed"] = number
        session.upsert(api_keys, [tuple(row[column.name] for column in _key) for row in rows])


def with_accounts() -> sa.Select[*tuple[Any, ...]]:
    return sa.select(api_keys, accounts.c.name.label("account")).join(
        accounts, accounts.c.id == _key.account_id
    )


def _find(session: Session, key_id: str, account: str | None = None) -> Any:
    row = session.execute(with_accounts().where(_key.id == key_id)).first()
    if row is None or account not in (None, row.account):
        raise NotFound(f"there is no API key {key_id}")
    return row


def _describe(row: Any, now: int) -> ApiKey:
    left = max(row.cap - row.spent, 0)
    revoked = row.revoked is not None and row.revoked < row.expires
    if revoked:
        state = "revoked"
    elif row.expires <= now or row.revoked is not None:
        state = "expired"
    else:
        state = "active" if left else "exhausted"
    terms = row.cap, row.spent, left, apps_in(row.apps)
    times = moment(row.created), moment(row.expires), moment(row.revoked) if revoked else None
    return ApiKey(row.id, row.account, row.name, state, *terms, *times)
