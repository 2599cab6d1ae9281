"""What a guest needs around it: a token issuer, and a registry under a private CA with one app."""

import gzip
import hashlib
import json
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from subprocess import DEVNULL
from typing import NamedTuple

import requests
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.image.guest import OUTSIDE, free_port, running
from tests.support.engine import BROWSE, SERVE, root_file_system
from tests.support.issuer import RunningIssuer
from tests.support.manager import eventually
from tests.support.manifests import tool
from tests.support.networks import accepts
from tollhouse.attestation import certificates
from tollhouse.manifest.label import LABEL, encode_label

PRICE = 5000
ANSWER = "from inside the image"
_ISSUER_PORT, _REGISTRY_PORT = 9000, 5000
_OCI = "application/vnd.oci.image."


class Outside(NamedTuple):
    issuer: RunningIssuer
    app_image: str
    ca: Path
    forwards: dict


@contextmanager
def servers(folder):
    issuer, port = RunningIssuer(), free_port()
    forwards = {_ISSUER_PORT: issuer.url.rpartition(":")[2], _REGISTRY_PORT: port}
    issuer.url = f"http://{OUTSIDE}:{_ISSUER_PORT}"
    ca, pair = _certify(folder)
    settings = {
        "version": "0.1",
        "http": {"addr": f"127.0.0.1:{port}", "tls": {"certificate": str(pair), "key": str(pair)}},
        "storage": {"filesystem": {"rootdirectory": str(folder / "images")}},
    }
    (folder / "registry.yml").write_text(json.dumps(settings))
    try:
        with running("docker-registry", "serve", folder / "registry.yml", stdout=DEVNULL):
            eventually(lambda: accepts("127.0.0.1", port))
            digest = _push_app(f"https://127.0.0.1:{port}/v2/app", ca)
            yield Outside(issuer, f"{OUTSIDE}:{_REGISTRY_PORT}/app@{digest}", ca, forwards)
    finally:
        issuer.stop()


def _certify(folder):
    now, root_key, key = datetime.now(UTC), certificates.new_key(), certificates.new_key()
    valid = (now - timedelta(days=1), now + timedelta(days=1))
    root = certificates.new_root("a private CA", root_key, valid)
    names = [x509.IPAddress(ip_address(address)) for address in (OUTSIDE, "127.0.0.1")]
    leaf = certificates.draft("registry", key.public_key(), valid, ca=False)
    leaf = leaf.add_extension(x509.SubjectAlternativeName(names), critical=False)
    (folder / "ca.pem").write_bytes(certificates.pem(root))
    (folder / "registry.pem").write_bytes(
        certificates.pem(certificates.sign(leaf, root, root_key))
        + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    return folder / "ca.pem", folder / "registry.pem"


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _push_app(repository, ca):
    def send(method, url, **options):
        answer = requests.request(method, url, verify=ca, timeout=30, **options)
        answer.raise_for_status()
        return answer

    def blob(kind, content):
        place = send("POST", f"{repository}/blobs/uploads/").headers["Location"]
        send("PUT", place, params={"digest": _digest(content)}, data=content)
        return {"mediaType": _OCI + kind, "digest": _digest(content), "size": len(content)}

    layer = root_file_system()
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {
            "Env": [f"EDITION={ANSWER}", "PATH=/bin"],
            "Cmd": ["sh", "-c", SERVE],
            "Labels": {LABEL: encode_label({"tools": [tool(BROWSE, PRICE, name="browse")]})},
        },
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_OCI}manifest.v1+json",
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer))],
    }
    content, kind = json.dumps(manifest).encode(), {"Content-Type": manifest["mediaType"]}
    send("PUT", f"{repository}/manifests/{_digest(content)}", data=content, headers=kind)
    return _digest(content)
