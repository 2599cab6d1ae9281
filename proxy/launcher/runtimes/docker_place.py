"""Where the manager itself runs: on the engine's host, or in one of its containers."""

import re
from dataclasses import dataclass
from pathlib import Path

from docker import APIClient

from tollhouse.proxy.config.loads import LoadError
from tollhouse.proxy.launcher.runtimes.docker_engine import if_present

# The engine mounts this file into every container, from a folder named by the container's id.
_OWN_CONTAINER = re.compile(rb"/([0-9a-f]{64})/hostname /etc/hostname ")


@dataclass(frozen=True, slots=True)
class Place:
    container: str | None = None
    image: str | None = None
    joins: bool = False  # whether we have a network namespace of our own, and must join the app's
    mounts: tuple[tuple[Path, Path], ...] = ()  # (ours, the host's)

    def on_host(self, path: Path) -> Path:
        """What the engine calls a path of ours."""
        if self.container is None:
            return path
        for ours, hosts in sorted(self.mounts, reverse=True):  # the innermost first
            if path.is_relative_to(ours):
                return hosts / path.relative_to(ours)
        raise LoadError("`volumes` needs the manager's `state_dir` to be on a volume or bind mount")


def find_place(client: APIClient) -> Place:
    if found := _OWN_CONTAINER.search(Path("/proc/self/mountinfo").read_bytes()):
        # A container that this engine does not know is one that holds the engine as well.
        with if_present():
            details = client.inspect_container(found[1].decode())
            mounts = [m for m in details["Mounts"] if m["Source"]]
            return Place(
                details["Id"],
                details["Image"],
                details["HostConfig"]["NetworkMode"] != "host",
                tuple((Path(m["Destination"]), Path(m["Source"])) for m in mounts),
            )
    return Place()
