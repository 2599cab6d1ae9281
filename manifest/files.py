"""Reads an author's files, up to a limit."""

import io
import json
import re
from pathlib import Path
from typing import Any

from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.fields import MAX_BYTES, parse_json
from tollhouse.manifest.label import decode_label, encode_label
from tollhouse.manifest.model import Manifest

MAX_FILE_BYTES = 8 * MAX_BYTES  # room for the indentation that a label leaves out

_OPENAPI_IN_YAML = re.compile(r"""^["']?(openapi|swagger)["']? *:""", re.MULTILINE)
_IS_OPENAPI = (
    "this is an OpenAPI description, which as a label would leave every route free; "
    "make a manifest from it with `tollhouse manifest import --openapi`"
)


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
    return decoded(read_bytes(path, MAX_FILE_BYTES), str(path))


def decoded(content: bytes, source: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise ManifestError(f"{source}: the file is not UTF-8; save it as UTF-8") from None


def manifest_for_label(document: object) -> Manifest:
    """What a manager would enforce if this were an image's label."""
    if (size := len(label := encode_label(document))) > MAX_BYTES:
        raise ManifestError(f"its label would be {size} bytes, and the limit is {MAX_BYTES}")
    return read_document(decode_label(label))


def read_manifest_file(path: Path) -> tuple[Any, Manifest]:
    """The file's JSON, and what it declares."""
    text = read_source(path)
    try:
        if _OPENAPI_IN_YAML.search(text) and not text.lstrip().startswith("{"):
            raise ManifestError(_IS_OPENAPI)
        document = parse_json(text)
        if _is_openapi(document):
            raise ManifestError(_IS_OPENAPI)
        return document, manifest_for_label(document)
    except json.JSONDecodeError as error:
        raise ManifestError(f"{path}:{error.lineno}:{error.colno}: not JSON: {error.msg}") from None
    except ManifestError as error:
        raise ManifestError(f"{path}: {error}") from None


def _is_openapi(document: object) -> bool:
    keys = document.keys() if isinstance(document, dict) else set()
    return bool(keys & {"openapi", "swagger"}) and "tools" not in keys
