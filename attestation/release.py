"""Signed releases: a publisher's statement of which VMs, apps and price lists are theirs."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import jwt
import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Meta
from msgspec.structs import replace

from tollhouse.attestation.errors import TollhouseError
from tollhouse.attestation.findings import Check, Step
from tollhouse.attestation.policy import Hex32, Policy

RELEASE_TYPE = "tollhouse-release-v1"
MOST_BYTES = 256 * 1024  # about a thousand apps
LAST_SERIAL = 2**53 - 1
LAST_SECOND = 2**37

_PRIME = 2**255 - 19
_ORDER_8 = 0x7A03AC9277FDC74EC6CC392CFA53202A0F67100D760B3CBA4FD84D3D706A17C7
# The y of each point of small order, such as a placeholder of zeros. Anyone can sign for those.
_WEAK_KEYS = (0, 1, _PRIME - 1, _ORDER_8, _PRIME - _ORDER_8)

# A statement can supply these pins, and can loosen nothing else in a caller's policy.
_HARDWARE_KEYS = ("tdx", "snp", "azure")
_VM_KEYS = (*_HARDWARE_KEYS, "boot", "ca")
_APP_KEYS = ("image_digests", "price_lists", "command", "volumes")


class ReleaseError(TollhouseError):
    """The statement or the publisher's key is malformed or altered."""


class Release(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    publisher: Hex32
    serial: Annotated[int, Meta(ge=1, le=LAST_SERIAL)]
    expires: Annotated[int, Meta(ge=0, le=LAST_SECOND)]
    vms: tuple[Policy, ...]
    apps: tuple[Policy, ...]

    @property
    def expiry(self) -> str:
        return f"{datetime.fromtimestamp(self.expires, UTC):%Y-%m-%dT%H:%M:%SZ}"

    def summary(self) -> dict[str, str | int]:
        return {"publisher": self.publisher, "serial": self.serial, "expires": self.expiry}


def publisher_of(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def sign_release(
    key: Ed25519PrivateKey, serial: int, expires: int, vms: Sequence[Policy], apps: Sequence[Policy]
) -> str:
    release = Release(
        publisher_of(key),
        serial,
        expires,
        tuple(_only(_VM_KEYS, vm) for vm in vms),
        tuple(_only(_APP_KEYS, app) for app in apps),
    )
    return jwt.api_jws.encode(msgspec.json.encode(release), key, "EdDSA", {"typ": RELEASE_TYPE})


def read_release(statement: bytes) -> Release:
    """The release, if the publisher that it names signed it. Whether to trust them is open."""
    if len(statement) > MOST_BYTES:
        raise ReleaseError(f"the statement is larger than {MOST_BYTES} bytes")
    try:
        signed = jwt.api_jws.decode_complete(statement, options={"verify_signature": False})
        if signed["header"].get("typ") != RELEASE_TYPE:
            raise ReleaseError(f"the statement is not of the type {RELEASE_TYPE}")
        release = msgspec.json.decode(signed["payload"], type=Release)
        jwt.api_jws.decode(statement, _public_key(release.publisher), algorithms=["EdDSA"])
    except jwt.InvalidSignatureError:
        raise ReleaseError("the statement was altered, or its publisher did not sign it") from None
    except (jwt.PyJWTError, ValueError, RecursionError) as error:
        raise ReleaseError(f"the statement is malformed: {error}") from error
    return replace(release, publisher=release.publisher.lower())


def check_release(
    statement: bytes | None, publisher: str, newest: int, at: int
) -> tuple[Check, Release | None]:
    """The check, and the release if it is this publisher's, even one that is out of date."""
    if statement is None:
        return Step.RELEASE.failed("the manager has no signed release"), None
    try:
        release = read_release(statement)
    except ReleaseError as error:
        return Step.RELEASE.failed(str(error)), None
    if release.publisher != publisher.lower():
        detail = f"expected the publisher {publisher}, found {release.publisher}"
        return Step.RELEASE.failed(detail), None
    if release.serial < newest:
        detail = f"serial {release.serial} is older than {newest}, which was seen before"
        return Step.RELEASE.failed(detail), release
    if at >= release.expires:
        return Step.RELEASE.failed(f"it expired at {release.expiry}"), release
    return Step.RELEASE.passed(f"serial {release.serial}, until {release.expiry}"), release


def vm_policies(release: Release, own: Policy) -> list[Policy]:
    """One for each of the publisher's VMs. What the caller has pinned stays as it is."""
    given = {key for key in ("boot", "ca") if getattr(own, key) != getattr(Policy(), key)}
    given.update(_HARDWARE_KEYS if own.pins_hardware else ())
    if own.boot:  # which a direct boot on SEV-SNP would be excused from
        given.add("snp")
    open_keys = [key for key in _VM_KEYS if key not in given]
    policies = [replace(own, **{key: getattr(vm, key) for key in open_keys}) for vm in release.vms]
    return policies or [own]


def app_policies(release: Release, own: Policy) -> list[Policy]:
    """One for each of the publisher's apps. The caller's own lists narrow the publisher's."""
    if own.image_digests == ():  # a policy for the platform
        return [own]
    # Either can make a pinned image run other code, so whoever pins the image decides both.
    pins_image = own.image_digests is not None
    policies = [
        replace(
            own,
            image_digests=_common(app.image_digests, own.image_digests),
            price_lists=_common(app.price_lists, own.price_lists),
            command=own.command if pins_image else own.command or app.command,
            volumes=own.volumes if pins_image else own.volumes or app.volumes,
        )
        for app in release.apps
    ]
    return policies or [replace(own, image_digests=())]


def _public_key(publisher: str) -> Ed25519PublicKey:
    point = bytes.fromhex(publisher)
    if int.from_bytes(point, "little") % 2**255 % _PRIME in _WEAK_KEYS:
        raise ReleaseError(f"{publisher} is no publisher's key: anyone can sign for it")
    return Ed25519PublicKey.from_public_bytes(point)


def _only(keys: Sequence[str], policy: Policy) -> Policy:
    return Policy(**{key: getattr(policy, key) for key in keys})


def _common(signed: Sequence[str] | None, own: Sequence[str] | None) -> tuple[str, ...]:
    wanted = None if own is None else {each.lower() for each in own}
    return tuple(each for each in signed or () if wanted is None or each.lower() in wanted)
