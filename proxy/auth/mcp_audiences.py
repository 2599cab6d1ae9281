"""Recognises a token's audience as an app's MCP endpoint (RFC 8707)."""

import re
from collections.abc import Mapping

from tollhouse.manifest.mcp_paths import is_endpoint
from tollhouse.manifest.routes import BadPath, route_key

# We do not know on which port callers reach us, so the port is not compared.
_URL = re.compile(r"(?i:https)://([^/:?#]{1,254})(?::[0-9]{1,5})?(/[^?#]{0,1024})")
# An owner chooses their server's path, and may hold tokens for it that were never meant to pay.
# So even where the operator asks for no scope, a token for such a path pays only with this one.
OWN_PATH_SCOPE = "tollhouse:pay"
_MOST_AUDIENCES = 16  # that are looked at, since a stranger can write any number


def could_be_endpoint(audiences: list[str]) -> bool:
    """Whether some manifest, here or at another manager, could make it so."""
    return any(map(_URL.fullmatch, audiences[:_MOST_AUDIENCES]))


def mcp_hosts(audiences: list[str], server_paths: Mapping[str, str]) -> tuple[str, ...]:
    """`server_paths` holds, by host name, where those apps that are MCP servers answer."""
    hosts = []
    for url in filter(None, map(_URL.fullmatch, audiences[:_MOST_AUDIENCES])):
        host = url[1].lower().removesuffix(".")
        try:
            if is_endpoint(server_paths.get(host), route_key(url[2])):
                hosts.append(host)
        except BadPath:
            continue
    return tuple(hosts)
