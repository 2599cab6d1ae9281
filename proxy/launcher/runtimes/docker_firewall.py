"""Keeps apps away from the machine that they run on.

The engine keeps its networks apart, but lets any container, even on an internal network, reach
whatever listens on its host: our TLS listener, an engine on TCP, or a published port, through
which the app would seem to be the host itself. One chain on our bridges closes all of that. It is
in the mangle table, which sees a packet before the engine's address translation does.
"""

import os
import subprocess
from collections.abc import Mapping

from docker import APIClient

from tollhouse.proxy.config.loads import LoadError
from tollhouse.proxy.launcher.runtimes.docker_helper import run_in_helper
from tollhouse.proxy.launcher.runtimes.docker_place import Place

_INSTALL = """set -e
iptables-restore -w --noflush <<RULES
*mangle
:{chain} - [0:0]
-A {chain} -m conntrack --ctstate ESTABLISHED,RELATED --ctdir REPLY -j RETURN
{self_routes}
-A {chain} -m addrtype --dst-type LOCAL,BROADCAST,MULTICAST -j DROP
# A cloud keeps the machine's credentials at a link-local address, and sometimes its DNS too.
-A {chain} -d 169.254.0.0/16 -p tcp ! --dport 53 -j DROP
# Azure has a second such address, and Alibaba's is not link-local.
-A {chain} -d 168.63.129.16/32 -p tcp ! --dport 53 -j DROP
-A {chain} -d 100.100.100.200/32 -j DROP
COMMIT
RULES
iptables -w -t mangle -C {jump} 2>/dev/null || iptables -w -t mangle -I {jump}
"""
_SELF_ROUTES = (
    "-A {chain} -p tcp --dport {port} -m addrtype --dst-type LOCAL --limit-iface-in -j RETURN"
)
_REMOVE = """set -e
iptables -w -t mangle -D {jump}
iptables -w -t mangle -F {chain}
iptables -w -t mangle -X {chain}
"""


class Firewall:
    """Every method blocks."""

    def __init__(
        self, bridge_prefix: str, port: int, helper: str, labels: Mapping[str, str]
    ) -> None:
        self._chain = f"TOLLHOUSE-{bridge_prefix}"
        self._jump = f"PREROUTING -i {bridge_prefix}+ -j {self._chain}"
        self._port = port
        self._helper = helper  # the container that runs iptables, if we are in one ourselves
        self._labels = labels

    def install(self, client: APIClient, place: Place) -> None:
        allowed = "" if place.joins else _SELF_ROUTES.format(chain=self._chain, port=self._port)
        script = _INSTALL.format(chain=self._chain, jump=self._jump, self_routes=allowed)
        if problem := self._run(client, place, script):
            raise LoadError(
                f"cannot shut apps out of this machine's own services: {problem}. The manager "
                "needs iptables, and root or CAP_NET_ADMIN. On a development machine you can do "
                "without: set `firewall = false` under [containers]"
            )

    def remove(self, client: APIClient, place: Place) -> None:
        script = _REMOVE.format(chain=self._chain, jump=self._jump)
        if problem := self._run(client, place, script):
            raise LoadError(f"cannot remove the firewall chain {self._chain}: {problem}")

    def _run(self, client: APIClient, place: Place, script: str) -> str | None:
        """Runs the script in the host's network namespace, and returns its complaint."""
        command = ["/bin/sh", "-c", script]
        if place.image is None:
            path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
            done = subprocess.run(command, capture_output=True, env={"PATH": path})
            status, output = done.returncode, done.stderr
        else:
            status, output = run_in_helper(
                client,
                place.image,
                command,
                name=self._helper,
                labels=self._labels,
                network="host",
                capabilities=["NET_ADMIN", "NET_RAW"],
            )
        if status == 0:
            return None
        return " ".join(output.decode(errors="replace").split()) or f"status {status}"
