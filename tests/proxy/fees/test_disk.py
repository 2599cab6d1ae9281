"""Fees keep a reserve of the disk, and a full one heals."""

import contextlib
import errno
import json
import os
import random
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest

from tests.ledger.backlog import prefill
from tests.proxy.fees.stores import in_format
from tests.support.api_keys import tell
from tests.support.manager import eventually
from tests.support.platform import Platform
from tests.support.shared import unavailable
from tollhouse.ledger import Ledger
from tollhouse.proxy.fees.disk import Disk
from tollhouse.wire.sizes import MIB

MOUNT = 'mount -t tmpfs -o size=8m none "$0" && echo && read _'


@pytest.fixture
def on_small_disk(deploy, tmp_path):
    """A manager, and its disk of 8 MB. Another process keeps that, so it outlasts a restart."""
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", MOUNT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        if not keeper.stdout.readline():
            unavailable("this machine does not allow a private mount namespace")
        disk = Path(f"/proc/{keeper.pid}/root{tmp_path}")
        prefix = [
            "nsenter",
            "--user",
            "--mount",
            "--preserve-credentials",
            f"--target={keeper.pid}",
        ]

        def start(reserved=True, **limits):
            manager = deploy(start=False, prefix=prefix, state_dir=str(tmp_path), limits=limits)
            manager.ca = disk / "ca.crt"
            manager.start()
            eventually(lambda: (disk / "fees.reserve").exists() == reserved)
            return manager

        yield start, disk


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        for _ in range(3000):
            filler.write(bytes(4096))


def pay_many(manager, count, keyed=False, size=2):
    manager.app.script = lambda seen: seen.answer(body=bytes(size))
    keys = ({"Idempotency-Key": number} if keyed else {} for number in range(count))
    return [manager.pay(headers=key).status for key in keys]


def test_kept_answers_cannot_fill_it(on_small_disk):
    start, _ = on_small_disk
    manager = start()
    assert set(pay_many(manager, 100, keyed=True, size=300_000)) == {200}
    manager.restart()
    assert set(pay_many(manager, 50)) == {200}
    assert len(manager.fees()) == 150 and not manager.logged("fee_store_unwritable")


def test_when_something_else_fills_it_they_make_room_for_fees(on_small_disk):
    start, disk = on_small_disk
    manager = start()
    paid = pay_many(manager, 10, keyed=True, size=200_000).count(200)
    manager.restart()  # which leaves the log empty, and so with no room of its own
    fill(disk)
    paid += pay_many(manager, 20).count(200)
    eventually(lambda: manager.logged("fee_store_writable"))
    assert set(pay_many(manager, 300)) == {200}
    assert len(manager.fees()) == paid + 300


def test_so_does_acknowledging_fees(on_small_disk):
    start, disk = on_small_disk
    manager = start()
    pay_many(manager, 200)
    manager.restart()
    fill(disk)
    eventually(lambda: manager.pay().status == 503)
    manager.acknowledge_all()
    eventually(lambda: manager.pay().status == 200)
    assert set(pay_many(manager, 50)) == {200}


@pytest.mark.parametrize("page_size", [150, 1000])
def test_also_with_prepayment_and_many_payers(on_small_disk, tmp_path_factory, page_size):
    start, disk = on_small_disk
    manager = start()
    with Ledger(tmp_path_factory.mktemp("ledger") / "ledger.db") as ledger:
        platform = Platform(ledger, manager)
        ledger.set_default_overdraft(10**9)
        platform.pull()
        payers = (manager.approval(subject=f"{number:036}") for number in range(400))
        assert {manager.pay(headers=payer).status for payer in payers} == {200}
        manager.restart()
        fill(disk)
        eventually(lambda: manager.pay().status == 503)
        assert platform.pull(page_size=page_size).settled >= 400
        eventually(lambda: manager.pay().status == 200)
        assert set(pay_many(manager, 50)) == {200}


def test_even_if_the_payers_sums_need_more_room_than_their_fees_leave(on_small_disk):
    start, disk = on_small_disk
    manager = start()
    tell(manager, default=10**9)
    manager.stop()
    manager.state_dir.mkdir()  # which is off the disk, where SQLite can reach it from here
    shutil.copy(disk / "fees.db", manager.state_dir)
    prefill(manager, 2000, [f"{number:036}" for number in range(2000)])
    shutil.copy(manager.state_dir / "fees.db", disk)
    manager.start()
    fill(disk)
    eventually(lambda: manager.pay().status == 503)
    page = manager.feed("limit=1")
    assert manager.feed(f"limit=1&ack=1&epoch={page['epoch']}")["api_fees"][0]["seq"] == 2


def test_a_reserve_that_cannot_be_made_stays_spent(tmp_path, monkeypatch):
    def no_room(descriptor, *_):
        os.write(descriptor, b"part")
        raise OSError(errno.ENOSPC, "no room")

    disk, reserve = Disk(tmp_path / "fees.db"), tmp_path / "fees.reserve"
    with contextlib.closing(sqlite3.connect(tmp_path / "fees.db")) as store:
        store.execute("CREATE TABLE first (value)")
        disk.spend_reserve(store)
        with monkeypatch.context() as patch:
            patch.setattr(os, "posix_fallocate", no_room)
            disk.keep_reserve(store)
        assert not reserve.exists()
        with pytest.raises(sqlite3.OperationalError, match="full"):
            store.execute("CREATE TABLE second (value)")
        disk.keep_reserve(store)
        assert reserve.stat().st_size > 4
        store.execute("CREATE TABLE second (value)")


def test_the_manager_starts_on_a_full_one(on_small_disk):
    start, disk = on_small_disk
    manager = start()
    manager.pay()
    manager.stop()
    fill(disk)
    manager.start()
    assert (len(manager.fees()), manager.pay("/free").status) == (1, 200)
    (disk / "filler").unlink()
    eventually(lambda: set(pay_many(manager, 50)) == {200})


def test_an_earlier_releases_fees_are_moved_with_little_room_to_spare(on_small_disk, tmp_path):
    start, disk = on_small_disk
    event = {"function": "browse", "caller_sub": "payer", "credits": 1, "issuer": "issuer"}
    event |= {"time": "2027-01-02T09:10:41.570881Z", "image_digest": "sha256:" + "ab" * 32}
    fees = [event | {"app": "ab"[n // 3 % 2], "call_id": f"{n:032x}"} for n in range(24_000)]
    with in_format(tmp_path / "old.db", 1) as old:
        rows = [(fee["app"], json.dumps(fee)) for fee in fees]
        old.executemany("INSERT INTO fees (app, event) VALUES (?, ?)", rows)
    shutil.copy(tmp_path / "old.db", disk / "fees.db")
    assert shutil.disk_usage(disk).free < 1.5 * MIB
    manager = start(reserved=False)
    assert manager.feed("limit=50000")["api_fees"] == [
        fee | {"seq": seq} for seq, fee in enumerate(fees, 1)
    ]
    manager.acknowledge_all()
    eventually(lambda: manager.pay().status == 200)


def test_even_if_they_take_more_room_than_before(on_small_disk, tmp_path):
    """Where apps take turns, each fee is a batch, and a long subject is in it twice."""
    start, disk = on_small_disk
    chance = random.Random(0)
    event = {"function": "f", "credits": 1, "issuer": "i", "image_digest": "d"}
    event |= {"time": "2027-01-02T09:10:41.570881Z"}
    with in_format(tmp_path / "old.db", 1) as old:
        for number in range(600):
            own = {"app": "ab"[number % 2], "call_id": f"{number:032x}"}
            fee = event | own | {"caller_sub": chance.randbytes(100).hex()}
            old.execute("INSERT INTO fees VALUES (NULL, ?, ?)", (fee["app"], json.dumps(fee)))
    start().stop()
    for made in disk.glob("fees.db*"):
        made.unlink()
    shutil.copy(tmp_path / "old.db", disk / "fees.db")
    fill(disk)
    assert len(start(reserved=False).feed("limit=1000")["api_fees"]) == 600
