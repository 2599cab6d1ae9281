"""JSON Pointers (RFC 6901), by which a manifest names a place in a request or an answer."""

import re

POINTER = 'a JSON Pointer of up to 8 steps and 256 characters, such as "/usage/prompt_tokens"'

# No key may need an escape, since msgspec could not decode to it.
_POINTER = re.compile(r'(/([^/~"\\\x00-\x1f]|~[01])*){1,8}')


def is_pointer(text: object) -> bool:
    return isinstance(text, str) and len(text) <= 256 and _POINTER.fullmatch(text) is not None


def steps(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]
