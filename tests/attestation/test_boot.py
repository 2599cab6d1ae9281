"""A pinned boot accepts that image's log, and no other.

`boots/` holds two boots of our own image under QEMU, OVMF and swtpm: the logs, the PCRs that the
TPM gave, and the policy that the build wrote. In one, the host added to the command line.
"""

import json
import random
from pathlib import Path

import pytest

from tests.support import boots
from tests.support.boots import ACTION, BOOT, GPT, IPL, PROGRAM, SEPARATOR, TAG, boot_pin
from tollhouse import Policy
from tollhouse.attestation import eventlog
from tollhouse.attestation.boot import check_boot
from tollhouse.attestation.errors import EvidenceError

REAL = Path(__file__).parent / "boots"
PINS = (boot_pin("sha256"), boot_pin("sha384"))
OTHER = b"MZ something else"


def on_tpm(events):
    pcrs = {f"pcr{n}": boots.register(events, n, "sha256").hex() for n in range(15)}
    return pcrs, boots.encode_log(events, "sha384", "sha256")


def on_tdx(events):
    events = boots.as_ccel(events)
    rtmrs = {f"rtmr{n}": boots.register(events, n + 1, "sha384").hex() for n in range(4)}
    return rtmrs, boots.encode_log(events, "sha384") + b"\xff" * 999


@pytest.fixture(params=[on_tpm, on_tdx])
def measured(request):
    return request.param


def before_the_image(*events):
    return [*BOOT[:7], *events, *BOOT[7:]]


def without(*measured):
    return [event for event in BOOT if event[2] not in measured]


def swapped(old, new):
    return [(pcr, kind, new if each == old else each) for pcr, kind, each in BOOT]


@pytest.mark.parametrize(
    "events",
    [BOOT, without(*boots.KERNEL_INPUTS), swapped(b"EFI PART of some size", b"EFI PART, larger")],
    ids=["as built", "the kernel measures to a TPM instead", "a larger disk"],
)
def test_the_pinned_boot_passes(measured, events):
    assert check_boot(*measured(events), PINS).outcome == "passed"


REFUSED = {
    "another image": swapped(boots.PROGRAMS[0], OTHER),
    "another kernel": swapped(boots.PROGRAMS[1], OTHER),
    "no kernel": without(boots.PROGRAMS[1]),
    "a program first": before_the_image((4, PROGRAM, OTHER)),
    "a program after": [*BOOT, (4, PROGRAM, OTHER)],
    "the image twice": before_the_image((4, PROGRAM, boots.PROGRAMS[0])),
    "an option ROM": before_the_image((2, 0x80000004, OTHER)),
    "a program logged as a separator": before_the_image((4, SEPARATOR, OTHER, bytes(4))),
    "a program logged as a partition table": before_the_image((4, GPT, OTHER, b"EFI PART")),
    "a program logged as no action": before_the_image((4, 3, OTHER)),
    "an earlier boot option": before_the_image(
        (4, ACTION, b"Returning from EFI Application from Boot Option")
    ),
    "a separator that reports an error": before_the_image((2, SEPARATOR, b"\1\0\0\0")),
    "another built-in command line": swapped(b"roothash=1234", b"init=/bin/sh"),
    "a command line from the host": [*BOOT, (12, IPL, "init=/bin/sh".encode("utf-16-le"))],
    "a command line logged as a section": [*BOOT, (12, IPL, b"init=/bin/sh", b".linux\0")],
    "a system extension": [*BOOT, (13, IPL, b"cpio")],
    "another initrd": [*BOOT, (9, TAG, b"initrd of the host")],
    "a stub that measures elsewhere": without(*boots.SECTIONS),
    "nothing": [],
}


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_boot_fails(measured, name):
    assert check_boot(*measured(REFUSED[name]), PINS).outcome == "failed"


@pytest.mark.parametrize("name", REFUSED)
def test_no_other_boot_can_show_the_pinned_ones_log(measured, name):
    check = check_boot(measured(REFUSED[name])[0], measured(BOOT)[1], PINS)
    assert (check.outcome, "does not replay" in check.detail) == ("failed", True)


def test_a_policy_may_accept_a_driver_and_several_images(measured):
    events = before_the_image((2, 0x80000004, OTHER))
    pins = [*PINS, *(boot_pin(name, drivers=[OTHER]) for name in ("sha256", "sha384"))]
    assert check_boot(*measured(events), pins).outcome == "passed"


def test_what_cannot_be_checked_fails():
    pcrs, log = on_tpm(BOOT)
    for arguments, words in (
        ((pcrs, None, PINS), "no boot log"),
        ((pcrs, log, PINS[1:]), "no [[boot]] table has sha256"),
        ((pcrs, on_tdx(BOOT)[1], PINS), "no sha256 digest"),
        ((pcrs, log[:-1], PINS), "cut short"),
        ((pcrs, bytes(99), PINS), "cut short"),
        ((pcrs, log.replace(b"Event03", b"Event02"), PINS), "not a TCG event log"),
        ((pcrs, log + bytes(eventlog.MOST_BYTES), PINS), "larger than"),
        (({name: pcrs[name] for name in pcrs if name != "pcr12"}, log, PINS), "pcr12"),
        (({"measurement": "11" * 48}, log, PINS), "no register that records the boot"),
    ):
        check = check_boot(*arguments)
        assert (check.outcome, words in check.detail) == ("failed", True), check


def test_damage_to_a_log_never_crashes_or_excuses_a_program(measured):
    generator = random.Random(13)
    registers, log = measured(REFUSED["a program first"])
    for _ in range(1000):
        damaged = bytearray(log)
        start = generator.randrange(len(log))
        damaged[start : start + generator.choice((1, 1, 4, 66))] = generator.randbytes(1)
        assert check_boot(registers, bytes(damaged), PINS).outcome == "failed"


def test_only_padding_is_cut_from_a_log():
    log = boots.encode_log([(1, IPL, b"ends like padding \xff\xff")], "sha384")
    for padding in (b"", b"\xff" * 3, b"\xff" * 4096, bytes(4096)):
        assert eventlog.without_padding(log + padding) == log
    with pytest.raises(EvidenceError):
        eventlog.without_padding(b"")


@pytest.mark.parametrize(
    ("name", "outcome"), [("normal", "passed"), ("changed-command-line", "failed")]
)
def test_real_boots_of_our_image(name, outcome):
    pcrs = json.loads((REAL / "pcrs.json").read_text())[name]
    log, pins = (REAL / f"{name}.log").read_bytes(), Policy.load(REAL / "policy.toml").boot
    assert check_boot(pcrs, log, ()).outcome == "not pinned"
    assert check_boot(pcrs, log, pins).outcome == outcome
