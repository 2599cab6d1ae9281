"""The file in which `tollhouse login` keeps its tokens."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec

from tollhouse.attestation.files import read_text
from tollhouse.client.messages import Origin
from tollhouse.client.sign_in.grants import Grant, Registration, SignInFailed
from tollhouse.client.state import state_folder
from tollhouse.wire.files import write_durably

VERSION = 1


class Stored(msgspec.Struct, frozen=True):
    registration: Registration
    hosts: tuple[str, ...]  # that get the token unasked: "tool.example:8443", "*.example"
    grant: Grant

    def is_for(self, origin: Origin) -> bool:
        """As in a certificate, `*` stands for one label."""
        host = str(origin)
        return host in self.hosts or f"*.{host.partition('.')[2]}" in self.hosts


class _Versioned(msgspec.Struct):
    version: int


class _File(_Versioned):
    logins: list[Stored]


class Store:
    def __init__(self) -> None:
        self.path = state_folder() / "logins.json"

    def read(self) -> dict[str, Stored]:
        """By issuer. The file is only ever replaced whole, so this needs no lock."""
        if self.stamp() is None:
            return {}
        text = read_text(self.path, SignInFailed)
        try:
            if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
                raise SignInFailed(
                    f"{self.path}: its version is {version}; this program reads {VERSION}"
                )
            logins = msgspec.json.decode(text, type=_File).logins
        except (ValueError, RecursionError) as error:
            raise SignInFailed(f"{self.path}: {error}; delete it, and log in again") from None
        return {login.registration.issuer: login for login in logins}

    def stamp(self) -> tuple[int, int] | None:
        """Differs once the file has changed. None if there is none that we can see."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    @contextmanager
    def changing(self) -> Iterator[dict[str, Stored]]:
        """One at a time: an issuer that sees a refresh token twice takes it for stolen."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            private = partial(os.open, mode=0o600)  # or another user could hold it
            with open(self.path.with_suffix(".lock"), "a", opener=private) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                logins = self.read()
                before = dict(logins)
                yield logins
                if logins != before:
                    document = _File(VERSION, list(logins.values()))
                    write_durably(self.path, msgspec.json.encode(document))
        except OSError as error:
            raise SignInFailed(
                f"cannot write {self.path}: {error.strerror}; "
                "set XDG_STATE_HOME to a folder that can be written"
            ) from None
