"""Judges a boot by its event log: the pinned programs ran, with the pinned inputs, and no other.

Only digests are compared. Whoever has root can rewrite the log and extend a register, but cannot
take out of a register the program that gave them root.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tollhouse.attestation.errors import EvidenceError
from tollhouse.attestation.eventlog import Algorithm, Event, read_log, replay
from tollhouse.attestation.findings import Check, Step
from tollhouse.attestation.policy import BootPin

# What firmware measures beside programs. "Returning from EFI Application from Boot Option" is
# left out, since it means that something else was started first.
_MARKS = (
    bytes(4),  # the separator
    b"Calling EFI Application from Boot Option",
    b"Exit Boot Services Invocation",
    b"Exit Boot Services Returned with Failure",
    b"Exit Boot Services Returned with Success",
)
# A partition table changes with the disk's size. No program begins like one.
_PARTITION_TABLE = b"EFI PART"


@dataclass(frozen=True, slots=True)
class _Registers:
    """Each maps an index in the log to the register's name."""

    algorithm: Algorithm
    programs: Mapping[int, str]  # drivers and boot programs
    inputs: Mapping[int, str]  # sections, command lines, initrds, credentials and add-ons
    others: Mapping[int, str]  # replayed, but not judged


def _pcrs(*numbers: int) -> dict[int, str]:
    return {number: f"pcr{number}" for number in numbers}


# The running system may extend PCRs 10 and 15, and RTMR3.
_TPM = _Registers("sha256", _pcrs(2, 4), _pcrs(8, 9, 11, 12, 13, 14), {})
_TDX = _Registers("sha384", {2: "rtmr1"}, {3: "rtmr2"}, {1: "rtmr0"})


def check_boot(
    measurements: Mapping[str, str], log: bytes | None, pins: Sequence[BootPin]
) -> Check:
    # Under a paravisor the RTMRs are there too, but it is the TPM that measures the guest.
    registers = _TPM if "pcr4" in measurements else _TDX if "rtmr1" in measurements else None
    if registers is None:
        return Step.BOOT.failed(
            "this evidence has no register that records the boot, so [[boot]] cannot be checked; "
            "use a policy that pins the CA instead"
        )
    if log is None:
        return Step.BOOT.failed("there is no boot log")
    try:
        events = _authentic_events(log, registers, measurements)
    except EvidenceError as error:
        return Step.BOOT.failed(str(error))
    if not pins:
        return Step.BOOT.not_pinned(f"the log's {len(events)} events replay to the registers")
    digits = 2 * hashlib.new(registers.algorithm).digest_size
    fitting = [pin for pin in pins if len(pin.programs[0]) == digits]
    if not fitting:
        return Step.BOOT.failed(f"no [[boot]] table has {registers.algorithm} digests")
    programs = [e for e in events if e.index in registers.programs and not _is_mark(e, registers)]
    inputs = [event for event in events if event.index in registers.inputs]
    if faults := min((_faults(pin, programs, inputs) for pin in fitting), key=len):
        return Step.BOOT.failed(faults[0])
    return Step.BOOT.passed("the log replays, and has the pinned image and nothing else")


def _authentic_events(
    log: bytes, registers: _Registers, measurements: Mapping[str, str]
) -> list[Event]:
    names = {**registers.others, **registers.programs, **registers.inputs}
    events = [event for event in read_log(log, registers.algorithm) if event.index in names]
    replayed = replay(events)
    unused = bytes(hashlib.new(registers.algorithm).digest_size)
    for index, name in names.items():
        if replayed.get(index, unused).hex() != measurements.get(name):
            raise EvidenceError(f"the boot log does not replay to the quote's {name}")
    return sorted(events, key=lambda event: event.index)


def _is_mark(event: Event, registers: _Registers) -> bool:
    table = [event.data] if event.data.startswith(_PARTITION_TABLE) else []
    return any(
        hashlib.new(registers.algorithm, text).digest() == event.digest
        for text in (*_MARKS, *table)
    )


def _faults(pin: BootPin, programs: Sequence[Event], inputs: Sequence[Event]) -> list[str]:
    faults = (
        _first_difference("boot program", pin.programs, programs, pin.drivers),
        _first_difference(
            "section, command line or add-on", pin.sections, inputs, pin.kernel_inputs
        ),
    )
    return [fault for fault in faults if fault]


def _first_difference(
    what: str, required: Sequence[str], events: Sequence[Event], allowed: Sequence[str]
) -> str | None:
    passed_over = {digest.lower() for digest in allowed}
    digests = (event.digest.hex() for event in events)
    seen = [digest for digest in digests if digest not in passed_over]
    expected = [digest.lower() for digest in required]
    for wanted, found in zip([*expected, None], [*seen, None], strict=False):
        if wanted != found:
            return f"{what}: expected {wanted or 'no more'}, found {found or 'none'}"
    return None
