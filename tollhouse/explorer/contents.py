"""What a person would want out of a JSON answer: a chat's words, and pictures and sounds."""

import base64
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from tollhouse.manifest.pointers import steps
from tollhouse.wire.sizes import MIB
from tollhouse.wire.strict_json import read_outline

Media = tuple[str, bytes | bytearray]  # its type, and itself

# Those that hold no script. So SVG is not among them.
PLAYABLE = re.compile(r"image/(png|jpeg|gif|webp|avif)|audio/[a-z0-9.+-]{1,40}")
_PARSED_BYTES = 32 * MIB
_DATA_URL = re.compile(r"data:([^;,]{1,60});base64,")
_BY_FIRST_BYTES = {"iVBORw0KGgo": "image/png", "/9j/": "image/jpeg", "UklGR": "image/webp"}
_WORDS_AT = [
    steps(pointer)
    for pointer in (
        "/choices/0/delta/content",  # OpenAI's chat, as a stream and whole, and its completions
        "/choices/0/message/content",
        "/choices/0/text",
        "/delta/text",  # Anthropic's stream
    )
]


def decoded(text: bytes | bytearray) -> Any:
    """None if it is not JSON, or would be costly to read."""
    try:
        return read_outline(bytes(text)) if len(text) <= _PARSED_BYTES else None
    except ValueError:
        return None


def words_in(document: Any) -> str:
    """Of a whole answer, or of one event of a stream."""
    for path in _WORDS_AT:
        if words := _text_at(document, *path):
            return words
    if _at(document, "type") == "response.output_text.delta":  # OpenAI's responses
        return _text_at(document, "delta")
    if _at(document, "message", "role") == "assistant":  # Ollama
        return _text_at(document, "message", "content")
    blocks = _at(document, "content")  # MCP, and Anthropic's whole answer
    texts = [_text_at(block, "text") for block in blocks] if isinstance(blocks, list) else []
    return "\n".join(filter(None, texts))


def media_in(document: Any) -> Iterator[Media]:
    """MCP's content blocks, OpenAI's `b64_json`, and data URLs, wherever they stand."""
    waiting = [document]
    while waiting:
        value, media_type, text = waiting.pop(), "", ""
        if isinstance(value, list):
            waiting += reversed(value)
        elif isinstance(value, str) and (found := _DATA_URL.match(value)):
            media_type, text = found[1], value[found.end() :]
        elif isinstance(value, dict):
            waiting += reversed(value.values())
            if text := _text_at(value, "b64_json"):
                kinds = (kind for start, kind in _BY_FIRST_BYTES.items() if text.startswith(start))
                media_type = next(kinds, "")
            else:
                media_type, text = _text_at(value, "mimeType"), _text_at(value, "data")
        if text and PLAYABLE.fullmatch(media_type):
            with contextlib.suppress(ValueError):
                yield media_type, base64.b64decode(text)


def _at(value: Any, *path: str) -> Any:
    for step in path:
        if isinstance(value, list):
            value = value[0] if value and step == "0" else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _text_at(value: Any, *path: str) -> str:
    return found if isinstance(found := _at(value, *path), str) else ""
