"""One manager's fee feed, balances and list of blocked payers, over an attested connection."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

import msgspec

from tollhouse.attestation.errors import TollhouseError
from tollhouse.ledger.blocking import Blocklist
from tollhouse.ledger.errors import FeedError
from tollhouse.ledger.events import Page, read_page
from tollhouse.wire import balances

if TYPE_CHECKING:
    from tollhouse.client.public import Client, Response

Connect = Callable[[str], "Client"]

FEES = "/api/v1/api-fees"
BLOCKED_PAYERS = "/api/v1/blocked-payers"
MAX_PAGE = 50_000
# A full page of ordinary events is 15 MB. Past this, we ask for fewer.
MAX_PAGE_BYTES = 64 * 2**20
MAX_REFUSAL_BYTES = 2**20
SILENCE_SECONDS = 30
PAGE_SECONDS = 300


class StaleVersion(Exception):
    def __init__(self, stored: int) -> None:
        self.stored = stored


class NoSuchRoute(Exception):
    """The Go runtime takes neither balances nor blocked payers, and Tollhouse 0.1 no balances."""


class Feed:
    def __init__(self, manager: str, connect: Connect, page_size: int) -> None:
        self.manager = manager
        self._connect = connect
        self.page_size = page_size
        self._client: Client | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.close()

    def pull(self, acknowledgement: dict[str, str] | None = None, limit: int | None = None) -> Page:
        """The oldest events that remain once `acknowledgement` has taken effect."""
        limit = limit or self.page_size
        while (body := self._get((acknowledgement or {}) | {"limit": str(limit)})) is None:
            if limit == 1:
                raise FeedError(f"even its smallest page is over {MAX_PAGE_BYTES:,} bytes")
            limit = max(limit // 8, 1)
        return read_page(body)

    def block(self, blocklist: Blocklist) -> None:
        answer = self._ask("PUT", BLOCKED_PAYERS, blocklist.body())
        if answer.status == 409:
            raise StaleVersion(_stored_version(answer))
        if not answer.ok:
            raise _refused("the blocked payers", answer)

    def blocked_version(self) -> int:
        """No route reads it, but the refusal of the lowest version names it."""
        try:
            self.block(Blocklist(0, [], {}, 0))
        except StaleVersion as stale:
            return stale.stored
        return 0

    def copy(self) -> balances.Copy:
        return _read_copy(self._ask("GET", balances.ROUTE))

    def update(self, update: balances.Update) -> balances.Copy | None:
        """None if the update does not follow on from the manager's copy."""
        answer = self._ask("PUT", balances.ROUTE, msgspec.json.encode(update))
        return None if answer.status == 409 else _read_copy(answer)

    def _ask(self, method: str, path: str, body: bytes = b"") -> "Response":
        with self._talking() as client:
            answer = client.request(
                method,
                path,
                body=body,
                headers={"Content-Type": "application/json"} if body else {},
                timeout=SILENCE_SECONDS,
                max_bytes=MAX_REFUSAL_BYTES,
            )
        if answer.status in (404, 405):
            raise NoSuchRoute
        return answer

    def _get(self, query: dict[str, str]) -> bytes | None:
        """None if the page is too large."""
        deadline = time.monotonic() + PAGE_SECONDS
        with (
            self._talking() as client,
            client.stream("GET", FEES, params=query, timeout=SILENCE_SECONDS) as answer,
        ):
            if not answer.ok:
                raise _refused("the pull", answer.read(MAX_REFUSAL_BYTES))
            pieces, size = [], 0
            for piece in answer:
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_PAGE_BYTES:
                    return None
                if time.monotonic() > deadline:
                    raise FeedError(f"a page took over {PAGE_SECONDS} seconds to arrive")
            return b"".join(pieces)

    @contextmanager
    def _talking(self) -> Iterator["Client"]:
        try:
            self._client = self._client or self._connect(self.manager)
            yield self._client
        except TollhouseError as error:
            raise FeedError(str(error)) from error


def _refused(what: str, answer: "Response") -> FeedError:
    hint = ""
    if answer.status in (401, 403):
        hint = " (the token needs the role privasys-platform:billing)"
    return FeedError(f"it refused {what} with {answer.status}: {answer.error}{hint}")


def _read_copy(answer: "Response") -> balances.Copy:
    if not answer.ok:
        raise _refused("the balances", answer)
    try:
        return msgspec.json.decode(answer.body, type=balances.Copy)
    except (ValueError, RecursionError) as error:
        raise FeedError(f"its answer about balances cannot be read: {error}") from None


def _stored_version(answer: "Response") -> int:
    try:
        version = answer.json()["version"]
    except (ValueError, LookupError, TypeError, RecursionError):
        version = None
    if type(version) is not int:
        raise _refused("the blocked payers", answer)
    return version
