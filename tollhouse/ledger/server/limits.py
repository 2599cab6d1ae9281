"""What one caller, or all together, may take of the server."""

from dataclasses import dataclass

from tollhouse.wire.sizes import KIB


@dataclass(frozen=True, slots=True)
class Limits:
    connections: int = 800  # a process usually gets 1,024 files, and the database needs some
    requests_per_caller: int = 16  # a browser makes six at once
    body_bytes: int = 64 * KIB
    # Longer than a load balancer keeps a connection for reuse, which is commonly 60 s.
    idle_seconds: float = 75
    # For a request's body, for its work, and for its answer or each part of a download.
    request_seconds: float = 30
    shutdown_seconds: float = 10
