import asyncio
import socket
import threading

import pytest

from tollhouse.proxy.core import link as module
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.link import CallFailed, Link, PeerGone, Remote, ask, ask_together, tell


class Desk:
    def __init__(self):
        self.heard = []
        self.waiting = asyncio.Event()
        self.cancelled = asyncio.Event()

    def note(self, value):
        self.heard.append(1 // value)

    async def echo(self, value, fail=None):
        self.heard.append(value)
        if fail:
            raise fail
        return value

    async def halve(self, number):
        if number % 2:
            raise Refusal(400, "odd", "odd")
        self.heard.append(number)
        return number // 2

    async def lock(self):
        return threading.Lock()

    async def wait(self):
        self.waiting.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()

    async def secret(self):
        self.heard.append("secret")


class RemoteDesk(Remote):
    note = tell(Desk.note)
    echo = ask(Desk.echo)
    halve = ask_together(Desk.halve)
    lock = ask(Desk.lock)
    wait = ask(Desk.wait)


@pytest.fixture
def bugs(monkeypatch):
    logged = []
    monkeypatch.setattr(module, "log_bug", logged.append)
    return logged


@pytest.fixture
async def ends(bugs):
    desk, links = Desk(), (Link(), Link())
    for link, sock in zip(links, socket.socketpair(), strict=True):
        await asyncio.get_running_loop().create_unix_connection(lambda link=link: link, sock=sock)
    links[1].serve(RemoteDesk, desk)
    yield RemoteDesk(links[0]), desk, links[1]
    for link in links:
        link.close()


async def test_messages_of_both_kinds_take_effect_in_order(ends):
    remote, desk, _ = ends
    asked = asyncio.ensure_future(remote.echo("first"))
    await asyncio.sleep(0)
    remote.note(1)
    assert await remote.echo(value=bytes(3_000_000)) == bytes(3_000_000)
    assert (await asked, desk.heard[:2]) == ("first", ["first", 1])


async def test_those_asked_together_each_get_their_own_answer(ends):
    remote, desk, other_end = ends
    asked = [remote.halve(number) for number in (2, 3, 4, 6)]
    asked[2].cancel()
    first, odd, _, last = await asyncio.gather(*asked, return_exceptions=True)
    assert (first, odd.code, last, desk.heard) == (1, "odd", 3, [2, 6])
    other_end.close()
    gone = await asyncio.gather(remote.halve(8), remote.halve(10), return_exceptions=True)
    assert [type(each) for each in gone] == [PeerGone, PeerGone]


async def test_one_that_fails_takes_no_other_with_it(ends, bugs):
    remote, _, _ = ends
    outcomes = await asyncio.gather(
        remote.echo(threading.Lock()),
        remote.lock(),
        remote.echo(0, ValueError()),
        remote.echo(0, Refusal(503, "busy", "wait")),
        remote.link.ask("Desk.secret", ((), {})),
        remote.echo("whole"),
        return_exceptions=True,
    )
    kinds = [TypeError, CallFailed, CallFailed, Refusal, CallFailed, str]
    assert [type(outcome) for outcome in outcomes] == kinds
    assert (outcomes[3].code, len(bugs)) == ("busy", 3)


async def test_a_failure_that_nobody_awaits_ends_the_link_after_the_rest_is_heard(ends, bugs):
    remote, desk, _ = ends
    for value in (1, 0, -1):
        remote.note(value)
    await remote.link.closed
    assert (desk.heard, len(bugs)) == ([1, -1], 1)


async def test_cancellation_crosses(ends, bugs):
    remote, desk, _ = ends
    asked = asyncio.ensure_future(remote.wait())
    await desk.waiting.wait()
    asked.cancel()
    await desk.cancelled.wait()
    assert (await remote.echo(1), bugs) == (1, [])


async def test_a_dead_peer_is_no_failed_call(ends):
    remote, desk, theirs = ends
    asked = asyncio.ensure_future(remote.wait())
    await desk.waiting.wait()
    theirs.close()
    for each in (asked, remote.echo(1)):
        with pytest.raises(PeerGone):
            await each
    await desk.cancelled.wait()
