"""A loaded app as the workers see it: immutable, and swapped whole by a load."""

from dataclasses import dataclass, field
from typing import Protocol

from tollhouse.attestation.leaf import Workload
from tollhouse.manifest.model import Configure, Manifest
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.exchange import Backend


class Target(Protocol):
    """Where an app runs. It is pickled and sent to each worker, which opens its own way there."""

    async def open(self, limits: Limits) -> Backend: ...


@dataclass(frozen=True, slots=True)
class App:
    name: str
    instance: str  # new for each start, so that calls to a replaced app can be told apart
    hostname: str | None  # None: no route leads to it
    app_id: str | None  # 32 lower-case hex digits
    owners: frozenset[str]
    image_digest: str  # "sha256:…"
    manifest: Manifest
    served_manifest: bytes  # the body of GET /__privasys/manifest; its hash is in the leaf
    workload: Workload  # what the leaf says
    configure: Configure | None  # the label's gate, or else the load's
    target: Target
    caller_key: bytes = field(repr=False)  # turns a subject into this app's name for them
    awaiting_config: bool = False
    frozen: str | None = None  # the reason
