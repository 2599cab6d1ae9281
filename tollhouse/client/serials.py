"""Remembers the newest release of a publisher that this user has seen, across runs."""

import os

from tollhouse.attestation.policy import PolicyError
from tollhouse.client.state import state_folder


class Serials:
    """An empty file is named for each serial, so processes need no lock and lose no update."""

    def __init__(self, publisher: str) -> None:
        self._folder = state_folder() / "releases-v1" / publisher.lower()

    def newest(self) -> int:
        try:
            return max(self._seen(), default=0)
        except FileNotFoundError:
            return 0
        except OSError as error:
            raise self._unusable(error) from error

    def note(self, serial: int) -> None:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._folder / str(serial)).touch()
            for older in sorted(self._seen())[:-1]:
                (self._folder / str(older)).unlink(missing_ok=True)
        except OSError as error:
            raise self._unusable(error) from error

    def _seen(self) -> list[int]:
        return [int(name) for name in os.listdir(self._folder) if name.isdecimal()]

    def _unusable(self, error: OSError) -> PolicyError:
        return PolicyError(
            f"cannot remember the publisher's releases in {self._folder}: {error.strerror}; "
            "set XDG_STATE_HOME to a folder that can be written"
        )
