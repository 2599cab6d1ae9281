"""Reads the manifest from an image's labels, the only source of its prices."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.fields import MAX_BYTES, MAX_DEPTH, parse_json
from tollhouse.manifest.model import Manifest

LABEL = "org.privasys.manifest"
STATIC_LABEL = "org.privasys.static-unsealed-prefixes"

_ADVICE = "`tollhouse manifest label FILE` prints a value that survives any shell"
_UNQUOTED_KEY = re.compile(r"\{\s*[\w$]")


def read_labels(
    labels: Mapping[str, str] | None, *, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH
) -> Manifest:
    """An image with no label is free. A label that cannot be enforced raises ManifestError."""
    labels = labels or {}
    prefixes = filter(None, map(str.strip, labels.get(STATIC_LABEL, "").split(",")))
    try:
        document = decode_label(labels[LABEL], max_bytes, max_depth) if LABEL in labels else {}
        return read_document(document, prefixes)
    except ManifestError as error:
        raise ManifestError(f"label {LABEL}: {error}") from None


def encode_label(document: object) -> str:
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    return base64.b64encode(text.encode()).decode()


def decode_label(value: str, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH) -> Any:
    """The JSON in a label, which holds it as it is or in base64."""
    if len(value.encode(errors="surrogatepass")) > max_bytes:
        raise ManifestError(f"it is longer than {max_bytes} bytes")
    text = value.removeprefix("\ufeff").strip()
    if not text:
        raise ManifestError("it is empty; was a build argument left unset?")
    if not text.startswith(("{", "[")):
        try:
            # The `base64` command wraps its lines.
            text = base64.b64decode("".join(text.split()), validate=True).decode("utf-8-sig")
        except ValueError:
            raise ManifestError(f"it is neither JSON nor base64 of JSON; {_ADVICE}") from None
    try:
        return parse_json(text, max_depth)
    except json.JSONDecodeError as error:
        if '"' not in text and _UNQUOTED_KEY.match(text):
            raise ManifestError(f"it is JSON with its quotes stripped; {_ADVICE}") from None
        raise ManifestError(f"it is not valid JSON: {error}") from None
