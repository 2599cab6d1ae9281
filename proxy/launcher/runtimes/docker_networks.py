"""Gives each start of an app networks of its own.

One app alone ever has an address in such a network, and the network lasts until the workers have
stopped using that address. So whatever becomes of a container, no other can receive its traffic.
"""

import secrets
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Network, ip_network

from docker import APIClient
from docker.errors import APIError
from docker.types import IPAMConfig, IPAMPool

from tollhouse.proxy.config.loads import LoadError
from tollhouse.proxy.launcher.runtimes.docker_engine import if_present
from tollhouse.proxy.launcher.runtimes.docker_place import Place

# The engine's own pools hold about 30 networks, so we cut small ones from a range of ours.
_PREFIX = 29
_SIZE = 2 ** (32 - _PREFIX)


@dataclass(frozen=True, slots=True)
class Link:
    """The network on which the manager and one app meet."""

    name: str
    subnet: IPv4Network
    place: Place

    @property
    def manager_address(self) -> str:
        return str(self.subnet[2 if self.place.joins else 1])  # on the host, we are the gateway

    @property
    def app_address(self) -> str:
        return str(self.subnet[3])


class Networks:
    """Every method blocks."""

    def __init__(self, pool: str, bridge_prefix: str) -> None:
        self._pool = IPv4Network(pool)
        self._bridge_prefix = bridge_prefix
        self._count = self._pool.num_addresses // _SIZE
        # We go round the pool, so that a subnet rests for as long as possible before its reuse.
        self._next = secrets.randbelow(self._count)
        self._allocating = threading.Lock()

    def create(
        self, client: APIClient, name: str, labels: Mapping[str, str], *, internal: bool
    ) -> IPv4Network:
        with self._allocating:
            for subnet in self._free_subnets(client):
                try:
                    client.create_network(
                        name,
                        driver="bridge",
                        internal=internal,
                        labels=dict(labels),
                        ipam=IPAMConfig(
                            pool_configs=[IPAMPool(subnet=str(subnet), gateway=str(subnet[1]))]
                        ),
                        options={
                            "com.docker.network.bridge.name": self._bridge_name(subnet),
                            "com.docker.network.enable_ipv6": "false",  # whatever its default
                        },
                    )
                except APIError as error:
                    if "overlap" not in str(error.explanation):  # another manager was quicker
                        raise
                else:
                    return subnet
        raise LoadError(f"no network is free in `containers.subnet`, {self._pool}")

    def _bridge_name(self, subnet: IPv4Network) -> str:
        return f"{self._bridge_prefix}{int(subnet[0]) // _SIZE % 16**7:07x}"  # 15 bytes at most

    def _free_subnets(self, client: APIClient) -> Iterator[IPv4Network]:
        taken = [
            ip_network(entry["Subnet"], strict=False)
            for network in client.networks()
            for entry in network["IPAM"].get("Config") or ()
            if entry.get("Subnet")
        ]
        for _ in range(self._count):
            self._next = (self._next + 1) % self._count
            subnet = IPv4Network((self._pool[self._next * _SIZE], _PREFIX))
            if not any(other.version == 4 and subnet.overlaps(other) for other in taken):
                yield subnet


def find_link(client: APIClient, name: str, place: Place) -> Link:
    config = client.inspect_network(name)["IPAM"]["Config"]
    return Link(name, IPv4Network(config[0]["Subnet"]), place)


def join(client: APIClient, link: Link) -> None:
    us = link.place.container
    if us and link.place.joins:
        members = client.inspect_network(link.name)["Containers"]
        if us not in members:
            for member, endpoint in members.items():
                if endpoint["IPv4Address"].startswith(f"{link.manager_address}/"):
                    client.disconnect_container_from_network(member, link.name, force=True)
            client.connect_container_to_network(us, link.name, ipv4_address=link.manager_address)


def remove_network(client: APIClient, network: str) -> None:
    with if_present():
        for member in client.inspect_network(network)["Containers"]:
            with if_present():
                client.disconnect_container_from_network(member, network, force=True)
        client.remove_network(network)
