"""What an API key looks like, and the hash and the id by which ledger and manager know it."""

import hashlib
import re
import secrets

PREFIX = "thk_"
MUCH_OF_A_SECRET = re.compile(rb"thk_[0-9a-f]{32}")  # as one that was mistyped still has
ID_PATTERN = r"^key_[0-9a-f]{16}\Z"


def new_secret() -> str:
    return PREFIX + secrets.token_hex(32)


def hash_of(secret: bytes) -> str:
    """The secret is random and long, so a quick hash is enough."""
    return hashlib.sha256(secret).hexdigest()


def id_of(key_hash: str) -> str:
    """The public name of a key, as fees and statements give it."""
    return f"key_{key_hash[:16]}"
