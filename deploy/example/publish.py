"""The `example` service of compose.yaml: build with the price label, push, load by digest."""

import os
import sys
import time
from pathlib import Path

import docker
import requests

from tollhouse import Client, TollhouseError
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.files import read_manifest_file
from tollhouse.manifest.label import encode_label

SOURCE = Path("/source")
LOAD_SECONDS = 600


def publish(repository: str) -> str:
    """Returns the pushed image's reference, with its digest."""
    arguments = {"MANIFEST": encode_label(read_manifest_file(SOURCE / "privasys.json")[0])}
    if base := os.environ.get("BASE"):
        arguments["BASE"] = base
    images = docker.from_env().images
    images.build(
        path=str(SOURCE),
        dockerfile=str(Path(__file__).with_name("Dockerfile")),
        buildargs=arguments,
        tag=repository,
        forcerm=True,
        rm=True,
    )
    for event in images.push(repository, tag="latest", stream=True, decode=True):
        if "errorDetail" in event:
            sys.exit(f"cannot push {repository}: {event['errorDetail']['message']}")
    digests: list[str] = images.get(repository).attrs["RepoDigests"]
    return next(reference for reference in digests if reference.startswith(f"{repository}@"))


def load(image: str) -> None:
    claims = {"sub": "operator", "roles": ["privasys-platform:manager"]}
    token = requests.post("http://issuer:9000/token", json=claims, timeout=30).json()
    app = {
        "name": "example",
        "hostname": "localhost",
        "image": image,
        "port": 8000,
        "owners": ["developer"],
        "egress": False,
        "resources": {"vcpus": 1, "memory_mb": 256},
    }
    with Client(
        "https://manager:8443",
        token=token["access_token"],
        ca="/var/lib/tollhouse/ca.crt",
        allow_simulated=True,
    ) as manager:
        manager.request("POST", "/api/v1/containers", json=app).raise_for_status()
        deadline = time.monotonic() + LOAD_SECONDS
        while time.monotonic() < deadline:
            apps = manager.request("GET", "/api/v1/status").json()
            entry = next(entry for entry in apps if entry["name"] == "example")
            latest = entry.get("replacement", entry)
            if latest["status"] == "failed":
                sys.exit(f"the load failed: {latest['error']}")
            if latest["status"] in ("running", "frozen"):
                return
            time.sleep(0.2)
    sys.exit(f"the app was still loading after {LOAD_SECONDS} s")


if __name__ == "__main__":
    try:
        reference = publish(sys.argv[1])
        load(reference)
    except (ManifestError, TollhouseError, docker.errors.DockerException) as error:
        sys.exit(str(error))
    print(f"loaded {reference}")
