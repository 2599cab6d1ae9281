"""The ways in which a call ends early, by whose doing: ours, the caller's or the app's."""

from collections.abc import Mapping

import msgspec

from tollhouse.wire.headers import JSON, NO_STORE, PLAIN, Headers


class Refusal(Exception):
    """We answer this request ourselves. `code` is stable; the message is for people."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        headers: Headers = (),
        plain: bool = False,
        details: Mapping[str, object] | None = None,
    ) -> None:
        self.args = (status, code, message, headers, plain, details)  # so that it pickles
        self.status = status
        self.code = code
        self.message = message
        self.headers = headers
        self.plain = plain
        self.details = details or {}

    def render(self) -> tuple[int, Headers, bytes]:
        text = self.message.encode(errors="replace")
        body = text
        if not self.plain:
            body = msgspec.json.encode({"error": text.decode(), "code": self.code, **self.details})
        ours = (b"X-Tollhouse-Refusal", self.code.encode())
        headers = [PLAIN if self.plain else JSON, NO_STORE, ours, *self.headers]
        return self.status, headers, body + b"\n"


def retry_after(seconds: int) -> Headers:
    return [(b"Retry-After", b"%d" % seconds)]


def bad_request(message: str) -> Refusal:
    return Refusal(400, "bad_request", message)


def internal_error() -> Refusal:
    return Refusal(500, "internal_error", "internal error")


def billing_backlog() -> Refusal:
    return Refusal(503, "billing_backlog", "billing backlog: retry shortly", retry_after(30))


def awaiting_balances() -> Refusal:
    message = "the ledger has not yet sent the payers' balances: retry shortly"
    return Refusal(503, "awaiting_balances", message, retry_after(5))


def method_not_allowed(*allowed: str) -> Refusal:
    methods = ", ".join(allowed)
    return Refusal(405, "method_not_allowed", f"use {methods}", [(b"Allow", methods.encode())])


def body_too_large(limit: int) -> Refusal:
    return Refusal(413, "body_too_large", f"the request body exceeds {limit} bytes")


class CallerGone(Exception):
    """The caller hung up, or stopped sending or reading for too long."""


class AppFault(Exception):
    """The app could not be reached, broke off, stalled or sent something that is not HTTP."""

    def __init__(self, reason: str, *, reached: bool = True, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.reached = reached  # whether the app may have seen the request
        self.timed_out = timed_out
        # If the app hung up or fell silent, how the caller had held it up. See `rules/charge.py`.
        self.upload_wait_seconds = 0.0
        self.unread_seconds = 0.0

    def refusal(self) -> Refusal:
        if self.timed_out:
            return Refusal(504, "app_timeout", "upstream timed out", plain=True)
        code = "app_failed" if self.reached else "app_unreachable"
        return Refusal(502, code, "upstream unavailable", plain=True)
