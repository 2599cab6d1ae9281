"""Runs a command in a short-lived container of the manager's own image.

A manager that is itself in a container has no other way into another network namespace.
"""

from collections.abc import Mapping, Sequence

from docker import APIClient
from docker.types import LogConfig

from tollhouse.proxy.launcher.runtimes.docker_engine import if_present


def run_in_helper(
    client: APIClient,
    image: str,
    command: list[str],
    *,
    name: str,
    labels: Mapping[str, str],
    network: str,
    capabilities: Sequence[str] = (),
) -> tuple[int, bytes]:
    """Its exit status and output. Blocks."""
    with if_present():  # left by a try that the engine broke off
        client.remove_container(name, force=True)
    helper = client.create_container(
        image,
        name=name,
        entrypoint=command,
        user="0",
        labels=dict(labels),
        healthcheck={"test": ["NONE"]},
        host_config=client.create_host_config(
            network_mode=network,
            cap_drop=["ALL"],
            cap_add=list(capabilities),
            log_config=LogConfig(type="json-file"),
        ),
    )["Id"]
    try:
        client.start(helper)
        return client.wait(helper, client.timeout)["StatusCode"], client.logs(helper)
    finally:
        client.remove_container(helper, v=True, force=True)
