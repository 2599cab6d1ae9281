import random
import time

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.fees.key_store import StoredKeys
from tollhouse.proxy.fees.spent_ids import NAME_BYTES, SpentIds
from tollhouse.proxy.fees.store import FeeStore

NAMES = [random.Random(seed).randbytes(NAME_BYTES) for seed in range(5000)]


def test_an_id_is_held_until_it_expires_and_is_then_forgotten(monkeypatch):
    ids = SpentIds(lambda: time.time())
    for now, first_uses in ((0, True), (659, False), (2000, True)):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        assert ids.spend(now.to_bytes(NAME_BYTES), now + 660)
        assert {ids.spend(name, now + 660) for name in NAMES} == {first_uses}


async def test_ids_that_no_fee_followed_survive_a_restart(tmp_path):
    for first_uses in (True, False):
        store = FeeStore(tmp_path / "fees.db", 10, Limits(), "issuer")
        await store.open()
        keys = StoredKeys(store)
        expiries = enumerate(NAMES, int(time.time()) + 600)
        assert {await keys.spend_id(name, expires) for expires, name in expiries} == {first_uses}
        await store.close()
