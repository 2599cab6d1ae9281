"""Tells one manager what its payers can spend, or, if it takes no balances, whom to block.

Each round starts from what the manager says that it has, which mends one that was restored.
"""

import logging
from collections.abc import Callable

from tollhouse.ledger.blocking import Blocklist
from tollhouse.ledger.errors import FeedError
from tollhouse.ledger.events import Page
from tollhouse.ledger.feed import Feed, NoSuchRoute, StaleVersion
from tollhouse.ledger.ledger import Ledger
from tollhouse.ledger.money import MAX_INTEGER
from tollhouse.wire.balances import Copy

log = logging.getLogger(__name__)

# Then fees get their turn, and the next round goes on from there.
UPDATES_IN_A_ROUND = 2000
VERSION_ATTEMPTS = 5


class Informer:
    def __init__(self, ledger: Ledger, feed: Feed, settle: Callable[[Page], None]) -> None:
        self._ledger = ledger
        self._feed = feed
        self._settle = settle
        self._manager = feed.manager
        self._warned: set[str] = set()

    def inform(self) -> int | None:
        """How many payers are past their limit, or None if the manager was told nothing."""
        apps = self._ledger.apps(self._manager)
        if not apps:
            # This may be a manager known by another URL, whose payers we would all lock out.
            self._warn_once("no app is registered under this URL, so its fees will be parked")
            return None
        try:
            copy = self._send_balances()
        except NoSuchRoute:
            return self._send_blocked()
        if all(app.issuer != copy.issuer for app in apps):
            self._warn_once(f"no app is registered with its issuer, {copy.issuer!r}")
        if copy.current and copy.blocked:
            self._lift_blocks()
        return self._ledger.overdrawn_count()

    def _send_balances(self) -> Copy:
        copy = self._feed.copy()
        for _ in range(UPDATES_IN_A_ROUND):
            if (update := self._ledger.next_update(self._manager, copy)) is None:
                break
            if taken := self._feed.update(update):
                copy = taken
                if update.last:
                    break
            else:
                copy = self._after_refusal(copy, update.settled)
        return copy

    def _after_refusal(self, before: Copy, settled: int) -> Copy:
        """Another puller got in first, or fees that we have settled still await acknowledgement."""
        copy = self._feed.copy()
        if copy.version == before.version and settled > copy.acknowledged:
            # No newer fees than those, or two pullers could keep each other waiting.
            page = self._feed.pull(limit=min(settled - copy.acknowledged, self._feed.page_size))
            self._settle(page)
            self._feed.pull(page.acknowledgement(), limit=1)
            copy = self._feed.copy()
        if copy.version == before.version:
            raise FeedError("it refuses the balances as stale, though its copy has not changed")
        return copy

    def _lift_blocks(self) -> None:
        """A list from before the manager took balances would outlast any top-up."""
        try:
            self._feed.block(
                Blocklist(min(self._feed.blocked_version() + 1, MAX_INTEGER), [], {}, 0)
            )
        except (StaleVersion, NoSuchRoute):
            self._warn_once("its list of blocked payers could not be emptied")

    def _send_blocked(self) -> int | None:
        try:
            stored = self._feed.blocked_version()
            last = self._ledger.last_blocklist(self._manager)
            if last and last.version == stored and last.current:
                payers, omitted = last.payers, last.omitted
            else:
                # A version that we did not give out is from before this ledger was restored.
                sent = self._send_list(stored - 1 if last and last.version == stored else stored)
                payers, omitted = len(sent.payers), sent.omitted
        except NoSuchRoute:
            self._warn_once("it cannot block payers, so an empty account can go on spending")
            return None
        if omitted:
            self._warn_once("too many payers to block: the smallest debtors are left out")
        return payers

    def _send_list(self, above: int) -> Blocklist:
        for _ in range(VERSION_ATTEMPTS):
            blocklist = self._ledger.blocklist(self._manager, above=above)
            try:
                self._feed.block(blocklist)
                return blocklist
            except StaleVersion as stale:  # another puller overtook us
                above = max(stale.stored, blocklist.version)
        raise FeedError("it refuses every version of the blocked payers as stale")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s: %s", self._manager, message)
