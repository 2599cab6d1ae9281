"""What goes wrong with a declaration, and how we quote the author's text when we say so."""

import json

QUOTED_CHARACTERS = 80


class ManifestError(Exception):
    """An app's declaration cannot be enforced as written. The message names the tool and field."""


def quoted(value: object) -> str:
    """`value` as short JSON, which is safe in a terminal or a log."""
    text = json.dumps(value, default=repr)
    return text if len(text) <= QUOTED_CHARACTERS else text[:QUOTED_CHARACTERS] + "..."


def member_path(parent: str, key: str) -> str:
    name = quoted(key).strip('"')
    return f"{parent}.{name}" if parent else name
