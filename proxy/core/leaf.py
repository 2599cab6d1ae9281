"""A leaf: the short-lived certificate, and its key, under which one host name is served."""

from dataclasses import dataclass, replace

from cryptography.hazmat.primitives.asymmetric import ec

from tollhouse.attestation.encoding import sha256, spki
from tollhouse.attestation.leaf import Workload


@dataclass(frozen=True, slots=True)
class IssuedLeaf:
    secret: int
    chain_pem: bytes
    profile: str
    workload: Workload | None


class Leaf:
    def __init__(self, issued: IssuedLeaf) -> None:
        self.issued = issued
        self.key = ec.derive_private_key(issued.secret, ec.SECP256R1())
        self.spki_hash = sha256(spki(self.key.public_key()))
        self.profile = issued.profile
        self.workload = issued.workload
        self.superseded = False  # whether new connections get another leaf

    def describes(self, workload: Workload) -> bool:
        """Whether a caller who verified this leaf knows the code and prices that it will meet."""
        mine = self.workload
        if mine is None or mine is workload:
            return mine is workload
        return replace(mine, extensions=()) == replace(workload, extensions=())
