"""The client for an app behind a gateway that terminates TLS. It trusts one pinned key."""

import ssl
from typing import Unpack

from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.attestation.sealed.channel import key_at
from tollhouse.client.attestation import Attestation
from tollhouse.client.base import BaseClient
from tollhouse.client.errors import BadRequest
from tollhouse.client.messages import bare_origin
from tollhouse.client.options import SealedSettings, check_names, client_timeout, max_connections
from tollhouse.client.trust import File


class AsyncSealedClient(BaseClient):
    """AsyncClient's calls, in a sealed session. `session_key` is from `tollhouse attest`."""

    def __init__(self, url: str, session_key: str, **settings: Unpack[SealedSettings]) -> None:
        # These bring aiohttp, which would add half to every other client's imports.
        from tollhouse.client.gateway import Gateway
        from tollhouse.client.sealed_transport import SealedTransport

        check_names(settings, SealedSettings.__optional_keys__)
        origin = bare_origin(url)
        self._pin = _read_pin(session_key)
        tls, voucher = _gateway_tls(settings.get("ca")), settings.get("voucher")
        gateway = Gateway(origin, tls, max_connections(settings), self._pin, voucher)
        transport = SealedTransport(origin, gateway, client_timeout(settings))
        super().__init__(origin, transport, settings)

    async def attest(self) -> Attestation:
        raise BadRequest("a sealed session shows no evidence: attest the app with a Client")

    async def session_key(self) -> str:
        return b64u(self._pin)


def _read_pin(session_key: str) -> bytes:
    try:
        pin = from_b64u(session_key.strip())
        key_at(pin)
    except ValueError:
        raise BadRequest("session_key must be the value that `tollhouse attest` shows") from None
    return pin


def _gateway_tls(ca: File | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        why = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise BadRequest(f"{ca}: {why}") from None
