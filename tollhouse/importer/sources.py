"""Gets a description from a file or a server, up to a limit."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from tollhouse.importer.yaml_values import parse_yaml
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.fields import parse_json
from tollhouse.manifest.files import decoded, read_bytes
from tollhouse.wire.sizes import MIB

MAX_BYTES = 32 * MIB  # GitHub's description, among the largest, is under half of that
MAX_DEPTH = 128
SECONDS = 60


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def read_description(source: str) -> Any:
    """JSON or YAML. Raises ManifestError."""
    content = asyncio.run(_get(source)) if is_url(source) else read_bytes(Path(source), MAX_BYTES)
    text = decoded(content, source)
    try:
        if text.lstrip().startswith("<"):
            raise ManifestError("this is a web page; give the description, such as /openapi.json")
        parse = parse_json if text.lstrip().startswith("{") else parse_yaml
        return parse(text, MAX_DEPTH)
    except json.JSONDecodeError as error:
        raise ManifestError(
            f"{source}:{error.lineno}:{error.colno}: not JSON: {error.msg}"
        ) from None
    except ManifestError as error:
        raise ManifestError(f"{source}: {error}") from None


@asynccontextmanager
async def session_with(url: str) -> AsyncIterator[aiohttp.ClientSession]:
    """Whatever goes wrong on the way becomes a ManifestError."""
    try:
        async with asyncio.timeout(SECONDS), aiohttp.ClientSession() as session:
            yield session
    except TimeoutError:
        raise ManifestError(f"{url} gave no whole answer in {SECONDS} seconds") from None
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError, UnicodeError):
        raise ManifestError(f'{url} is not a URL such as "http://localhost:8000/x"') from None
    except aiohttp.ClientError as error:
        raise ManifestError(f"cannot read {url}: {error}") from None


async def pieces_of(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    async for piece in answer.content.iter_any():
        if (size := size + len(piece)) > MAX_BYTES:
            raise ManifestError(f"{answer.url} answered with more than {MAX_BYTES} bytes")
        yield piece


async def _get(url: str) -> bytes:
    async with session_with(url) as session, session.get(url) as answer:
        if answer.status != 200:
            raise ManifestError(f"{url} answered {answer.status}")
        return b"".join([piece async for piece in pieces_of(answer)])
