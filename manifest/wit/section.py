"""The `package-docs` section, which carries a component's annotations inside its measured bytes."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.fields import MAX_BYTES, Fields, parse_json
from tollhouse.manifest.files import read_bytes

_COMPONENT_HEADER = b"\0asm\x0d\0\x01\0"
_NAME = b"package-docs"
MAX_SECTIONS = 100_000
MAX_COMPONENT_BYTES = 64 * 1024 * 1024


def read_component(path: Path) -> bytes:
    return read_bytes(path, MAX_COMPONENT_BYTES)


def read_docs(component: bytes) -> dict[str, str]:
    """Empty if the component has no such section."""
    found = [content for _, content in _sections(component) if content is not None]
    if not found:
        return {}
    try:
        if len(found) > 1:
            raise ManifestError("there are two, and we cannot tell which is meant")
        if len(found[0]) > MAX_BYTES:
            raise ManifestError(f"it is longer than {MAX_BYTES} bytes")
        docs = Fields(parse_json(str(found[0], "utf-8")))
        return {key: docs.text(key) for key in docs.members}
    except (ManifestError, ValueError) as error:
        raise ManifestError(f"the component's package-docs section: {error}") from None


def with_docs(component: bytes, docs: Mapping[str, str]) -> bytes:
    """The component with these annotations in place of any that it had."""
    text = json.dumps(docs, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    content = _leb128(len(_NAME)) + _NAME + text.encode()
    kept = [section for section, old in _sections(component) if old is None]
    return b"".join([_COMPONENT_HEADER, *kept, b"\0", _leb128(len(content)), content])


def _sections(component: bytes) -> Iterator[tuple[memoryview, memoryview | None]]:
    """Each top-level section, and its content if it is ours."""
    if not component.startswith(_COMPONENT_HEADER):
        if component.startswith(b"\0asm\x01"):
            raise ManifestError("this is a core module; `wasm-tools component new` wraps one")
        raise ManifestError("this is not a WebAssembly component")
    rest = memoryview(component)[len(_COMPONENT_HEADER) :]
    for _ in range(MAX_SECTIONS):
        if not rest:
            return
        content, after = _sized(rest[1:])
        name, payload = _sized(content) if rest[0] == 0 else (None, None)
        yield rest[: len(rest) - len(after)], payload if name == memoryview(_NAME) else None
        rest = after
    raise ManifestError(f"the component has more than {MAX_SECTIONS} sections")


def _sized(data: memoryview) -> tuple[memoryview, memoryview]:
    """Splits off the bytes that a leading LEB128 length counts."""
    size = 0
    for index, byte in enumerate(data[:5]):
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            end = index + 1 + size
            if end <= len(data):
                return data[index + 1 : end], data[end:]
            break
    raise ManifestError("the component is cut short or damaged")


def _leb128(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _leb128(number >> 7)
