"""What an import has found, before it meets the author's own manifest."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

RULES = "x-privasys"

Json = dict[str, Any]


@dataclass(slots=True)
class Draft:
    rules: Json  # those of the whole app
    tools: list[Json] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_out: list[tuple[str, str]] = field(default_factory=list)  # operations, by method and path


def unused(name: str, taken: Container[str], longest: int = 64) -> str:
    """`name`, with a number if another has it."""
    candidate, count = name[:longest], 1
    while candidate in taken:
        count += 1
        candidate = f"{name[: longest - 6]}_{count}"
    return candidate
