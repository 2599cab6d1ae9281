"""Kept answers in packs, against a dictionary, through filing, eviction, failures and restarts."""

import asyncio
import contextlib
import itertools
import random
import sqlite3
from functools import partial

import pytest

from tests.proxy.fees.stores import in_format, opened
from tests.support.manager import eventually
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.messages import Records
from tollhouse.proxy.fees import kept
from tollhouse.proxy.fees.packs import Packer, names_in
from tollhouse.wire.sizes import KIB, MIB

LEFT = """SELECT (SELECT count(*) FROM kept), (SELECT count(*) FROM packs),
    (SELECT count(*) FROM kept_names), (SELECT count(*) FROM shares)"""


def packed(contents):
    packer = Packer(1024 * MIB)
    for name, (payer, content) in contents.items():
        packer.add("app", payer, name, content)
    return Records(packs=packer.take())


def fail_after(store, records, connection):
    store.tables.end(connection, records)
    raise sqlite3.OperationalError("database or disk is full")


async def fail_and_heal(store):
    store.tables.can_free_room = lambda _: True
    with pytest.raises(Refusal):
        await store.write(partial(fail_after, store, Records()))
    await asyncio.to_thread(eventually, lambda: store.writable)


async def found(store, names):
    fetch = store.tables.fetch
    return await store.read(lambda connection: [fetch(connection, name) for name in names])


async def expire_all(store):
    while await store.write(partial(store.tables.tidy_some, now=1e12)):
        pass


@pytest.mark.parametrize("seed", range(3))
async def test_a_name_gives_the_latest_content_that_was_stored_under_it(
    tmp_path, monkeypatch, seed
):
    """Small packs take a round of filing only part of the way, so a restart can fall inside one."""
    monkeypatch.setattr(kept, "_MOST_UNFILED", 500)
    chance, model = random.Random(seed), {}
    names = [b"%06d name %d" % (chance.randrange(600), n) for n in range(2000)]
    for _ in range(6):
        async with opened(tmp_path / "fees.db") as (store, _):
            for _ in range(12):
                some = chance.sample(names, chance.choice((1, 30, 60, 400)))
                contents = {name: (chance.choice("ab"), chance.randbytes(9)) for name in some}
                if chance.random() < 0.25:
                    with pytest.raises(Refusal):
                        await store.write(partial(fail_after, store, packed(contents)))
                else:
                    store.submit(0, packed(contents))
                    model |= {name: content for name, (_, content) in contents.items()}
                asked = [*some[:50], *chance.sample(names, 100)]
                assert await found(store, asked) == [model.get(name) for name in asked]
    async with opened(tmp_path / "fees.db") as (store, _):
        assert await found(store, names) == [model.get(name) for name in names]
        assert all(await store.read(lambda connection: connection.execute(LEFT).fetchone()))
        await expire_all(store)
        assert await store.read(lambda connection: connection.execute(LEFT).fetchone()) == (0,) * 4


async def test_whoever_keeps_most_loses_their_oldest_and_no_name_outlives_its_pack(tmp_path):
    with in_format(tmp_path / "fees.db", 1) as old:
        old.execute("INSERT INTO kept VALUES (?, 0, 9e11, 7, ?)", (b"earlier", b"content"))
    async with opened(tmp_path / "fees.db", stored_bytes=MIB) as (store, _):
        store.submit(0, packed({b"modest": ("modest", b"content")}))
        for start in range(0, 40_000, 1000):
            store.submit(
                0, packed({b"%d" % n: ("hog", bytes(99)) for n in range(start, start + 1000)})
            )
        asked = (b"earlier", b"modest", b"0", b"39999")
        assert await found(store, asked) == [b"content", b"content", None, bytes(99)]
    with contextlib.closing(sqlite3.connect(tmp_path / "fees.db")) as disk:
        [(size,)] = disk.execute("SELECT sum(size) FROM kept")
        assert 0.9 * MIB < size <= MIB
        assert not [
            *disk.execute("SELECT 1 FROM kept_names WHERE pack NOT IN (SELECT id FROM kept)")
        ]


@pytest.mark.parametrize(
    ("stored_bytes", "sizes", "counts"),
    [
        (1024 * MIB, [1] * 600, [256, 256, 88]),
        (1024 * MIB, [100 * KIB, 20 * KIB, 20 * KIB, MIB, 1], [2, 1, 1, 1]),
        (MIB, [500] * 5, [2, 2, 1]),
    ],
)
def test_a_pack_is_a_small_part_of_the_store(stored_bytes, sizes, counts):
    packer = Packer(stored_bytes)
    for number, size in enumerate(sizes):
        packer.add("app", "payer", b"%d" % number, bytes(size))
    assert [len(names_in(pack.names)) for pack in packer.take()] == counts
    assert packer.take() == []


async def test_names_wait_in_memory_only_up_to_a_bound_despite_scatter_and_restarts(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(kept, "_MOST_UNFILED", 500)
    chance, query = random.Random(0), "SELECT count(*) FROM kept_names"
    for step in range(1, 40):
        async with opened(tmp_path / "fees.db") as (store, _):
            store.submit(0, packed({chance.randbytes(45): ("payer", b"x") for _ in range(50)}))
            [filed] = await store.read(lambda connection: connection.execute(query).fetchone())
            assert 50 * step - filed <= 550


async def test_no_step_of_filing_or_tidying_outgrows_the_reserve_of_a_full_disk(tmp_path):
    """Even with names that are scattered over the whole index."""
    chance, logged = random.Random(0), []

    def note_log(connection):
        logged.append((tmp_path / "fees.db-wal").stat().st_size)
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def scattered(count):
        return packed({chance.randbytes(45): ("payer", bytes(45)) for _ in range(count)})

    async with opened(tmp_path / "fees.db") as (store, _):
        database = store._database
        store.submit(0, scattered(100_000))
        await database.maintain(note_log)
        for step in [partial(store.tables.end, records=scattered(250)) for _ in range(100)]:
            await store.write(step)
            await database.maintain(note_log)
        assert await store.write(partial(store.tables.tidy_some, now=1e12))
        await database.maintain(note_log)
    assert MIB < max(logged[1:]) < 5 * MIB


async def test_the_store_heals_though_more_expires_all_the_time(tmp_path):
    async with opened(tmp_path / "fees.db") as (store, _):
        seconds, tidy_some = itertools.count(10**10), store.tables.tidy_some
        store.tables.clock.now = lambda: next(seconds)

        def after_another_has_expired(connection, now):
            connection.execute("INSERT INTO spent_ids VALUES (NULL, ?, '')", (next(seconds),))
            return tidy_some(connection, now)

        store.tables.tidy_some = after_another_has_expired
        await fail_and_heal(store)


async def test_fees_are_retried_long_before_all_is_tidied(tmp_path):
    async with opened(tmp_path / "fees.db") as (store, _):
        steps = itertools.count()
        store.tables.tidy_some = lambda _, now: store.writable is False and next(steps) < 5000
        await fail_and_heal(store)
        assert 0 < next(steps) < 100
