"""A load's `env`. Any value may be a secret, so no message here quotes one."""

from pathlib import Path

from tollhouse.manifest.errors import quoted
from tollhouse.manifest.files import read_source
from tollhouse.proxy.config.settings import Section, Text
from tollhouse.wire.sizes import KIB

MAX_NAMES = 256
MAX_VALUE_BYTES = 64 * KIB  # Linux starts no program with a variable of 128 KiB


class FromFile(Section, frozen=True):
    """Read at each start, so the value is never copied into the state directory."""

    file: Text

    def read(self) -> str:
        return read_source(Path(self.file)).strip()


def about(name: str) -> str:
    # Someone used to `docker run -e` may have written the value into the name.
    return f"`env`: {quoted(name.partition('=')[0])}"


def value_problem(value: object) -> str | None:
    if not isinstance(value, str):
        return "must be a string, in quotes"
    if "\0" in value:  # the engine's own complaint would repeat the value
        return "cannot hold a NUL character"
    if len(value.encode(errors="replace")) > MAX_VALUE_BYTES:
        return f"is longer than {MAX_VALUE_BYTES} bytes"
    return None
