"""Answers and receipts as a worker hands them in and the store keeps them. Part of its format.

A pack is stored and evicted whole. Its names are a JSON list, in base64, and its contents a
MessagePack list in the same order.
"""

import base64

import msgspec

from tollhouse.proxy.core.messages import Pack
from tollhouse.wire.sizes import KIB

_MOST_BYTES, _MOST_NAMES = 128 * KIB, 256  # since all is read to fetch one
_PACKS_IN_A_STORE = 1024  # at least, so that evicting one takes little
_NAMES, _CONTENTS = msgspec.json.Decoder(list[str]), msgspec.msgpack.Decoder(list[memoryview])
_BYTES_IN_JSON, _BYTES = msgspec.json.Decoder(list[bytes]), msgspec.msgpack.Decoder(list[bytes])


class Packer:
    def __init__(self, stored_bytes: int) -> None:
        self._most_bytes = min(_MOST_BYTES, stored_bytes // _PACKS_IN_A_STORE)
        self._waiting: dict[tuple[str, str], dict[bytes, bytes]] = {}

    def add(self, app: str, payer: str, name: bytes, content: bytes) -> None:
        self._waiting.setdefault((app, payer), {})[name] = content

    def take(self) -> list[Pack]:
        packs = []
        for (app, payer), waiting in self._waiting.items():
            some: dict[bytes, bytes] = {}
            size = 0
            for name, content in waiting.items():
                size += len(content)
                if some and (size > self._most_bytes or len(some) == _MOST_NAMES):
                    packs.append(pack_of(app, payer, some))
                    some, size = {}, len(content)
                some[name] = content
            packs.append(pack_of(app, payer, some))
        self._waiting.clear()
        return packs


def pack_of(app: str, payer: str, contents: dict[bytes, bytes]) -> Pack:
    names = msgspec.json.encode(list(contents)).decode()
    return Pack(app, payer, names, msgspec.msgpack.encode(list(contents.values())))


def near_its_call(name: bytes, call_id: str) -> bytes:
    """For a name that is a hash. Ids begin with their time, and so these lie together."""
    return call_id[:8].encode(errors="replace") + name


def as_listed(name: bytes) -> str:
    return base64.b64encode(name).decode()


def names_in(names: str) -> list[str]:
    return _NAMES.decode(names)


def unpacked(pack: Pack) -> list[tuple[str, bytes, bytes]]:
    """Each name as it is listed and as it was given, with its content."""
    given, contents = _BYTES_IN_JSON.decode(pack.names), _BYTES.decode(pack.contents)
    return list(zip(names_in(pack.names), given, contents, strict=True))


def content_of(name: str, names: str, contents: bytes) -> bytes:
    return bytes(_CONTENTS.decode(contents)[names_in(names).index(name)])
