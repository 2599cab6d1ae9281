"""The client that attests each of its connections."""

from typing import Unpack

from tollhouse.attestation.sealed.session_key import SESSION_KEY_PATH, read_session_key
from tollhouse.client.attestation import Attestation
from tollhouse.client.attesting import Attester
from tollhouse.client.base import BaseClient
from tollhouse.client.messages import Origin, bare_origin
from tollhouse.client.options import Settings, check_names, max_connections
from tollhouse.client.pool import Pool
from tollhouse.client.trust import collateral_source, read_trust
from tollhouse.wire.sizes import KIB


class AsyncClient(BaseClient):
    """Calls one app, or one manager's management API, over attested connections only."""

    def __init__(self, url: str, **settings: Unpack[Settings]) -> None:
        check_names(settings, Settings.__optional_keys__)
        origin, address = bare_origin(url), settings.get("connect_to")
        trust = read_trust(
            settings.get("policy"), settings.get("ca"), settings.get("allow_simulated", False)
        )
        self._pool = Pool(
            origin,
            Origin(*address) if address else origin,
            Attester(origin, trust, collateral_source(settings.get("collateral", ()))),
            max_connections(settings),
            settings.get("reattest_seconds", 300),
        )
        super().__init__(origin, self._pool, settings)
        self.has_token = settings.get("token") is not None

    async def attest(self) -> Attestation:
        connection = await self._pool.acquire()
        connection.release()
        return connection.attestation

    async def session_key(self) -> str | None:
        response = await self.request("GET", SESSION_KEY_PATH, max_bytes=64 * KIB)
        if not (response.ok and response.attestation):
            return None
        return read_session_key(response.body, response.attestation.leaf)
