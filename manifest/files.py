"""Reads an author's files, up to a limit."""

import io
import json
from pathlib import Path
from typing import Any

from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.fields import MAX_BYTES, parse_json
from tollhouse.manifest.label import encode_label
from tollhouse.manifest.model import Manifest

MAX_FILE_BYTES = 8 * MAX_BYTES  # room for the indentation that a label leaves out


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > limit:
        raise ManifestError(f"{path} is longer than {limit} bytes")
    return content


def read_source(path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, MAX_FILE_BYTES)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise ManifestError(f"{path}: the file is not UTF-8; save it as UTF-8") from None


def read_manifest_file(path: Path) -> tuple[Any, Manifest]:
    """The file's JSON, and what a manager would enforce if that were an image's label."""
    text = read_source(path)
    try:
        document = parse_json(text)
        if (size := len(encode_label(document))) > MAX_BYTES:
            raise ManifestError(f"its label would be {size} bytes, and the limit is {MAX_BYTES}")
        return document, read_document(document)
    except json.JSONDecodeError as error:
        raise ManifestError(f"{path}:{error.lineno}:{error.colno}: not JSON: {error.msg}") from None
    except ManifestError as error:
        raise ManifestError(f"{path}: {error}") from None
