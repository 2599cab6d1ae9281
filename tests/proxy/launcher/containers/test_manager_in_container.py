"""The manager in its own image, as under compose: it must join each app's network."""

import json
import os
import re
import secrets
import socket
import ssl
from functools import partial
from pathlib import Path

import pytest

from tests.support.apps import CONFIGURE, LoadedApp
from tests.support.manager import Manager, eventually, to_toml
from tests.support.networks import check_confinement
from tests.support.shared import unavailable

ROOT = Path(__file__).resolve().parents[4]

pytestmark = pytest.mark.timeout(600)


class ContainedManager(Manager):
    """Its port is published on every address of the host, and its state is on a named volume."""

    def __init__(self, folder, engine, image):
        # It cannot reach the host's loopback, so a copy of the issuer's keys is served on its own.
        super().__init__(folder, apps=[], listen="0.0.0.0:8443", state_dir="/state")
        self._docker = engine.docker
        self._image = image
        self._volume = self._docker.volumes.create(f"state-{secrets.token_hex(4)}")
        self.container = None
        with socket.create_server(("", 0)) as free:
            self.port = free.getsockname()[1]

    def start(self):
        keys = self.folder / "issuer"
        (keys / ".well-known").mkdir(parents=True, exist_ok=True)
        discovery = {"issuer": self.issuer.url, "jwks_uri": f"{self.issuer.url}/jwks"}
        (keys / ".well-known" / "openid-configuration").write_text(json.dumps(discovery))
        (keys / "jwks").write_text(json.dumps(self.issuer.jwks()))
        self.config_path.write_text(
            "".join(f"{k} = {to_toml(v)}\n" for k, v in self.config.items())
        )
        issuer_port = self.issuer.url.rpartition(":")[2]
        script = f"""
            python -m http.server -b 127.0.0.1 -d /etc/tollhouse/issuer {issuer_port} 2>/dev/null &
            until python -c 'import socket; socket.create_connection(("localhost", {issuer_port}))'
            do sleep 0.1; done 2>/dev/null
            exec tollhouse serve --config /etc/tollhouse/tollhouse.toml
        """
        self.container = self._docker.containers.run(
            self._image,
            entrypoint=["sh", "-c", script],
            detach=True,
            ports={8443: ("0.0.0.0", self.port)},
            volumes=[
                f"{os.environ['DOCKER_HOST'].removeprefix('unix://')}:/var/run/docker.sock",
                f"{self.folder}:/etc/tollhouse:ro",
                f"{self._volume.name}:/state",
            ],
            cap_drop=["ALL"],
            read_only=True,
            healthcheck={"test": ["NONE"]},
        )
        eventually(lambda: re.search(rb'"listening"|Error:', self.container.logs()), 90)
        self.tls = ssl.create_default_context(cadata=self.read("/state/ca.crt"))
        return self

    def read(self, path):
        return self.container.exec_run(["cat", path]).output.decode()

    def close(self):
        self.container.stop(timeout=60)
        self.container.remove()
        self._volume.remove()
        super().close()


@pytest.fixture
def manager(engine, tmp_path):
    base = os.environ.get("BASE") or unavailable("BASE names no Python image to build on")
    image, _ = engine.docker.images.build(path=str(ROOT), buildargs={"BASE": base}, forcerm=True)
    manager = ContainedManager(tmp_path, engine, image.id)
    yield manager.start()
    manager.close()


def test_apps_are_confined_adopted_and_cleared_away(manager, engine, image, outside):
    online = LoadedApp(manager, engine).load(image, volumes=["data:/data"], config_api=CONFIGURE)
    offline = LoadedApp(manager, engine).load(image, egress=False)
    assert json.loads(online.call_manager("config-complete")) == {"status": "ok"}
    online.run("echo kept >/data/note")
    assert manager.read(f"/state/apps/{online.name}/data/note") == "kept\n"

    check_confinement(online, offline, outside)
    # The listener is on the network that they share, so there it must refuse the app itself.
    address = online.run("echo $PRIVASYS_MANAGER_URL")[1].removeprefix("http://").split(":")[0]
    refused = partial(manager.metric, "tollhouse_connections_refused_total", reason="app_network")
    so_far = refused()
    assert online.reachable([(address, 8443)])
    eventually(lambda: refused() == so_far + 1)

    local = LoadedApp(manager, engine)
    local.request_load(image, command=["httpd", "-f", "-p", "127.0.0.1:8000"])
    assert eventually(lambda: local.status().get("waiting")).endswith("on 127.0.0.1:8000")
    local.unload()

    before = online.container.id
    manager.container.remove(force=True)  # a crash, and then a new container
    manager.start()
    for app in (online, offline):
        app.await_status("running")
        assert app.pay().status == 200
    assert online.container.id == before
    assert json.loads(online.call_manager("config-complete")) == {"status": "ok"}

    manager.container.stop(timeout=60)
    assert online.leftovers() + offline.leftovers() == []
