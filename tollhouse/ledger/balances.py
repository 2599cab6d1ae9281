"""How credit moves between pockets. No I/O.

Between operations, for every account:

- earnings + held, before any spending, is the owner's share of `net_fees`;
- `held` is the part of that share which rests on `unfunded` fees;
- `debts` add up to the negative part of `credit`, and an account in debt has no `earnings`;
- `unfunded` is the sum of the debts owed to it.

Held earnings buy nothing, so accounts that call each other's apps on empty balances mint nothing.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tollhouse.ledger.money import owner_share
from tollhouse.ledger.schema import HOUSE


@dataclass(slots=True, eq=False)
class Account:
    id: int
    name: str
    credit: int = 0
    earnings: int = 0
    held: int = 0
    net_fees: int = 0
    unfunded: int = 0
    overdraft: int | None = None
    changed: int = 0
    debts: dict[int, int] = field(default_factory=dict)  # by creditor's id, oldest first

    @property
    def balance(self) -> int:
        return self.credit + self.earnings + self.held


@dataclass(slots=True)
class House:
    platform: int
    invoiced: int
    outside: int


class Balances:
    def __init__(self, house: House, account_by_id: Callable[[int], Account]) -> None:
        self.house = house
        self._account = account_by_id
        self._repayments: deque[tuple[Account, int]] = deque()

    def charge(self, charges: Iterable[tuple[Account, Account, int]]) -> None:
        """Settles (payer, owner, credits): from credit, then from earnings, then as a debt."""
        totals: dict[Account, list[int]] = {}
        for payer, owner, credits in charges:
            from_credit = min(credits, max(payer.credit, 0))
            payer.credit -= from_credit
            unfunded = 0
            if from_credit < credits:
                unfunded = self._take(payer, credits - from_credit, owner.id)
            total = totals.setdefault(owner, [0, 0])
            total[0] += credits
            total[1] += unfunded
        for owner, (credits, unfunded) in totals.items():
            self._share(owner, credits, unfunded)
        self._repay()

    def refund(self, payer: Account, owner: Account, credits: int) -> None:
        """Cancels what the payer still owes this owner, and returns the rest as credit."""
        cancelled = self._reduce_debt(payer, owner.id, credits)
        payer.credit += cancelled
        self._share(owner, -credits, -cancelled)
        self.give(payer, credit=credits - cancelled)

    def bill(self, account: Account, credits: int) -> None:
        self._take(account, credits, HOUSE)
        self.house.platform += credits

    def unbill(self, account: Account, *, credit: int, earnings: int) -> None:
        """Undoes a bill that took so much from each pocket, cancelling first what is unpaid."""
        self.house.platform -= credit + earnings
        cancelled = self._reduce_debt(account, HOUSE, credit)
        account.credit += cancelled
        self.give(account, credit=credit - cancelled, earnings=earnings)

    def take_back_topup(self, account: Account, credits: int) -> None:
        from_credit = min(credits, max(account.credit, 0))
        account.credit -= from_credit
        self._take(account, credits - from_credit, HOUSE)
        self.house.outside += credits

    def give(self, account: Account, *, credit: int = 0, earnings: int = 0) -> None:
        """Adds funds, which first repay the account's debts."""
        self._receive(account, credit, earnings)
        self._repay()

    def _take(self, account: Account, credits: int, creditor: int) -> int:
        """Takes earnings, then credit. Returns the shortfall, now owed to `creditor`."""
        from_earnings = min(credits, account.earnings)
        account.earnings -= from_earnings
        credits -= from_earnings
        shortfall = max(credits - max(account.credit, 0), 0)
        account.credit -= credits
        if shortfall:
            account.debts[creditor] = account.debts.get(creditor, 0) + shortfall
        return shortfall

    def _receive(self, account: Account, credit: int, earnings: int) -> None:
        repaid = min(credit + earnings, max(-account.credit, 0))
        from_earnings = max(repaid - credit, 0)
        account.credit += credit + from_earnings
        account.earnings += earnings - from_earnings
        if repaid:
            self._repayments.append((account, repaid))

    def _share(self, owner: Account, net_change: int, unfunded_change: int) -> None:
        """Splits a change in an owner's fees between their pockets and the platform's."""
        total_before = owner_share(owner.net_fees)
        funded_before = owner_share(owner.net_fees - owner.unfunded)
        owner.net_fees += net_change
        owner.unfunded += unfunded_change
        total = owner_share(owner.net_fees) - total_before
        funded = owner_share(owner.net_fees - owner.unfunded) - funded_before
        self.house.platform += net_change - total
        owner.held += total - funded
        if funded >= 0:
            self._receive(owner, 0, funded)
        else:
            self._take(owner, -funded, HOUSE)

    def _repay(self) -> None:
        """A repaid debt frees an owner's earnings, which may repay that owner's debts in turn.

        Every step lowers the total of all debts, so this ends even when they form a circle.
        """
        while self._repayments:
            payer, credits = self._repayments.popleft()
            while credits:
                creditor = next(iter(payer.debts))
                repaid = self._reduce_debt(payer, creditor, credits)
                credits -= repaid
                if creditor != HOUSE:
                    self._share(self._account(creditor), 0, -repaid)

    @staticmethod
    def _reduce_debt(payer: Account, creditor: int, at_most: int) -> int:
        owed = payer.debts.get(creditor, 0)
        if owed > at_most:
            payer.debts[creditor] = owed - at_most
            return at_most
        payer.debts.pop(creditor, None)
        return owed
