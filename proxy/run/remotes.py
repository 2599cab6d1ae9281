"""The messages of the link: each Protocol of the hub and of a worker, as its other end sees it."""

from typing import Protocol

from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.apps import Target
from tollhouse.proxy.core.hub import (
    FeeRing,
    HubControl,
    KeyStore,
    QuoteSource,
    RateLimiter,
    Services,
    Sessions,
)
from tollhouse.proxy.core.link import Link, Remote, ask, ask_together, tell
from tollhouse.proxy.core.worker import Borrower, WorkerControl


class NewProcess(Protocol):
    async def become_worker(self, number: int, config: Config, management: Target) -> None: ...


class RemoteNewProcess(Remote):
    become_worker = ask(NewProcess.become_worker)


class RemoteWorkerControl(Remote):
    install = ask(WorkerControl.install)
    drain = ask(WorkerControl.drain)
    set_keys = tell(WorkerControl.set_keys)
    set_blocked = ask(WorkerControl.set_blocked)
    forget_api_keys = ask(WorkerControl.forget_api_keys)
    take_tally = ask(WorkerControl.take_tally)
    start = ask(WorkerControl.start)
    stop = ask(WorkerControl.stop)


class RemoteBorrower(Remote):
    grant = tell(Borrower.grant)
    give_back = ask(Borrower.give_back)
    set_terms = tell(Borrower.set_terms)
    set_writable = tell(Borrower.set_writable)
    hand_in = ask(Borrower.hand_in)
    is_running = ask(Borrower.is_running)


class RemoteHubControl(Remote):
    refresh_keys = ask(HubControl.refresh_keys)
    find_api_keys = ask(HubControl.find_api_keys)
    configured = ask(HubControl.configured)
    boot_log = ask(HubControl.boot_log)
    release = ask(HubControl.release)


class RemoteFeeRing(Remote):
    lend = ask(FeeRing.lend)
    take_back = tell(FeeRing.take_back)
    submit = tell(FeeRing.submit)


class RemoteKeyStore(Remote):
    claim_key = ask(KeyStore.claim_key)
    claim_new_keys = ask(KeyStore.claim_new_keys)
    find_key = ask(KeyStore.find_key)
    trace_key = ask(KeyStore.trace_key)
    store_id = ask(KeyStore.store_id)
    keep_owed = ask(KeyStore.keep_owed)
    fetch_kept = ask(KeyStore.fetch_kept)
    first_use = ask(KeyStore.first_use)
    spend_id = ask_together(KeyStore.spend_id)


class RemoteQuoteSource(Remote):
    challenge = ask(QuoteSource.challenge)
    batched = ask(QuoteSource.batched)
    deterministic = ask(QuoteSource.deterministic)
    collateral = ask(QuoteSource.collateral)


class RemoteRateLimiter(Remote):
    allow = ask_together(RateLimiter.allow)


class RemoteSessions(Remote):
    secret_for = ask(Sessions.secret_for)
    add = ask(Sessions.add)
    borrow = ask(Sessions.borrow)
    accept = ask_together(Sessions.accept)


def serve_services(link: Link, services: Services) -> None:
    link.serve(RemoteHubControl, services.control)
    link.serve(RemoteFeeRing, services.fees)
    link.serve(RemoteKeyStore, services.keys)
    link.serve(RemoteQuoteSource, services.quotes)
    link.serve(RemoteRateLimiter, services.limiter)
    link.serve(RemoteSessions, services.sessions)


def remote_services(link: Link, management: Target) -> Services:
    return Services(
        RemoteHubControl(link),
        RemoteFeeRing(link),
        RemoteKeyStore(link),
        RemoteQuoteSource(link),
        RemoteRateLimiter(link),
        RemoteSessions(link),
        management,
    )
