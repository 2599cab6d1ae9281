"""Somebody else's text, for a terminal or a spreadsheet that must not obey any of it."""


def printable(text: str, keep: str = "") -> str:
    """Control characters, and others that do not show, become escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
