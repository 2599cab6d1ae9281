"""The text that the ledger accepts, and how a token's subject names an account."""

import re

from tollhouse.attestation.errors import TollhouseError
from tollhouse.client.messages import split_url
from tollhouse.ledger.errors import LedgerError
from tollhouse.wire.api_keys import ID_PATTERN

# OIDC caps a subject at 255 bytes. An issuer and a subject must fit a PostgreSQL index entry.
MAX_TEXT_BYTES = 1024
MAX_ACCOUNT_BYTES = 2 * MAX_TEXT_BYTES + 1

CALL_ID = re.compile(r"[0-9a-f]{32}")
API_KEY_ID = re.compile(ID_PATTERN)
_UNSTORABLE = re.compile(r"[\0\ud800-\udfff]")
_QUALIFIED = re.compile(r"https?://[^#]*#")


def text_fault(text: str, max_bytes: int = MAX_TEXT_BYTES) -> str | None:
    """Why `text` cannot be stored alike in both databases, if it cannot."""
    if not text.strip():
        return "is blank"
    if _UNSTORABLE.search(text):
        return "holds a NUL or is not valid Unicode"
    if len(text.encode()) > max_bytes:
        return f"is longer than {max_bytes} bytes"
    return None


def check_text(what: str, text: str, max_bytes: int = MAX_TEXT_BYTES) -> None:
    if fault := text_fault(text, max_bytes):
        raise LedgerError(f"the {what} {fault}")


def check_account(name: str) -> None:
    check_text("account name", name, MAX_ACCOUNT_BYTES)


def check_issuer(url: str) -> None:
    """An issuer is compared byte for byte, as in a token, so it is never normalised."""
    check_text("issuer", url)
    if not re.fullmatch(r"https?://[^#\s]+", url):
        raise LedgerError(f"the issuer must be an http(s) URL with no fragment, not {url!r}")


def manager_origin(url: str) -> str:
    """One spelling for each manager: https://host[:port]."""
    check_text("manager URL", url)
    try:
        origin, path = split_url(url)
    except TollhouseError as error:
        raise LedgerError(f"manager: {error}") from None
    if path != "/":
        raise LedgerError(f'a manager\'s URL has no path: use "https://{origin}"')
    return f"https://{origin}"


def account_name(issuer: str, subject: str, *, qualified: bool) -> str:
    """The subject itself, or ISSUER#SUBJECT where it might be taken for another issuer's."""
    if qualified or ("#" in subject and _QUALIFIED.match(subject)):
        return f"{issuer}#{subject}"
    return subject


def subject_of(issuer: str, account: str, *, qualified: bool) -> str | None:
    """The inverse of `account_name`: None if no token from `issuer` names this account."""
    subject = account.removeprefix(f"{issuer}#")
    return subject if account_name(issuer, subject, qualified=qualified) == account else None
