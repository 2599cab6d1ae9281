"""The headers that repeat parts of a message under 2026-07-28, for whatever routes by them."""

import base64
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw

from tollhouse.wire.headers import is_well_formed

_PLAIN = re.compile(rb"(?! |=\?base64\?.*\?=\Z)[ -~]*(?<! )")
_DECIMAL = re.compile(rb"-?[0-9]{1,400}(\.[0-9]{1,400})?")
_MEMBERS = msgspec.json.Decoder(dict[str, Raw])


def spelt(value: bytes) -> bytes:
    """As a header can carry it."""
    return value if _PLAIN.fullmatch(value) else _wrapped(value)


def says(header: bytes | None, value: bytes) -> bool:
    return header == spelt(value) or header == _wrapped(value)


def _wrapped(value: bytes) -> bytes:
    return b"=?base64?%b?=" % base64.b64encode(value)


@dataclass(frozen=True, slots=True)
class Mirror:
    """An argument whose schema has `x-mcp-header`."""

    header: bytes
    path: tuple[str, ...]
    is_integer: bool

    def agrees(self, header: bytes | None, value: bytes | None) -> bool:
        if header is None or value is None:
            return header == value
        if self.is_integer and _DECIMAL.fullmatch(header) and _DECIMAL.fullmatch(value):
            return Decimal(header.decode()) == Decimal(value.decode())
        return says(header, value)


def mirrors_in(schema: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[Mirror]:
    """The protocol counts only those that a chain of `properties` leads to."""
    properties = schema.get("properties")
    for name, inner in properties.items() if isinstance(properties, dict) else ():
        if isinstance(inner, dict):
            token, kind = inner.get("x-mcp-header"), inner.get("type")
            if isinstance(token, str) and is_well_formed(token.encode(), b""):
                yield Mirror(b"Mcp-Param-" + token.encode(), (*path, name), kind == "integer")
            yield from mirrors_in(inner, (*path, name))


def mirrored(mirrors: tuple[Mirror, ...], arguments: bytes) -> list[tuple[Mirror, bytes | None]]:
    """Each with its argument's text, if that is a string, a number or a boolean."""
    objects: dict[tuple[str, ...], dict[str, Raw]] = {(): _MEMBERS.decode(arguments)}

    def written_at(path: tuple[str, ...]) -> bytes:
        if (parent := path[:-1]) not in objects:
            text = written_at(parent)
            objects[parent] = _MEMBERS.decode(text) if text.startswith(b"{") else {}
        return bytes(objects[parent].get(path[-1], b"null"))

    return [(mirror, _text(written_at(mirror.path))) for mirror in mirrors]


def _text(written: bytes) -> bytes | None:
    if written.startswith(b'"'):
        return msgspec.json.decode(written, type=str).encode()
    return None if written.startswith((b"null", b"{", b"[")) else written
