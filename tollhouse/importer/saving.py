"""Writes the author's manifest so that no failure can lose it."""

import json
import os
import secrets
import shutil
from pathlib import Path

from tollhouse.manifest.errors import ManifestError


def as_text(document: object) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def save(path: Path, document: object) -> None:
    """A link stays a link, and the file keeps its mode."""
    real = Path(os.path.realpath(path))
    new = real.with_name(f".manifest-{secrets.token_hex(4)}.tmp")
    try:
        try:
            with new.open("xb") as file:
                file.write(as_text(document).encode())
                file.flush()
                os.fsync(file.fileno())
            if real.exists():
                shutil.copymode(real, new)
            new.replace(real)
        finally:
            new.unlink(missing_ok=True)
    except OSError as error:
        raise ManifestError(f"cannot write {path}: {error.strerror}") from None
