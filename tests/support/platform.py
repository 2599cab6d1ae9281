"""A ledger that settles one running manager, over an attested connection."""

from tollhouse import Client
from tollhouse.ledger import Puller


class Platform:
    """The app "browser" is registered, to "owner"."""

    def __init__(self, ledger, manager):
        self.ledger = ledger
        self.manager = manager
        self.register("browser", "owner")

    def register(self, app, owner, **changes):
        place = {"manager": self.manager.management_url, "issuer": self.manager.issuer.url}
        self.ledger.register(app, owner=owner, **place | changes)

    def connect(self, url):
        token = self.manager.operator_token("billing")
        return Client(url, ca=self.manager.ca, token=token, allow_simulated=True)

    def puller(self, **options):
        return Puller(self.ledger, [self.manager.management_url], self.connect, **options)

    def pull(self, **options):
        [result] = self.puller(**options).once()
        assert result.error is None
        return result

    def fund(self, **credits):
        for account, amount in credits.items():
            self.ledger.topup(account, amount)
        self.pull()
