"""Tells a manager of API keys, as a ledger would."""

import time

from tollhouse.wire import api_keys


def tell(manager, keys=(), first=False, default=0, owners=(), **spendable):
    copy = manager.admin("GET", "/api/v1/balances").json()
    update = {
        "version": copy["version"],
        "cursor": "cursor",
        "settled": copy["acknowledged"],
        "first": first,
        "last": True,
        "default_overdraft": default,
        "owners": dict(owners),
        "spendable": spendable,
        "api_keys": dict(keys),
    }
    response = manager.admin("PUT", "/api/v1/balances", update)
    assert response.status == 200, response.body


class Key:
    def __init__(self, left=10**6, subject="payer", seconds=3600, apps=None):
        self.secret = api_keys.new_secret()
        hashed = api_keys.hash_of(self.secret.encode())
        self.id = api_keys.id_of(hashed)
        self.expires = int(time.time()) + seconds
        figure = {"hash": hashed, "subject": subject, "left": left, "apps": apps}
        self.figure = {self.id: figure | {"expires": self.expires}}
        self.revoked = {self.id: None}
        self.bearer = {"Authorization": f"Bearer {self.secret}"}


def issue(manager, *args, **options):
    """For a payer who has plenty."""
    key = Key(*args, **options)
    tell(manager, key.figure, payer=10**9)
    return key
