"""Fees in batches: any stretch of them reads back, and any beginning can be acknowledged."""

import contextlib
import json
import random
import sqlite3
from collections import Counter
from datetime import UTC, datetime

import msgspec
import pytest

from tests.proxy.fees.stores import in_format, opened, pulled, tell
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.holds import CAP_MARK
from tollhouse.proxy.core.messages import Fee, Loanable, Records
from tollhouse.proxy.fees.batches import batch_of
from tollhouse.proxy.fees.ring import Ack

SUBJECTS = ("payer", "100%", "%d %s %%", 'new\nline\r"}\n{"', "é\u2028\U0001f600")
CAP, CREDIT = CAP_MARK + "key_1", 10**12


def fee(chance, app="app"):
    call_id, payer = chance.randbytes(16).hex(), chance.choice(SUBJECTS)
    usage, key = chance.choice((None, {"app": 1, "seq": 2})), chance.choice((None, "key_1"))
    credits, now = chance.randrange(1, 100), datetime.now(UTC)
    return Fee(app, "tool%", call_id, payer, credits, now, "digest", "issuer", usage, key)


def events(fees, first):
    return [{"seq": seq, **msgspec.to_builtins(each)} for seq, each in enumerate(fees, first)]


async def assert_owed(store, fees):
    owed = Counter()
    for each in fees:
        owed[each.caller_sub] += each.credits
        owed[CAP] += each.credits if each.api_key else 0
    for name in (*SUBJECTS, CAP):
        assert await store.lend(0, Loanable.CREDIT, name, 2 * CREDIT) == CREDIT + owed[name]


@pytest.mark.parametrize("seed", range(4))
async def test_the_feed_and_each_payers_sum_agree_with_a_list(tmp_path, seed):
    chance, fees, dropped = random.Random(seed), [], 0
    for run in range(3):
        async with opened(tmp_path / "fees.db") as (store, _):
            epoch = json.loads(await pulled(store, 1))["epoch"]
            for step in range(12):
                for app in chance.choices("ab", k=3):
                    some = [fee(chance, app) for _ in range(chance.choice((1, 2, 30, 600)))]
                    store.submit(0, Records([batch_of(some)]))
                    fees += some
                if (run, step) == (0, 0):
                    await tell(store, CREDIT, {CAP: CREDIT})
                last = chance.choice((dropped + 1, chance.randint(1, len(fees)), len(fees)))
                await store.pull(Ack(last, epoch, fees[last - 1].call_id), 0, 1)
                dropped = max(dropped, last)

                after, limit = chance.randrange(len(fees) + 2), chance.choice((1, 40, 2000))
                start = max(after, dropped)
                assert json.loads(await pulled(store, limit, after)) == {
                    "api_fees": events(fees[start : start + limit], start + 1),
                    "epoch": epoch,
                    "more": start + limit < len(fees),
                }
                assert store.backlog == Counter(each.app for each in fees[dropped:])
                await assert_owed(store, fees)


@pytest.mark.parametrize(("count", "size"), [(5200, 1), (110, 1000)])
async def test_a_long_backlog_is_acknowledged_in_steps(tmp_path, count, size):
    batch = batch_of(some := [fee(random.Random(number)) for number in range(size)])
    async with opened(tmp_path / "fees.db") as (store, _):
        await tell(store, CREDIT, {CAP: CREDIT})
        for _ in range(count):
            store.submit(0, Records([batch]))
        epoch = json.loads(await pulled(store, 1))["epoch"]
        await store.pull(Ack(count * size - 1, epoch, None), 0, 1)
        assert json.loads(await pulled(store, 9))["api_fees"] == events(some[-1:], count * size)
        await assert_owed(store, some * count)


@pytest.mark.parametrize("waiting", [0, 20])
@pytest.mark.parametrize("version", [1, 3])
async def test_an_earlier_formats_fees_keep_their_seqs(tmp_path, version, waiting):
    chance = random.Random(0)
    fees = [fee(chance) for _ in range(7 + waiting)]
    with in_format(tmp_path / "fees.db", version) as old:
        rows = [(msgspec.json.encode(each).decode(),) for each in fees]
        old.executemany("INSERT INTO fees (app, event) VALUES ('app', ?)", rows)
        old.execute("DELETE FROM fees WHERE seq <= 7")
        old.execute("INSERT INTO backlog VALUES ('app', ?)", (waiting,))
    async with opened(tmp_path / "fees.db") as (store, _):
        store.submit(0, Records([batch_of([new := fee(chance)])]))
        assert json.loads(await pulled(store, 99))["api_fees"] == events([*fees[7:], new], 8)
        await tell(store, CREDIT, {CAP: CREDIT})
        await assert_owed(store, [*fees[7:], new])


async def test_a_batch_that_has_rotted_is_never_served(tmp_path):
    async with opened(tmp_path / "fees.db") as (store, _):
        store.submit(0, Records([batch_of([fee(random.Random(0))])]))
        epoch = json.loads(await pulled(store, 1))["epoch"]
    with contextlib.closing(sqlite3.connect(tmp_path / "fees.db")) as disk, disk:
        [stored] = disk.execute("SELECT events FROM batches").fetchone()
        disk.execute("UPDATE batches SET events = ?", (stored[:40] + b"?" + stored[41:],))
    async with opened(tmp_path / "fees.db") as (store, _):
        with pytest.raises(Refusal):
            await pulled(store, 1)
        assert json.loads(await pulled(store, 1))["epoch"] != epoch
    assert list(tmp_path.glob("fees.db.damaged-*"))


async def test_what_the_third_format_had_summed_counts_once(tmp_path):
    fees = [fee(random.Random(number)) for number in range(1200)]
    with in_format(tmp_path / "fees.db", 3) as old:
        rows = [(msgspec.json.encode(each).decode(),) for each in fees]
        old.executemany("INSERT INTO fees (app, event) VALUES ('app', ?)", rows)
        old.execute("INSERT INTO state VALUES ('counted', 700)")
        old.executemany(
            "INSERT INTO queued VALUES (?, 'app', ?)", batch_of(fees[:700]).by_payer.items()
        )
    async with opened(tmp_path / "fees.db") as (store, _):
        await tell(store, CREDIT, {CAP: CREDIT})
        await assert_owed(store, fees)
