"""The ledger's rules, written again as plainly as possible: totals, and no pockets or entries."""

from collections import Counter


class Model:
    def __init__(self, owners):
        self.owners = owners  # by app
        self.fees = {}  # by call id
        self.parked = {}
        self.refunded = set()
        self.paid_in = Counter()
        self.billed = Counter()
        self.invoices = {}  # by number: [account, credits, state]

    def see(self, event):
        content = {field: value for field, value in event.items() if field != "seq"}
        sound = event["credits"] > 0 and event["app"] in self.owners
        if not sound or self.fees.setdefault(event["call_id"], content) != content:
            self.parked[event["call_id"], event["credits"]] = event

    def retry(self):
        waiting, self.parked = self.parked, {}
        for event in waiting.values():
            self.see(event)

    def charged(self):
        return [
            fee
            for call, fee in self.fees.items()
            if call not in self.refunded and fee["caller_sub"] != self.owners[fee["app"]]
        ]

    def spent(self, key, payer):
        waiting = [fee for fee in self.parked.values() if fee["call_id"] not in self.fees]
        return sum(
            max(fee["credits"], 0)
            for fee in [*self.fees.values(), *waiting]
            if (fee.get("api_key"), fee["caller_sub"]) == (key, payer)
        )

    def earned(self):
        net = Counter()
        for fee in self.charged():
            net[self.owners[fee["app"]]] += fee["credits"]
        return {owner: credits * 85 // 100 for owner, credits in net.items()}

    def cashed(self):
        cashed = Counter()
        for account, credits, state in self.invoices.values():
            cashed[account] += 0 if state == "void" else credits
        return cashed

    def balances(self):
        balances = Counter(self.paid_in)
        balances.update(self.earned())
        balances.subtract(self.billed)
        balances.subtract(self.cashed())
        for fee in self.charged():
            balances[fee["caller_sub"]] -= fee["credits"]
        return {account: credits for account, credits in balances.items() if credits}

    def platform(self):
        fees = sum(fee["credits"] for fee in self.charged())
        return fees - sum(self.earned().values()) + self.billed.total()
