"""Servers for apps to try to reach, and a check that they reach only what they should."""

import contextlib
import os
import secrets
import socket
import subprocess

from tests.support.engine import PORT, busybox
from tests.support.manager import eventually
from tests.support.shared import unavailable


class Outside:
    """A stand-in for the internet: a server in a network namespace of its own, one hop away."""

    port = 8080

    def __init__(self):
        if os.geteuid() != 0:
            unavailable("making a network namespace takes root")
        # A range reserved for documentation. Tests that run at once each have their own part.
        first = 4 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
        self.host_address, self.address = f"198.51.100.{first + 1}", f"198.51.100.{first + 2}"
        self._link = f"out{secrets.token_hex(4)}"
        script = f"""
            echo; read _
            ip address add {self.address}/30 dev uplink && ip link set uplink up
            exec {busybox()} httpd -f -p {self.port} -h /proc/self/net
        """
        self._server = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._server.stdout.readline()
        _ip(f"link add {self._link} type veth peer name uplink netns {self._server.pid}")
        _ip(f"address add {self.host_address}/30 dev {self._link}")
        _ip(f"link set {self._link} up")
        self._server.stdin.close()
        eventually(lambda: accepts(self.address, self.port))

    def close(self):
        _ip(f"link delete {self._link}")
        self._server.kill()
        self._server.wait()
        self._server.stdout.close()


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def accepts(host, port):
    with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


def networks_of(app):
    return app.container.attrs["NetworkSettings"]["Networks"].values()


def host_addresses(outside, *apps):
    """The host as an app might address it: by any app's bridge, or by its public address."""
    networks = (network for app in apps for network in app.engine.networks(app.name))
    bridges = [network.attrs["IPAM"]["Config"][0]["Gateway"] for network in networks]
    return [outside.host_address, *bridges]


def check_confinement(online, offline, outside):
    """`online` has egress and `offline` has none. The manager listens on every address."""
    with socket.create_server(("0.0.0.0", 0)) as service:  # as an engine on TCP would
        ports = service.getsockname()[1], online.manager.port
        host = [(a, port) for a in host_addresses(outside, online, offline) for port in ports]
        assert all(accepts(*endpoint) for endpoint in host)
        internet = outside.address, outside.port
        for app, other, allowed in ((online, offline, {internet}), (offline, online, set())):
            own, others = (
                {(network["IPAddress"], PORT) for network in networks_of(each)}
                for each in (app, other)
            )
            assert app.reachable([*own, *others, *host, internet]) == own | allowed
