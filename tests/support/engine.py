"""A real engine and registry, and small app images to run on them."""

import io
import os
import secrets
import shutil
import tarfile
from pathlib import Path

import docker

from tests.support.manifests import tool
from tests.support.shared import unavailable
from tollhouse.manifest.label import LABEL, encode_label

PORT = 8000
BROWSE = "/cgi-bin/browse"
SERVE = "trap exit TERM; httpd -f -v -p $PORT -h /www & wait $!"

# It says which image answered. With ?hold, it waits until the test releases it.
_BROWSE = """#!/bin/sh
cat >/dev/null
touch /tmp/called
while [ "$QUERY_STRING" = hold ] && [ ! -e /tmp/released ]; do sleep 0.05; done
printf 'Connection: close\\r\\nContent-Length: %d\\r\\n\\r\\n%s' "${#EDITION}" "$EDITION"
"""


def busybox():
    return shutil.which("busybox") or unavailable("a static busybox is not on PATH")


class Engine:
    def __init__(self):
        """Uses only an engine that it was told to use: the tests create, kill and remove things."""
        if not (os.environ.get("DOCKER_HOST") and os.environ.get("REGISTRY")):
            unavailable("DOCKER_HOST and REGISTRY are not set: run under tests/with-engine")
        self.registry = os.environ["REGISTRY"]
        self.docker = docker.from_env()
        self._root = root_file_system()

    def publish(
        self, credits=5000, *, labels=None, padding=0, user=None, env=(), changes=(), files=None
    ):
        """Pushes an app, and returns its reference by digest. The engine keeps no copy."""
        document = {"tools": [tool(BROWSE, credits, name="browse")]}
        if env:
            document["x-privasys"] = {"env": env}
        labels = {LABEL: encode_label(document)} if labels is None else labels
        files = {"padding": secrets.token_bytes(padding)} if padding else files
        changes = [
            f"ENV EDITION={credits} PATH=/bin BUILD={secrets.token_hex(4)}",
            f'CMD ["sh", "-c", "{SERVE}"]',
            *([f"USER {user}"] if user else []),
            *(f"LABEL {key}={value}" for key, value in labels.items()),
            *changes,
        ]
        return self.push(root_file_system(files) if files else self._root, changes)

    def push(self, root, changes):
        """`root` is a tar archive, and `changes` are lines of a Dockerfile."""
        repository = f"{self.registry}/app-{secrets.token_hex(4)}"
        api = self.docker.api
        api.import_image_from_data(root, repository, "latest", changes=changes)
        events = list(api.push(repository, "latest", stream=True, decode=True))
        assert not any("error" in event for event in events), events
        (reference,) = api.inspect_image(repository)["RepoDigests"]
        api.remove_image(repository)
        return reference

    def containers(self, app):
        filters = {"label": f"tollhouse.app={app}"}
        return self.docker.containers.list(all=True, filters=filters, ignore_removed=True)

    def networks(self, app):
        return self.docker.networks.list(filters={"label": f"tollhouse.app={app}"})

    def container(self, app):
        (container,) = self.containers(app)
        return container

    def run_in(self, app, script):
        """Runs a script as the app could: with its user, capabilities, mounts and network."""
        status, output = self.container(app).exec_run(["sh", "-c", script])
        return status, output.decode().strip()


def address_of(container):
    (network,) = container.attrs["NetworkSettings"]["Networks"].values()
    return network["IPAddress"]


def root_file_system(more=None):
    files = {
        "bin/busybox": Path(busybox()).read_bytes(),
        "www/index.html": b"free",
        "www/healthz": b"ok",
        "www/cgi-bin/browse": _BROWSE.encode(),
        "www/cgi-bin/configure": _BROWSE.encode(),
        **(more or {}),
    }
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        scratch = tarfile.TarInfo("tmp")
        scratch.type, scratch.mode = tarfile.DIRTYPE, 0o1777
        tar.addfile(scratch)
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
        for applet in ("sh", "httpd", "cat", "sleep", "touch", "nc", "wget", "true"):
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    return archive.getvalue()
