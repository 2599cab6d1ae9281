"""`make image`: builds the disk, prints its measurements and writes a policy that pins them."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import click

from deploy.image.contents import contents_for
from deploy.image.disk import Mirrors, build_disk, machine_mirror
from deploy.image.errors import BuildError
from deploy.image.measurements import predict
from tollhouse.attestation.policy import Policy

_FILE = click.Path(dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
_ALGORITHMS = {"sha256": "for a TPM's PCRs", "sha384": "for TDX's RTMRs"}
_SEALED = "sealed to these measurements"
_EPHEMERAL = 'new at each boot, so a reboot loses all state (only `tee = "azure"` seals it)'


@click.command()
@click.argument("config", type=_FILE)
@click.option("--output", type=_FOLDER, default="build/image", show_default=True)
@click.option("--trust", type=_FILE, help="More CAs, in PEM, for a private issuer or registry.")
@click.option("--mirror", help="Debian's archive, or a snapshot of it.  [default: apt's]")
@click.option("--security-mirror", help="Likewise, for its security updates.")
@click.option("--cache", type=_FOLDER, help="Reuse the Debian packages of the first build here.")
def main(
    config: Path,
    output: Path,
    trust: Path | None,
    mirror: str | None,
    security_mirror: str | None,
    cache: Path | None,
) -> None:
    """Build a measured VM image that runs Tollhouse with CONFIG."""
    contents = contents_for(config, trust)
    if os.geteuid() or not shutil.which("mmdebstrap"):
        raise BuildError("the build needs root, and Debian's package mmdebstrap")
    mirrors = Mirrors(
        mirror or machine_mirror("Debian", "--mirror"),
        security_mirror or machine_mirror("Debian-Security", "--security-mirror"),
    )
    # Not /tmp, which is often too small, or mounted so that a root file system cannot work there.
    with tempfile.TemporaryDirectory(prefix="tollhouse-image-", dir="/var/tmp") as work:
        build_disk(contents.files, mirrors, Path(work), cache or Path(work, "cache"), output)

    uki = (output / "tollhouse.efi").read_bytes()
    pins = {algorithm: predict(uki, algorithm) for algorithm in _ALGORITHMS}
    (output / "policy.toml").write_text(Policy(boot=tuple(pins.values())).to_toml())
    for algorithm, pin in pins.items():
        click.echo(f"Measurements in {algorithm}, {_ALGORITHMS[algorithm]}")
        names = ("unified kernel image", "kernel", "command line", "initrd")
        for name, digest in zip(names, pin.programs + pin.kernel_inputs, strict=True):
            click.echo(f"  {name:21} {digest}")
    with (output / "tollhouse.raw").open("rb") as disk:
        click.echo(f"The disk's SHA-256      {hashlib.file_digest(disk, 'sha256').hexdigest()}")
    click.echo(f"The state disk's key is {_SEALED if contents.sealed else _EPHEMERAL}.")
    click.echo(f"Wrote tollhouse.raw, tollhouse.efi, policy.toml and packages.txt in {output}")


if __name__ == "__main__":
    main()
