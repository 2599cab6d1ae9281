"""Says why a container does not serve. Status is not for its owner alone, so no log is quoted."""

import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from docker import APIClient

from tollhouse.proxy.launcher.runtimes.docker_helper import run_in_helper
from tollhouse.proxy.launcher.runtimes.docker_networks import Link

_TABLES = ("tcp", "tcp6")
_LISTENING = re.compile(rb"\d: ([0-9A-F]{8}|[0-9A-F]{32}):([0-9A-F]{4}) 0+:0000 0A ")
_ENGINE_DNS = "127.0.0.11"
_MOST_LISTED = 4
# Where we differ from a plain `docker run`, by what programs print when they meet it.
_SYMPTOMS = {
    b"[fatal tini": "cannot start the container's command, which is missing or is not a program",
    b"as pid 1": "it must be the first process: set `init = false`",
    b"no new privileges": "sudo and other setuid programs gain no privileges here",
    b"effective uid is not 0": "sudo and other setuid programs gain no privileges here",
    b"operation not permitted": (
        "its log says that something was not permitted; apps have no NET_RAW, MKNOD or SETFCAP, "
        "and setuid programs gain no privileges"
    ),
}
_STATUSES = {126: "a command could not be run", 127: "a command was not found"}


def cause_of_exit(status: int, last_output: bytes) -> str | None:
    output = last_output.lower()
    return next((why for sign, why in _SYMPTOMS.items() if sign in output), _STATUSES.get(status))


def where_it_listens(client: APIClient, link: Link, labels: Mapping[str, str]) -> str | None:
    """None if that cannot be seen. Blocks."""
    if not (tables := _socket_tables(client, link, labels)):
        return None
    endpoints = set()
    for address, port in _LISTENING.findall(tables):
        words = [int(word, 16) for word in re.findall(rb".{8}", address)]  # in the CPU's byte order
        host = str(ip_address(struct.pack(f"={len(words)}I", *words)))
        if host != _ENGINE_DNS:
            endpoints.add(f"{f'[{host}]' if ':' in host else host}:{int(port, 16)}")
    if not endpoints:
        return "it listens on no port"
    return f"it listens on {', '.join(sorted(endpoints)[:_MOST_LISTED])}"


def _socket_tables(client: APIClient, link: Link, labels: Mapping[str, str]) -> bytes:
    if image := link.place.image:
        command = ["cat", *(f"/proc/net/{table}" for table in _TABLES)]
        name, network = f"{link.name}-ports", f"container:{link.name}"
        return run_in_helper(client, image, command, name=name, labels=labels, network=network)[1]
    process, tables = client.inspect_container(link.name)["State"]["Pid"], b""
    with suppress(FileNotFoundError):  # it has ended, or the kernel has no IPv6
        for table in _TABLES:
            tables += Path(f"/proc/{process}/net/{table}").read_bytes()
    return tables
