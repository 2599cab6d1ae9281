"""tollhouse release"""

import os
import time
from pathlib import Path

import click
import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tollhouse.attestation.files import read_bytes, read_text
from tollhouse.attestation.policy import Policy
from tollhouse.attestation.release import (
    LAST_SERIAL,
    Release,
    ReleaseError,
    publisher_of,
    read_release,
    sign_release,
)
from tollhouse.commands.display import echo_fields, echo_json
from tollhouse.commands.options import FILE, NEW_FILE, Connection, clean_exit, connection_options


@click.group()
def command() -> None:
    """Sign which VMs, apps and prices are yours, so that callers can pin one key."""


@command.command()
@click.argument("file", type=NEW_FILE)
@clean_exit
def keygen(file: Path) -> None:
    """Make a publisher's key in FILE, and print the policy that callers need."""
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    try:
        with open(file, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as new:
            new.write(pem)
    except OSError as error:
        raise ReleaseError(f"{file}: {error.strerror}") from error
    click.echo(Policy(publisher=publisher_of(key)).to_toml(), nl=False)


@command.command()
@click.option("--key", type=FILE, required=True, help="The publisher's key.")
@click.option("--vm", type=FILE, multiple=True, required=True, help="A policy that pins a VM.")
@click.option("--app", type=FILE, multiple=True, help="A policy that pins an app and its prices.")
@click.option("--days", type=click.IntRange(1, 3650), default=30, show_default=True)
@click.option(
    "--serial", type=click.IntRange(1, LAST_SERIAL), help="By default, the time in milliseconds."
)
@clean_exit
def sign(
    key: Path, vm: tuple[Path, ...], app: tuple[Path, ...], days: int, serial: int | None
) -> None:
    """Print a statement of these VMs and apps. Repeat --vm and --app for several."""
    now = time.time()
    statement = sign_release(
        _read_key(key),
        serial or int(now * 1000),
        int(now) + days * 86400,
        [_vm_policy(path) for path in vm],
        [_app_policy(path) for path in app],
    )
    release = read_release(statement.encode())
    click.echo(statement)
    click.echo(f"Serial {release.serial}, good until {release.expiry}.", err=True)


@command.command()
@click.argument("file", type=FILE)
@clean_exit
def show(file: Path) -> None:
    """Print what a statement says, as JSON."""
    _, release = _read_statement(file)
    echo_json(msgspec.to_builtins(release) | release.summary())


@command.command()
@click.argument("url")
@click.argument("file", type=FILE)
@connection_options
def publish(url: str, file: Path, connection: Connection) -> None:
    """Have the manager at URL serve this statement. It takes the manager role."""
    statement, release = _read_statement(file)
    with connection.client(url) as client:
        if client.attest().served:
            raise ReleaseError(f"{url} is an app: give the manager's own address")
        client.request("PUT", "/api/v1/release", json={"statement": statement}).raise_for_status()
    echo_fields(release.summary())


def _read_statement(file: Path) -> tuple[str, Release]:
    statement = "".join(read_text(file, ReleaseError).split())
    try:
        return statement, read_release(statement.encode())
    except ReleaseError as error:
        raise ReleaseError(f"{file}: {error}") from error


def _read_key(file: Path) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(read_bytes(file, ReleaseError), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise ReleaseError(f"{file}: not an Ed25519 private key in PEM, with no password")
    return key


def _vm_policy(path: Path) -> Policy:
    policy = Policy.load(path)
    if not (policy.pins_hardware or policy.boot):
        raise ReleaseError(f"{path}: --vm takes a policy that pins measurements or a boot")
    if not policy.pins_hardware:
        click.echo(
            f"{path} pins no firmware, so on hardware each caller must. To add it: "
            f"tollhouse attest URL --policy {path} --save-policy NEW",
            err=True,
        )
    return policy


def _app_policy(path: Path) -> Policy:
    policy = Policy.load(path)
    if not (policy.image_digests and policy.price_lists):
        raise ReleaseError(f"{path}: --app takes a policy with `image_digests` and `price_lists`")
    return policy
