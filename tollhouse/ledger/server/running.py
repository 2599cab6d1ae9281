"""Puts the server together, and takes it down again."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tollhouse.ledger.ledger import Ledger
from tollhouse.ledger.server.account import OWN
from tollhouse.ledger.server.billing import BILLING
from tollhouse.ledger.server.connections import Connections
from tollhouse.ledger.server.lanes import Lanes
from tollhouse.ledger.server.limits import Limits
from tollhouse.ledger.server.problems import refusing
from tollhouse.ledger.server.routes import Routes
from tollhouse.ledger.server.sign_in import PageClient, SignIn
from tollhouse.tokens.checker import Checker
from tollhouse.tokens.rules import Rules

log = logging.getLogger(__name__)

_CALLERS_FAULTS = (HttpProcessingError, ConnectionResetError)


@dataclass(frozen=True, slots=True)
class Settings:
    rules: Rules
    page: PageClient | None = None
    tls: ssl.SSLContext | None = None
    limits: Limits = field(default_factory=Limits)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A malformed request is not: any stranger could fill the log, and it may quote a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], _CALLERS_FAULTS))


_http_log = log.getChild("http")
_http_log.addFilter(_is_our_fault)


def _log_event(event: str, **fields: object) -> None:
    log.warning("%s: %s", event.replace("_", " "), ": ".join(map(str, fields.values())))


@contextlib.asynccontextmanager
async def serving(
    ledger: Ledger, listener: socket.socket, settings: Settings
) -> AsyncIterator[None]:
    """On leaving, it closes the listener and lets the requests in progress finish."""
    issuer, limits = settings.rules.issuer, settings.limits
    checker, sign_in = Checker(settings.rules, _log_event), SignIn(issuer, settings.page)
    connections, lanes = Connections(limits), Lanes()
    app = web.Application(middlewares=[refusing], client_max_size=limits.body_bytes)
    Routes(ledger, issuer, checker, connections, lanes, limits).add_to(app, OWN + BILLING)
    sign_in.add_to(app)
    runner = web.AppRunner(
        app,
        access_log=None,  # its lines would hold authorization codes
        logger=_http_log,
        auto_decompress=False,
        handler_cancellation=True,
        shutdown_timeout=limits.shutdown_seconds,
    )
    await runner.setup()
    assert runner.server
    accepting = connections.accept(listener, runner.server, settings.tls)
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [
                *map(group.create_task, (accepting, checker.keep_fresh(), sign_in.keep_fresh()))
            ]
            yield
            for task in tasks:
                task.cancel()
    finally:
        listener.close()
        await runner.cleanup()
        await lanes.close()
