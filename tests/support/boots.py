"""Boots of a unified kernel image, as firmware and systemd's stub log them."""

import hashlib
import struct

from tollhouse import BootPin

ALGORITHM_IDS = {"sha256": 0x0B, "sha384": 0x0C}
SEPARATOR, ACTION, PROGRAM, GPT, IPL, TAG = 4, 0x80000007, 0x80000003, 0x80000006, 0x0D, 6

PROGRAMS = [b"MZ the image", b"MZ its kernel"]
SECTIONS = [b".linux\0", b"kernel", b".cmdline\0", b"roothash=1234", b".initrd\0", b"initrd"]
KERNEL_INPUTS = ["roothash=1234\0".encode("utf-16-le"), b"initrd and os-release"]

# Each is a PCR, a type and what was measured.
BOOT = [
    (0, 0x80000008, b"firmware"),
    (1, 0x0A, b"ACPI tables"),
    (4, ACTION, b"Calling EFI Application from Boot Option"),
    *((pcr, SEPARATOR, bytes(4)) for pcr in (2, 4, 7)),
    (5, GPT, b"EFI PART of some size"),
    (4, PROGRAM, PROGRAMS[0]),
    *((11, IPL, section) for section in SECTIONS),
    (4, PROGRAM, PROGRAMS[1]),
    *((9, TAG, each) for each in KERNEL_INPUTS),
    (5, ACTION, b"Exit Boot Services Invocation"),
    (5, ACTION, b"Exit Boot Services Returned with Success"),
]


def digest(algorithm, measured):
    return hashlib.new(algorithm, measured).digest()


def boot_pin(algorithm, **changes):
    parts = {"programs": PROGRAMS, "sections": SECTIONS, "kernel_inputs": KERNEL_INPUTS} | changes
    return BootPin(
        **{name: tuple(digest(algorithm, e).hex() for e in each) for name, each in parts.items()}
    )


def as_ccel(events):
    """The same events, under the indexes that TDX firmware gives their PCRs."""
    return [
        (1 if pcr in (1, 7) else 2 if pcr < 7 else 3, *rest) for pcr, *rest in events if pcr != 0
    ]


def encode_log(events, *algorithms):
    """An event may have a fourth part, which is logged in place of what was measured."""
    sizes = b"".join(
        struct.pack("<HH", ALGORITHM_IDS[name], len(digest(name, b""))) for name in algorithms
    )
    header = struct.pack("<16s8xI", b"Spec ID Event03", len(algorithms)) + sizes + b"\0"
    log = struct.pack("<II20xI", 0, 3, len(header)) + header
    for index, kind, measured, *logged in events:
        data = logged[0] if logged else measured
        log += struct.pack("<III", index, kind, len(algorithms))
        for name in algorithms:
            log += struct.pack("<H", ALGORITHM_IDS[name]) + digest(name, measured)
        log += struct.pack("<I", len(data)) + data
    return log


def register(events, index, algorithm):
    value = bytes(len(digest(algorithm, b"")))
    for at, _, measured, *_ in events:
        if at == index:
            value = digest(algorithm, value + digest(algorithm, measured))
    return value
