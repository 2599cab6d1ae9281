"""Asks a vendor's or a cloud's service for one small document. It blocks."""

import http.client
import ssl
import time
import urllib.error
import urllib.request
from email.message import Message
from urllib.parse import urlsplit

from tollhouse.attestation.errors import CollateralError
from tollhouse.attestation.files import MOST_BYTES

FETCH_SECONDS = 5
THROTTLED_SECONDS = 10  # for which AMD answers 429 to a question that it has just answered
PATIENCE_SECONDS = 20

_VENDORS = (".intel.com", ".amd.com")


class NotFound(CollateralError):
    pass


class _Throttled(CollateralError):
    def __init__(self, message: str, retry_after: str) -> None:
        super().__init__(message)
        self.pause = max(1, int(retry_after[:9])) if retry_after.isdecimal() else THROTTLED_SECONDS


def fetch(
    request: urllib.request.Request, handler: urllib.request.BaseHandler
) -> tuple[bytes, Message]:
    url = request.full_url
    try:
        with urllib.request.build_opener(handler).open(request, timeout=FETCH_SECONDS) as answer:
            body: bytes = answer.read(MOST_BYTES + 1)
    except urllib.error.HTTPError as error:
        error.close()
        message = f"{url} answered {error.code}"
        if error.code == 429:
            raise _Throttled(message, error.headers.get("Retry-After", "")) from error
        raise (NotFound if error.code == 404 else CollateralError)(message) from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise CollateralError(f"{url}: {getattr(error, 'reason', error)}") from error
    if len(body) > MOST_BYTES:
        raise CollateralError(f"{url} answered with more than {MOST_BYTES} bytes")
    return body, answer.headers


def get_collateral(url: str) -> tuple[bytes, Message]:
    """Waits out a 429."""
    try:
        request = urllib.request.Request(url)
        handler = urllib.request.HTTPSHandler(context=tls_context(url))
    except ValueError as error:
        raise CollateralError(f"{url}: {error}") from error
    waited = 0
    while True:
        try:
            return fetch(request, handler)
        except _Throttled as throttled:
            waited += throttled.pause
            if waited > PATIENCE_SECONDS:
                raise
            time.sleep(throttled.pause)


def tls_context(url: str) -> ssl.SSLContext:
    """A PCCS signs its own certificate, and only relays what the vendor has signed."""
    if (urlsplit(url).hostname or "").endswith(_VENDORS):
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
