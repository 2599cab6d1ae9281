"""Writes the body of a form: URL-encoded, or multipart if it has a file (RFC 7578)."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote, urlencode

_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+( *; *[\w-]+=[\w.+-]+)*", re.ASCII)
_UNSAFE_IN_QUOTES = re.compile(r'["\\\x00-\x1f\x7f]')


class Upload(NamedTuple):
    field: str
    filename: str
    content: bytes
    media_type: str | None = None


def url_encoded(pairs: Sequence[tuple[str, str]]) -> str:
    return urlencode(pairs, quote_via=quote)


def form_body(fields: Sequence[tuple[str, str]], uploads: Iterable[Upload]) -> tuple[bytes, str]:
    """The body and its Content-Type. Raises ValueError."""
    files = list(map(_file_part, uploads))
    if not files:
        return url_encoded(fields).encode(), "application/x-www-form-urlencoded"
    parts = [(_head(name) + b"\r\n\r\n", text.encode()) for name, text in fields] + files
    # A retry under one key must be the same bytes, and no part can hold its own hash.
    digest = hashlib.sha256()
    for head, content in parts:
        digest.update(head)
        digest.update(content)
    boundary = digest.hexdigest()[:40]
    mark = f"--{boundary}".encode()
    pieces = [piece for part in parts for piece in (mark, b"\r\n", *part, b"\r\n")]
    return b"".join([*pieces, mark, b"--\r\n"]), f"multipart/form-data; boundary={boundary}"


def _file_part(upload: Upload) -> tuple[bytes, bytes]:
    media_type = upload.media_type or "application/octet-stream"
    if not _MEDIA_TYPE.fullmatch(media_type):
        raise ValueError(f'a file\'s type must look like "audio/wav", not {media_type[:80]!r}')
    rest = f'; filename="{_escaped(upload.filename)}"\r\nContent-Type: {media_type}\r\n\r\n'
    return _head(upload.field) + rest.encode(errors="replace"), upload.content


def _head(name: str) -> bytes:
    return f'Content-Disposition: form-data; name="{_escaped(name)}"'.encode()


def _escaped(text: str) -> str:
    return _UNSAFE_IN_QUOTES.sub(lambda found: quote(found[0]), text)
