"""Reads the files that a user supplies. Each `fault` is the error to raise; it names the file."""

from pathlib import Path

from tollhouse.attestation.errors import TollhouseError

MOST_BYTES = 1024 * 1024  # policies, CAs, tokens, quotes and collateral take a few KiB


def read_bytes(path: Path, fault: type[TollhouseError], most_bytes: int = MOST_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise fault(f"{path}: {error.strerror}") from error
    if len(data) > most_bytes:
        raise fault(f"{path}: the file is larger than {most_bytes} bytes")
    return data


def read_text(path: Path, fault: type[TollhouseError], most_bytes: int = MOST_BYTES) -> str:
    try:
        return read_bytes(path, fault, most_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise fault(f"{path}: the file is not UTF-8; save it as UTF-8") from error
