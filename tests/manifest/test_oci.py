import pytest

from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.oci import (
    layout_digests,
    read_layout,
    split_reference,
    write_blob,
    write_layout,
)

DIGEST = "sha256:" + "a" * 64


def image(folder, price, os, architecture, **more):
    platform = {"os": os, "architecture": architecture, **more}
    return {"digest": write_layout(folder, {"price": price}), "platform": platform}


def index(folder, *entries):
    return write_blob(folder, "index", {"manifests": entries})["digest"]


@pytest.mark.parametrize("labels", [{"a": "b"}, None])
def test_a_layout_gives_its_labels(tmp_path, labels):
    digest = write_layout(tmp_path, labels)
    assert read_layout(tmp_path, digest) == (labels or {})
    assert layout_digests(tmp_path) == [digest]


def test_an_index_gives_the_platform_that_runs(tmp_path):
    digest = index(
        tmp_path,
        image(tmp_path, "0", "unknown", "unknown"),
        image(tmp_path, "1", "windows", "amd64"),
        image(tmp_path, "2", "linux", "amd64", variant="v4"),
        image(tmp_path, "9000", "linux", "arm64", variant="v8"),
        image(tmp_path, "5000", "linux", "amd64"),
    )
    assert read_layout(tmp_path, digest, "amd64") == {"price": "5000"}
    assert read_layout(tmp_path, index(tmp_path, {"digest": digest}), "arm64") == {"price": "9000"}
    with pytest.raises(ManifestError, match="no images for linux/s390x"):
        read_layout(tmp_path, digest, "s390x")


def test_two_images_for_one_platform_are_ambiguous(tmp_path):
    digest = index(tmp_path, *(image(tmp_path, price, "linux", "amd64") for price in "12"))
    with pytest.raises(ManifestError, match="2 images"):
        read_layout(tmp_path, digest, "amd64")


def test_every_blob_on_the_way_is_checked(tmp_path):
    digest = index(tmp_path, image(tmp_path, "5000", "linux", "amd64"))
    blobs = list((tmp_path / "blobs" / "sha256").iterdir())
    assert len(blobs) == 3
    for blob in blobs:
        content = blob.read_bytes()
        blob.write_bytes(content.replace(b"5000", b"0000") + b" ")
        with pytest.raises(ManifestError, match=f"{blob.name} has been altered"):
            read_layout(tmp_path, digest, "amd64")
        blob.write_bytes(content)


def test_a_digest_cannot_name_another_file(tmp_path):
    with pytest.raises(ManifestError, match="not a SHA-256 digest"):
        read_layout(tmp_path, index(tmp_path, {"digest": "sha256:../../index.json"}))
    with pytest.raises(ManifestError, match="cannot read"):
        read_layout(tmp_path, DIGEST)


@pytest.mark.parametrize(
    ("name", "repository"),
    [("app", "app"), ("host:5000/a/b", "host:5000/a/b"), ("host:5000/a:v1.2", "host:5000/a")],
)
def test_references(name, repository):
    assert split_reference(f"{name}@{DIGEST}") == (repository, DIGEST)


@pytest.mark.parametrize(
    "reference",
    ["app:latest", f"app@{DIGEST}\n", f"app@{DIGEST.upper()}", f"@{DIGEST}", f"a?b@{DIGEST}"],
)
def test_references_that_pin_nothing(reference):
    with pytest.raises(ManifestError):
        split_reference(reference)
