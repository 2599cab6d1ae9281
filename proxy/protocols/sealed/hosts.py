"""Each app's session key. It is derived from what the leaf says, and so changes with that."""

from dataclasses import dataclass, replace

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from tollhouse.attestation.encoding import sha256
from tollhouse.attestation.leaf import Workload
from tollhouse.attestation.sealed.channel import point_of
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.hub import Sessions


class _Measured(msgspec.Struct):
    sealed_billing: str


@dataclass(frozen=True, slots=True)
class Host:
    workload: Workload
    terms: bytes
    key: ec.EllipticCurvePrivateKey
    point: bytes
    trusts_gateway: bool


class Hosts:
    def __init__(self, table: Sessions) -> None:
        self._table = table
        self._by_app: dict[str, Host] = {}

    async def of(self, app: App) -> Host:
        host = self._by_app.get(app.name)
        if host is None or host.workload is not app.workload:
            # An app may change its extensions while it runs, and they say nothing of its prices.
            terms = sha256(msgspec.msgpack.encode(replace(app.workload, extensions=())))
            curve, secret = ec.SECP256R1(), int.from_bytes(await self._table.secret_for(terms))
            key = ec.derive_private_key(secret % (curve.group_order - 1) + 1, curve)
            # Read from the attested bytes, so that what is enforced is what callers were shown.
            billing = msgspec.json.decode(app.served_manifest, type=_Measured).sealed_billing
            point = point_of(key.public_key())
            host = Host(app.workload, terms, key, point, billing == "compat")
            self._by_app[app.name] = host
        return host
