"""Proves an image's labels from an OCI layout: digest, then index, manifest and config by hash."""

import hashlib
import json
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.fields import Fields, parse_json
from tollhouse.manifest.files import read_bytes

MAX_BLOB_BYTES = 16 * 1024 * 1024  # a config may repeat its labels in its history
MAX_NESTED_INDEXES = 4

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_REPOSITORY = re.compile(r"[A-Za-z0-9\[][\w.:/\[\]-]{0,399}", re.ASCII)
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_BASELINE_VARIANTS = {"amd64": "v1", "arm64": "v8"}
_MEDIA_TYPE = "application/vnd.oci.image.{}.v1+json"


def split_reference(image: str) -> tuple[str, str]:
    """The repository, without any tag, and the digest."""
    name, _, digest = image.partition("@")
    if not _DIGEST.fullmatch(digest):
        raise ManifestError(
            f"the image {quoted(image)} must end with its digest, @sha256:<64 hex digits>: "
            "a tag can be moved to an image with other prices"
        )
    if not _REPOSITORY.fullmatch(name):
        raise ManifestError(f"{quoted(name)} is not the name of an image")
    return re.sub(r":[\w.-]*$", "", name), digest


def this_architecture() -> str:
    return _ARCHITECTURES.get(platform.machine(), platform.machine())


def read_layout(folder: Path, digest: str, architecture: str | None = None) -> Mapping[str, str]:
    """The labels of the image that `digest` names; from an index, of the one that would run."""
    try:
        document = _read_blob(folder, digest)
        for _ in range(MAX_NESTED_INDEXES):
            if "manifests" not in document.members:
                break
            if "config" in document.members:
                raise ManifestError("a blob is both an index and a manifest")
            chosen = _for_platform(document, architecture or this_architecture())
            document = _follow(folder, chosen)
        config = _follow(folder, document.child("config"))
        labels = config.child("config").child("Labels")
        return {name: labels.text(name) for name in labels.members}
    except ManifestError as error:
        raise ManifestError(f"OCI layout {folder}: {error}") from None


def layout_digests(folder: Path) -> list[str]:
    """The images that a layout lists."""
    try:
        index = _parsed(read_bytes(folder / "index.json", MAX_BLOB_BYTES))
        return list(dict.fromkeys(entry.text("digest") for entry in _runnable(index)))
    except ManifestError as error:
        raise ManifestError(f"OCI layout {folder}: {error}") from None


def _runnable(index: Fields) -> list[Fields]:
    """Build tools list their attestations beside the images, under the platform `unknown`."""
    entries = [Fields(entry, path="manifests") for entry in index.get("manifests", list) or []]
    return [entry for entry in entries if entry.child("platform").text("os") != "unknown"]


def _for_platform(index: Fields, architecture: str) -> Fields:
    def fits(entry: Fields) -> bool:
        wanted = entry.child("platform")
        return not wanted.members or (
            (wanted.text("os"), wanted.text("architecture")) == ("linux", architecture)
            and wanted.text("variant") in ("", _BASELINE_VARIANTS.get(architecture))
        )

    fitting = {entry.text("digest"): entry for entry in _runnable(index) if fits(entry)}
    if len(fitting) != 1:
        count = len(fitting) or "no"
        raise ManifestError(f"the index has {count} images for linux/{architecture}; it needs one")
    return fitting.popitem()[1]


def _follow(folder: Path, descriptor: Fields) -> Fields:
    return _read_blob(folder, descriptor.text("digest"))


def _read_blob(folder: Path, digest: str) -> Fields:
    if not _DIGEST.fullmatch(digest):
        raise ManifestError(f"{quoted(digest)} is not a SHA-256 digest")
    content = read_bytes(_blob_path(folder, digest), MAX_BLOB_BYTES)
    if (found := _digest_of(content)) != digest:
        raise ManifestError(f"the blob {digest} has been altered: its content hashes to {found}")
    return _parsed(content)


def _parsed(content: bytes) -> Fields:
    try:
        return Fields(parse_json(content.decode()))
    except ValueError as error:
        raise ManifestError(f"an index, manifest or config is not JSON: {error}") from None


def _digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _blob_path(folder: Path, digest: str) -> Path:
    return folder / "blobs" / digest.replace(":", "/")


def write_blob(folder: Path, kind: str, document: Mapping[str, Any]) -> dict[str, Any]:
    """Stores an "index", "manifest" or "config", and returns its descriptor."""
    content = json.dumps(document, sort_keys=True).encode()
    digest = _digest_of(content)
    path = _blob_path(folder, digest)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return {"mediaType": _MEDIA_TYPE.format(kind), "digest": digest, "size": len(content)}


def write_layout(folder: Path, labels: Mapping[str, str] | None) -> str:
    """Writes an image that has these labels and no files, and returns its digest."""
    config = {
        "architecture": this_architecture(),
        "os": "linux",
        "config": {"Labels": None if labels is None else dict(labels)},
        "rootfs": {"type": "layers", "diff_ids": []},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": _MEDIA_TYPE.format("manifest"),
        "config": write_blob(folder, "config", config),
        "layers": [],
    }
    image = write_blob(folder, "manifest", manifest)
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [image]}))
    return str(image["digest"])
