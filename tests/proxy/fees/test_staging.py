"""Small packs wait in a log, and reach `kept` merged by payer."""

import math
import random
import tracemalloc
from functools import partial

import pytest

from tests.proxy.fees.stores import in_format, opened
from tollhouse.proxy.core.messages import Claim, KeyName, Records
from tollhouse.proxy.core.metrics import Tally
from tollhouse.proxy.core.shares.alerts import report_shares
from tollhouse.proxy.fees.kept import KeptTable
from tollhouse.proxy.fees.packs import pack_of
from tollhouse.proxy.fees.schema import FORMAT_VERSION
from tollhouse.proxy.fees.staging import STAGED_SECONDS, Staging
from tollhouse.wire.sizes import KIB, MIB

CAPACITY = 32 * MIB
LOG_BYTES = "SELECT total(length(packs)) FROM staged"


@pytest.fixture
def disk():
    with in_format(":memory:", FORMAT_VERSION) as connection:
        yield connection


def loaded(disk):
    table = KeptTable()
    table.capacity = table.free_on_disk = CAPACITY
    table.load(disk)
    return table


def answers(payers, step, size=1400):
    return [pack_of("app", str(each), {b"%d %d" % (each, step): bytes(size)}) for each in payers]


def one(disk, query):
    return disk.execute(query).fetchone()[0]


def unstage_all(table, disk):
    while table.unstage_some(disk, math.inf, math.inf):
        pass


async def rows_after(store, seconds):
    """Of the log and of `kept`, once they are tidied."""
    step = partial(store.tables.tidy_some, now=store.tables.clock.now() + seconds)
    while await store.write(step):
        pass
    query = "SELECT (SELECT count(*) FROM staged), (SELECT count(*) FROM kept)"
    return await store.read(lambda connection: connection.execute(query).fetchone())


async def hand_in(store, packs):
    await store.write(partial(store.tables.end, records=Records(packs=packs)))


@pytest.mark.parametrize("seed", range(4))
def test_a_name_gives_its_latest_content_whatever_its_size_or_app(disk, seed):
    chance, model, table = random.Random(seed), {}, loaded(disk)
    names = [b"%d" % n for n in range(400)]
    for step in range(250):
        packs, stored = [], {}
        for name in chance.sample(names, chance.choice((1, 5, 40))):
            stored[name] = chance.randbytes(8) + bytes(chance.choice((0, 0, 1400, 1400, 9000)))
            packs.append(pack_of(chance.choice("ab"), str(int(name) % 50), {name: stored[name]}))
        if len(packs) == 1:
            assert table.keep_owed(disk, packs[0], step)
        else:
            table.keep(disk, packs, step)
        if chance.random() < 0.1:
            table.unstage_some(disk, step - chance.randrange(50), step)
        if chance.random() < 0.1:
            disk.rollback()
            table = loaded(disk)
        else:
            disk.commit()
            model |= stored
        if chance.random() < 0.1:
            table = loaded(disk)
        asked = [*stored, *chance.sample(names, 20)]
        assert [table.fetch(disk, name) for name in asked] == [model.get(name) for name in asked]
    unstage_all(table, disk)
    assert one(disk, LOG_BYTES) == 0
    assert [table.fetch(disk, name) for name in names] == [model.get(name) for name in names]
    assert table.shares.usage.total == one(disk, "SELECT sum(size) FROM kept")


def test_many_payers_answers_share_rows_and_a_restart_stores_none_twice(disk):
    table = loaded(disk)
    for step in range(200):
        table.keep(disk, answers(range(40), step), 0)
        if step % 7 == 0:
            table = loaded(disk)
    unstage_all(table, disk)
    assert one(disk, "SELECT sum(json_array_length(names)) FROM packs") == 8000
    assert one(disk, "SELECT count(*) FROM kept") < 800


@pytest.mark.parametrize("size", [1400, 8000])
@pytest.mark.parametrize("payers", [30, 300, 100_000])
def test_the_log_is_bounded_and_so_is_each_step(disk, payers, size):
    """One payer calls only at first, and so holds on to the log's oldest row."""
    chance, table = random.Random(0), loaded(disk)
    table.keep(disk, answers([-1], 0), 0)
    sizes = f"SELECT ({LOG_BYTES}), (SELECT total(amount) FROM shares)"
    before = disk.execute(sizes).fetchone()
    for step in range(120):
        table.keep(disk, answers(chance.sample(range(payers), 30), step, size), 0)
        after = disk.execute(sizes).fetchone()
        assert after[0] <= CAPACITY / 16
        assert max(before[0] - after[0], after[1] - before[1]) < 4 * 30 * (size + 500) + 64 * KIB
        before = after
    assert table.fetch(disk, b"-1 0") == bytes(1400)


@pytest.mark.parametrize("size", [1, 1400])
def test_so_is_the_memory_that_they_wait_in(disk, size):
    table = loaded(disk)
    table.capacity = 8 * MIB
    for step in range(100):
        table.keep(disk, answers(range(30 * step, 30 * step + 30), 0, size), 0)
    tracemalloc.start()
    staging = Staging()
    staging.load(disk)
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not staging.is_empty and taken <= table.capacity / 16


def test_merging_takes_no_time_from_an_answer_and_gives_it_little(disk):
    table, expiries = loaded(disk), [100, 110, 129, 131, 5000, 90, 80]
    for step, expires in enumerate(expiries):
        table.keep(disk, answers([1], step), expires)
    unstage_all(table, disk)
    for now in range(70, 5010, 5):
        table.expire_some(disk, now)
        for step, expires in enumerate(expiries):
            is_kept = table.fetch(disk, b"1 %d" % step) is not None
            assert is_kept if now <= expires else now <= expires + STAGED_SECONDS or not is_kept


def test_a_flood_of_small_answers_evicts_only_its_own(disk):
    table = loaded(disk)
    table.keep(disk, answers(range(1, 50), 0), 0)
    for step in range(6000):
        table.keep(disk, answers([0], step, 7000), 0)
    assert table.fetch(disk, b"0 0") is None
    assert all(table.fetch(disk, b"%d 0" % payer) for payer in range(1, 50))
    assert table.shares.usage.total <= CAPACITY


@pytest.mark.parametrize("lifetime", [5, 86_400])
async def test_tidying_unstages_what_has_waited_and_then_expires_it(tmp_path, lifetime):
    async with opened(tmp_path / "fees.db", stored_answer_seconds=lifetime) as (store, _):
        await hand_in(store, answers(range(3), 0))
        if lifetime > STAGED_SECONDS:
            assert await rows_after(store, 0) == (1, 0)
            assert await rows_after(store, STAGED_SECONDS + 1) == (0, 3)
        assert await rows_after(store, lifetime + 1) == (0, 0)


async def test_an_answer_from_a_longer_lifetime_keeps_no_other_from_expiring(tmp_path):
    async with opened(tmp_path / "fees.db") as (store, _):
        await hand_in(store, answers([0], 0))
    async with opened(tmp_path / "fees.db", stored_answer_seconds=60) as (store, _):
        await hand_in(store, answers([1], 0))
        assert await rows_after(store, 61) == (0, 1)
        assert await store.read(partial(store.tables.fetch, name=b"0 0"))


@pytest.mark.parametrize(("keys", "room"), [(0, 0), (1000, 0), (0, -100 * KIB)])
async def test_the_log_makes_room_for_fees_on_a_full_disk(tmp_path, monkeypatch, keys, room):
    async with opened(tmp_path / "fees.db") as (store, _):
        tables = store.tables
        store._upkeep.cancel()
        claims = [Claim(KeyName(b"%d" % n), str(n), b"", "app", "payer") for n in range(keys)]
        await store.write(partial(tables.claim, claims=claims))
        await hand_in(store, answers(range(300), 0))
        assert not await store.read(tables.can_free_room)
        monkeypatch.setattr(store._database.disk, "room", lambda _: room)
        store._database.failures += 1
        report_shares(Tally())
        assert await store.read(tables.can_free_room)
        assert await rows_after(store, 0) == (0, 0)
        assert not await store.read(tables.can_free_room)
        report_shares(tally := Tally())
        assert tally.shares["stored_bytes", "cut"] == 300
