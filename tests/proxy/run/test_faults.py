"""Each fault gives its documented answer, spares other callers, and heals by itself."""

import contextlib
import os
import random
import resource
import socket
import ssl
import struct
import subprocess
from pathlib import Path

import pytest

from tests.support.manager import MANIFEST, encode_request, eventually, read_response
from tests.support.scripted_app import ScriptedApp
from tests.support.shared import unavailable


@pytest.fixture
def small_disk(tmp_path):
    """A command prefix that gives the manager a 4 MB disk at `tmp_path`, in its own namespace."""
    script = 'mount -t tmpfs -o size=4m none "$0" && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
        unavailable("this machine does not allow a private mount namespace")
    return prefix


@pytest.mark.parametrize("workers", [1, 2])
def test_a_full_disk(deploy, small_disk, tmp_path, workers):
    manager = deploy(start=False, prefix=small_disk, state_dir=str(tmp_path), workers=workers)
    manager.spawn()
    disk = Path(f"/proc/{manager.process.pid}/root{tmp_path}")
    manager.ca = disk / "ca.crt"
    manager.wait_until_listening()
    paid = [manager.pay()]
    manager.fees()
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(5_000_000))

    def refused():
        paid.append(manager.pay())
        return paid[-1].status == 503 and paid.pop()

    assert eventually(refused).code == "billing_backlog"
    dispatched = len(manager.app.requests)
    assert manager.pay(headers={"Idempotency-Key": "k"}).status == 503
    assert len(manager.app.requests) == dispatched
    assert manager.pay("/free").status == 200
    assert manager.admin("GET", "/readyz").status == 503
    assert manager.metric("tollhouse_fee_store_writable") == 0
    assert 1 <= len(manager.fees()) < len(paid)

    (disk / "filler").unlink()
    eventually(lambda: not refused())
    call_ids = sorted(answer.headers["X-Billing-Call-Id"] for answer in paid)
    assert sorted(fee["call_id"] for fee in manager.fees()) == call_ids


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database" * 100,
        lambda data: data[:4096] + random.Random(0).randbytes(len(data) - 4096),
        lambda data: data[: len(data) // 2],
    ],
    ids=["replaced", "overwritten", "cut short"],
)
def test_a_damaged_store_is_set_aside_and_a_new_epoch_starts(deploy, damage):
    manager = deploy()
    manager.pay()
    epoch = manager.feed()["epoch"]
    manager.stop()
    store = manager.state_dir / "fees.db"
    store.write_bytes(damaged := damage(store.read_bytes()))
    manager.start().pay()
    assert manager.feed()["epoch"] != epoch
    assert [fee["seq"] for fee in manager.fees()] == [1]
    [aside] = manager.logged("fee_store_set_aside")
    assert Path(aside["moved_to"]).read_bytes() == damaged
    assert store.stat().st_mode & 0o077 == 0


def test_a_store_damaged_while_serving(deploy):
    manager = deploy()
    manager.pay()
    manager.restart()
    epoch = manager.feed()["epoch"]
    with (manager.state_dir / "fees.db").open("r+b") as store:
        store.write(random.Random(0).randbytes(100_000))
    # SQLite trusts its cache until another connection has written, which this imitates.
    with (manager.state_dir / "fees.db-shm").open("r+b") as index:
        index.write(bytes(136))
    paid = eventually(lambda: manager.pay().headers["X-Billing-Call-Id"])
    eventually(lambda: manager.logged("fee_store_set_aside"))
    eventually(lambda: paid in [fee["call_id"] for fee in manager.fees()])
    assert manager.feed()["epoch"] != epoch


def test_a_dead_or_hung_app_spares_the_others(deploy):
    manager, other = deploy(start=False), ScriptedApp()
    manager.config["apps"].append(
        manager.entry(MANIFEST, "other", "other.test", upstream=other.url)
    )
    manager.start()
    manager.app.script = lambda seen: seen.wait_for_hang_up()
    with contextlib.ExitStack() as stack:
        hung = [stack.enter_context(manager.begin()) for _ in range(20)]
        eventually(lambda: len(manager.app.requests) == 20)
        assert (
            manager.request("POST", "/browse", manager.approval(), host="other.test").status == 200
        )
        manager.app.stop()
        for seen in manager.app.requests:
            seen.close()
        assert {read_response(sock).code for sock in hung} == {"app_failed"}
    assert manager.pay().code == "app_unreachable"
    manager.app = ScriptedApp(manager.app.port)
    assert manager.pay().status == 200
    assert [fee["app"] for fee in manager.fees()] == ["other", "browser"]
    other.stop()


def test_the_issuer_down(deploy):
    manager = deploy(start=False)
    manager.issuer.down = True
    manager.start()
    assert (manager.pay().code, manager.pay("/free").status) == ("payer_required", 200)
    manager.issuer.down = False
    eventually(lambda: manager.pay().status == 200)
    manager.issuer.stop()
    assert manager.pay(headers=manager.approval(subject="newcomer")).status == 200


def test_descriptors_exhausted(deploy):
    manager = deploy()
    manager.pay()
    with manager.connect() as earlier, contextlib.ExitStack() as crowd:
        resource.prlimit(manager.process.pid, resource.RLIMIT_NOFILE, (64, 64))
        for _ in range(100):
            crowd.enter_context(socket.create_connection(("127.0.0.1", manager.port)))
        eventually(lambda: len(os.listdir(f"/proc/{manager.process.pid}/fd")) == 64)
        earlier.sendall(encode_request("POST", "/browse"))
        assert read_response(earlier).status == 402
    eventually(lambda: manager.pay().status == 200)
    assert len(manager.fees()) == 2
    assert manager.metric("tollhouse_connections_refused_total", reason="no_descriptors") > 0


def test_five_thousand_idle_or_dribbling_connections(deploy):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 6000:
        unavailable("this test needs 6,000 file descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**20), hard))
    manager = deploy(limits={"handshake_seconds": 5, "head_seconds": 5})
    with contextlib.ExitStack() as crowd:
        for number in range(5000):
            if number % 10 == 0:
                crowd.enter_context(manager.connect()).sendall(b"POST /browse HTTP/1.1\r\nX")
            else:
                sock = crowd.enter_context(socket.create_connection(("127.0.0.1", manager.port)))
                sock.sendall(b"\x16\x03\x01"[: number % 4])
        assert manager.pay().status == 200
        eventually(lambda: manager.metric("tollhouse_connections") == 1, 90)


def in_pieces(manager, request, chance, stop_after=None):
    """Speaks TLS through memory buffers, so that records can be split at any byte."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = manager.tls.wrap_bio(incoming, outgoing, server_hostname="localhost")
    sent = 0
    with socket.create_connection(("127.0.0.1", manager.port), 30) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def run(step):
            nonlocal sent
            while True:
                with contextlib.suppress(ssl.SSLWantReadError):
                    return step()
                while piece := outgoing.read(chance.choice((1, 2, 5, 50, 3000))):
                    if stop_after is not None and sent >= stop_after:
                        if chance.random() < 0.5:
                            sock.sendall(chance.randbytes(40))
                        sock.setsockopt(
                            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                        )
                        raise ConnectionAbortedError
                    sock.sendall(piece)
                    sent += len(piece)
                incoming.write(sock.recv(65536) or b"closed")

        run(tls.do_handshake)
        while request:
            size = chance.choice((1, 7, 300, 20_000))
            tls.write(request[:size])
            request = request[size:]
        if stop_after is not None:
            stop_after = 0
        return run(tls.read)


@pytest.mark.parametrize("seed", range(3))
def test_split_records_and_abrupt_closes(manager, seed):
    chance = random.Random(seed)
    with manager.connect() as bystander:
        for _ in range(15):
            body = chance.randbytes(chance.choice((10, 40_000)))
            request = encode_request("POST", "/browse", manager.approval(), body)
            assert in_pieces(manager, request, chance).startswith(b"HTTP/1.1 200")
            assert body in [seen.body for seen in manager.app.requests]
            with contextlib.suppress(ConnectionAbortedError):
                in_pieces(manager, request[:-1], chance, stop_after=chance.randrange(900))
            bystander.sendall(encode_request("GET", "/free"))
            assert read_response(bystander).status == 200
    manager.settle_down()
    assert len(manager.fees()) == 15
