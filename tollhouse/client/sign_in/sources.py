"""Token callbacks that renew their token shortly before it expires."""

import asyncio
import threading
import time
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from tollhouse.attestation.files import read_text
from tollhouse.client.messages import Origin
from tollhouse.client.sign_in.grants import Grant, Registration, SignInFailed
from tollhouse.client.sign_in.store import Store, Stored
from tollhouse.client.trust import File

if TYPE_CHECKING:
    from tollhouse.client.sign_in.oauth import Issuer

_RETRY_SECONDS = 2  # after a renewal that failed


class _Renewing(ABC):
    """Clients on any threads and event loops may share one."""

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._renewal: Future[Grant] | None = None
        self._next_try = 0.0

    async def __call__(self) -> str:
        grant = self._current()
        if grant is None or time.time() >= grant.renew_at:
            try:
                grant = await asyncio.wrap_future(self._shared_renewal())
            except SignInFailed as error:
                if grant is None or time.time() >= grant.expires_at:
                    raise SignInFailed(str(error)) from None
        return grant.access_token

    def _shared_renewal(self) -> Future[Grant]:
        with self._starting:
            if self._renewal is None or (
                self._renewal.done() and time.monotonic() > self._next_try
            ):
                self._renewal = Future()
                # A rotated refresh token must be stored even if the call is cancelled, or the
                # program is ending. So this cannot be cancelled, and the exit waits for it.
                self._renewal.set_running_or_notify_cancel()
                threading.Thread(target=self._run, args=(self._renewal,), daemon=False).start()
            return self._renewal

    def _run(self, renewal: Future[Grant]) -> None:
        try:
            renewal.set_result(self._renew())
        except BaseException as error:
            self._next_try = time.monotonic() + _RETRY_SECONDS
            renewal.set_exception(error)

    @abstractmethod
    def _current(self) -> Grant | None: ...

    @abstractmethod
    def _renew(self) -> Grant:
        """Blocks."""


class Login(_Renewing):
    """The token of `tollhouse login ISSUER`. With `origin`, only while the login is for that."""

    def __init__(self, issuer: str, origin: Origin | None = None) -> None:
        super().__init__()
        self._issuer = issuer
        self._origin = origin
        self._store = Store()
        self._seen = self._store.stamp(), self._ours(self._store.read())

    def _current(self) -> Grant:
        if (stamp := self._store.stamp()) != self._seen[0]:
            self._seen = stamp, self._ours(self._store.read())
        return self._seen[1].grant

    def _renew(self) -> Grant:
        with self._store.changing() as logins:
            login = self._ours(logins)
            if time.time() < login.grant.renew_at:  # another command has just renewed it
                return login.grant
            try:
                if not (token := login.grant.refresh_token):
                    raise SignInFailed("the issuer gave no refresh token")
                grant = _ask(login.registration, lambda issuer: issuer.by_refresh_token(token))
            except SignInFailed as error:
                again = f"if that lasts, run `tollhouse login {self._issuer}` again"
                raise SignInFailed(f"cannot renew the token: {error}; {again}") from None
            logins[self._issuer] = replace(login, grant=grant)
        return grant

    def _ours(self, logins: dict[str, Stored]) -> Stored:
        if (login := logins.get(self._issuer)) is None:
            raise SignInFailed(f"you are not logged in: run `tollhouse login {self._issuer}`")
        if self._origin and not login.is_for(self._origin):
            raise SignInFailed(f"your login at {self._issuer} is no longer for {self._origin}")
        return login


class ClientCredentials(_Renewing):
    """A service's own token. The file is read again for each, so its secret can be rotated."""

    def __init__(self, path: File) -> None:
        super().__init__()
        self._path = Path(path)
        self._registration = self._read()
        self._grant: Grant | None = None

    def _current(self) -> Grant | None:
        return self._grant

    def _renew(self) -> Grant:
        if self._path.is_file():  # a pipe, as from `<(command)`, can be read only once
            self._registration = self._read()
        self._grant = _ask(self._registration, lambda issuer: issuer.by_client_credentials())
        return self._grant

    def _read(self) -> Registration:
        try:
            document = tomllib.loads(read_text(self._path, SignInFailed))
            registration = msgspec.convert(document, Registration)
        except (ValueError, RecursionError) as error:
            raise SignInFailed(f"{self._path}: {str(error).replace('`$.', '`')}") from None
        if not registration.client_secret:
            raise SignInFailed(f"{self._path}: `client_secret` is missing")
        return registration


def _ask(registration: Registration, request: Callable[["Issuer"], Awaitable[Grant]]) -> Grant:
    from tollhouse.client.sign_in.oauth import reach  # slow to import, and seldom needed

    async def ask() -> Grant:
        async with reach(registration) as issuer:
            return await request(issuer)

    return asyncio.run(ask())
