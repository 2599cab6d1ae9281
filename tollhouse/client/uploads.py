"""The `files=` of a call."""

import mimetypes
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from tollhouse.client.errors import BadRequest
from tollhouse.wire.forms import Upload

Content = bytes | os.PathLike[str] | IO[bytes]
OneFile = Content | tuple[str, Content] | tuple[str, Content, str]
Files = Mapping[str, OneFile | list[OneFile]]


def read_uploads(files: Files | None) -> list[Upload]:
    return [
        _upload(field, each)
        for field, given in (files or {}).items()
        for each in (given if isinstance(given, list) else [given])
    ]


def _upload(field: str, given: OneFile) -> Upload:
    name: object = None
    media_type: object = None
    if not isinstance(given, tuple):
        source = given
        name = os.fspath(source) if isinstance(source, os.PathLike) else getattr(source, "name", "")
        name = os.path.basename(name) if name and isinstance(name, str) else field
    elif len(given) in (2, 3):
        name, source, media_type = given[0], given[1], given[2] if len(given) == 3 else None
    if not (isinstance(name, str) and isinstance(media_type, str | None)):
        raise BadRequest(f"the file {field!r} must be (name, content) or (name, content, type)")
    return Upload(field, name, _read(field, source), media_type or mimetypes.guess_type(name)[0])


def _read(field: str, source: object) -> bytes:
    try:
        if isinstance(source, os.PathLike):
            source = Path(source).read_bytes()
        elif hasattr(source, "read"):
            source = source.read()
    except (OSError, ValueError) as error:
        raise BadRequest(f"the file {field!r} cannot be read: {error}") from None
    if not isinstance(
        source, bytes | bytearray | memoryview
    ):  # text might be a name or the content
        raise BadRequest(f"the file {field!r} must be bytes, a Path or a file opened as binary")
    return bytes(source)
