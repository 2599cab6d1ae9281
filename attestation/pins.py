"""Holds measurements to a policy's pins, and says how much those pins cover."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import msgspec

from tollhouse.attestation import hcl
from tollhouse.attestation.findings import Check, Findings, Step
from tollhouse.attestation.policy import AzurePin, Policy, SnpPin, TdxPin

Pin = TdxPin | SnpPin | AzurePin

_BOOT_PCRS = tuple(name for name in AzurePin.__struct_fields__ if name.startswith("pcr"))
_BOOT_RTMRS = ("rtmr1", "rtmr2")


class Scope(Enum):
    """What a VM that has the pinned measurements is proved to run."""

    NOTHING = "no measurement is pinned"
    FIRMWARE = (
        "only the firmware. That it runs Tollhouse, this app and these prices is the word of "
        "whoever holds the CA's key"
    )
    LAUNCH = "the firmware and, by the policy's word, the kernel, initrd and command line"
    REGISTERS = (
        "the firmware, boot programs and command line; the root disk only if these name its hash"
    )
    IMAGE = "the firmware, and that it booted the pinned VM image and nothing else"


@dataclass(frozen=True, slots=True)
class Match:
    check: Check
    scope: Scope
    pin: Pin | None = None  # the closest


def match(found: Findings, policy: Policy, *, required: bool) -> Match:
    pins = _pins_for(found.tee, policy)
    if found.measurements and pins:
        # Of several that match, one that covers the image counts.
        pin = min(pins, key=lambda p: (len(_differences(p, found)), not _covers_image(p)))
        scope = _scope(pin, policy)
        if differences := _differences(pin, found):
            return Match(Step.MEASUREMENTS.failed("; ".join(differences)), scope, pin)
        caveat = ", but they cover only the firmware" if scope is Scope.FIRMWARE else ""
        return Match(Step.MEASUREMENTS.passed(f"as pinned{caveat}"), scope, pin)
    # With pins that do not apply, this step or the signature fails, and says more than the first.
    scope = Scope.IMAGE if policy.boot or policy.pins_hardware else Scope.NOTHING
    if not found.measurements:
        return Match(Step.MEASUREMENTS.not_checked("the evidence could not be read"), scope)
    if policy.pins_hardware or required:
        return Match(Step.MEASUREMENTS.failed(_none_pinned(found.tee, policy)), scope)
    return Match(Step.MEASUREMENTS.not_pinned("any are accepted"), scope)


def pinning(found: Findings, authority: str | None, base: Policy) -> Policy:
    """`base`, with the measurements that were seen, and the CA unless they cover our image."""
    seen = found.measurements
    earlier = match(found, base, required=False)
    kept = list(msgspec.to_builtins(earlier.pin) or ())
    pins: dict[str, Any] = {"tdx": [], "snp": [], "azure": []}
    if found.tee == "sev-snp":
        covers = earlier.check.outcome == "passed" and "covers_image" in kept
        pins["snp"] = [{**seen, "vmpl": int(seen["vmpl"]), "covers_image": covers}]
    elif found.tee == "tdx":
        pins["tdx"] = [_some(seen, "mrtd", "rtmr0", *kept, *(() if base.boot else _BOOT_RTMRS))]
    else:
        pcrs = () if base.boot else _BOOT_PCRS
        pins["azure"] = [_some(seen, "mrtd", "measurement", *kept, *pcrs)]
    if found.tcb_versions:
        pins["snp_minimum_tcb"] = dict(found.tcb_versions)
    policy = msgspec.convert(msgspec.to_builtins(base) | pins, Policy)
    # A stock cloud image gives anyone's VM the same registers, and we cannot tell it from another.
    in_doubt = match(found, policy, required=True).scope in (Scope.FIRMWARE, Scope.REGISTERS)
    if authority and policy.ca is None and in_doubt:
        return msgspec.structs.replace(policy, ca=(authority,))
    return policy


def still_trusted(
    found: Findings, matched: Match, policy: Policy, *, has_ca: bool
) -> tuple[str, ...]:
    """Who could make a VM pass that runs something else."""
    parties = ["Intel" if found.tee.endswith("tdx") else "AMD", "the firmware's authors"]
    if found.tee in hcl.HARDWARE:
        parties.append("Microsoft, whose paravisor holds the TPM")
    if isinstance(matched.pin, TdxPin) and matched.pin.rtmr0 is None:
        parties.append("the host, whose ACPI tables are not pinned (rtmr0)")
    if matched.scope is Scope.FIRMWARE:
        parties += ["whoever holds the CA's key", "the host, which can change the VM's disk"]
    if matched.scope is Scope.REGISTERS:
        who = (
            "the host and whoever holds the CA's key"
            if has_ca
            else "anyone who boots those programs"
        )
        parties.append(f"{who}, unless the boot names the root disk's hash")
    if policy.publisher:
        parties.append("the publisher")
    return tuple(parties)


def _none_pinned(tee: str, policy: Policy) -> str:
    if policy.publisher:
        return f"neither the release nor the policy pins a {tee} measurement"
    how = "--policy FILE --save-policy NEW" if policy.boot else "--save-policy FILE"
    return (
        f"the policy pins no {tee} measurement, so it accepts none; "
        f"`tollhouse attest URL {how}` writes down what it sees"
    )


def _pins_for(tee: str, policy: Policy) -> Sequence[Pin]:
    return policy.azure if tee in hcl.HARDWARE else policy.tdx if tee == "tdx" else policy.snp


def _covers_image(pin: Pin) -> bool:
    if isinstance(pin, SnpPin):
        return pin.covers_image
    if isinstance(pin, AzurePin):
        return (
            all(getattr(pin, name) for name in _BOOT_PCRS)
            and _was_extended(pin.pcr4)
            # Where GRUB, the kernel and systemd's stub measure a command line.
            and any(map(_was_extended, (pin.pcr8, pin.pcr9, pin.pcr11, pin.pcr12)))
        )
    return _was_extended(pin.rtmr1) and _was_extended(pin.rtmr2)


def _was_extended(register: str | None) -> bool:
    """A boot that measures itself elsewhere leaves a register at zero, whatever it runs."""
    return bool(register and register.strip("0"))


def _scope(pin: Pin, policy: Policy) -> Scope:
    if isinstance(pin, SnpPin):
        return Scope.LAUNCH if pin.covers_image else Scope.FIRMWARE
    if policy.boot:
        return Scope.IMAGE
    return Scope.REGISTERS if _covers_image(pin) else Scope.FIRMWARE


def _differences(pin: Pin, found: Findings) -> list[str]:
    return [
        f"{name}: expected {value}, found {found.measurements.get(name, 'none')}"
        for name, value in msgspec.structs.asdict(pin).items()
        if name != "covers_image"
        and value is not None
        and str(value).lower() != found.measurements.get(name)
    ]


def _some(measurements: Mapping[str, str], *names: str) -> dict[str, str]:
    return {name: measurements[name] for name in names if name in measurements}
