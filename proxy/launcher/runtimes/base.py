"""What the launcher needs of a way to run apps.

A load has two steps, so that all that can be checked is checked while the old app still serves:
`prepare` fetches and measures, and `start` runs exactly what was measured. Every method raises
LoadError when it fails, may be cancelled, and keeps the event loop free.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tollhouse.manifest.model import Manifest
from tollhouse.proxy.config.loads import Load
from tollhouse.proxy.core.apps import Target
from tollhouse.proxy.launcher.environment import Variables

Progress = Callable[[int, int], None]  # bytes downloaded, bytes in all
Stream = Literal["stdout", "stderr"]


@dataclass(frozen=True, slots=True)
class Package:
    """Measured code and what it declares."""

    reference: str  # how status and the leaf name it
    digest: str  # "sha256:…"
    manifest: Manifest
    content: object = None  # whatever the runtime needs in order to start it
    served: Mapping[str, object] = field(default_factory=dict)  # more for /__privasys/manifest


@dataclass(frozen=True, slots=True)
class Launch:
    """One start of one package."""

    load: Load
    package: Package
    instance: str
    environment: Mapping[str, str]  # our own variables
    # Serves the app's own two routes at (our address), to (its address) alone; gives their URL.
    open_self_routes: Callable[[str, str], Awaitable[str]]
    variables: Variables = field(default_factory=Variables)  # the load's


class Instance(Protocol):
    """A started app. Its address stays its own, even after it has died, until `stop`."""

    target: Target

    async def responds(self, *, health: bool) -> bool:
        """Whether it accepts calls or, with `health`, passes the load's health check."""

    async def obstacle(self) -> str | None:
        """Why it last failed to respond, if that can be told. This may take a second."""

    async def ended(self) -> str | None:
        """How it ended, or None if it is not known to have."""

    async def pause(self, paused: bool) -> None:
        """Idempotent."""

    async def logs(self, stream: Stream, tail_bytes: int) -> bytes | None:
        """The end of its output, even after `stop`; None if it has none."""

    async def stop(self) -> None:
        """Ends it and frees all that it held. Idempotent."""


class Runtime(Protocol):
    def open(self) -> None:
        """Starts any work of its own, such as clearing up after a crash."""

    async def prepare(self, load: Load, progress: Progress) -> Package: ...

    async def start(self, launch: Launch) -> Instance:
        """Leaves nothing behind if it fails or is cancelled."""

    async def adopt(self, launch: Launch) -> Instance | None:
        """The instance that an earlier manager process started as `launch`, if it still runs."""

    async def close(self) -> None: ...
