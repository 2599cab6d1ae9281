"""What the guest decides about its state disk, against a software TPM. boots.py mounts one."""

import random
import subprocess

import pytest

from deploy.image import state_disk
from deploy.image.state_disk import (
    HEADER,
    HEADER_BYTES,
    MAGIC,
    StateError,
    choose_disk,
    plan_opening,
)
from tests.support import boots
from tests.support.azure import software_tpm

BLANK = bytes(HEADER_BYTES)


class Machine:
    def __init__(self, tpm):
        self.tpm = tpm

    def reset(self):
        self.tpm.run("shutdown", "--clear")
        subprocess.run(["swtpm_ioctl", "--unix", self.tpm.folder / "tpm.ctrl", "-i"], check=True)
        self.tpm.run("startup", "--clear")

    def reboot(self, events=boots.BOOT):
        self.reset()
        self.tpm.boot(events)

    def open(self, head, sealed=True):
        try:
            return plan_opening(head.ljust(HEADER_BYTES, b"\0"), sealed=sealed)
        finally:  # in a guest, the kernel does this
            self.tpm.run("flushcontext", "--transient-object")
            self.tpm.run("flushcontext", "--loaded-session")


@pytest.fixture
def machine(monkeypatch):
    with software_tpm() as tpm:
        monkeypatch.setenv("TPM2TOOLS_TCTI", tpm.tcti)
        yield Machine(tpm)


def test_the_same_boot_gets_the_same_key_even_on_other_firmware_and_shapes(machine):
    made = machine.open(BLANK)
    machine.reboot([*boots.BOOT, *((pcr, boots.IPL, b"changed") for pcr in (0, 1, 5, 7))])
    assert machine.open(made.new_header) == (made.key, None)


def test_any_other_driver_program_or_input_does_not_unseal(machine):
    header = machine.open(BLANK).new_header
    for pcr in (2, 4, 9, 11, 12, 13):
        machine.reboot([*boots.BOOT, (pcr, boots.IPL, b"the host's")])
        with pytest.raises(StateError, match=r"does not unseal.*It is unchanged"):
            machine.open(header)


def test_a_disk_from_another_tpm_does_not_unseal(machine, monkeypatch):
    header = machine.open(BLANK).new_header
    with software_tpm() as other:
        monkeypatch.setenv("TPM2TOOLS_TCTI", other.tcti)
        with pytest.raises(StateError, match="does not unseal"):
            Machine(other).open(header)


def test_another_boot_can_make_our_key_but_cannot_use_it(machine, monkeypatch, tmp_path):
    """The host knows our measurements, so it can give the TPM our very template."""
    ours = tmp_path / "values"
    machine.tpm.run("pcrread", "sha256:2,4,9,11,12,13", "-o", str(ours))
    machine.reboot([*boots.BOOT, (4, boots.PROGRAM, b"MZ the host's program")])
    run = state_disk.run

    def claiming_our_values(*command):
        if command[0] == "tpm2_pcrread":
            return command[-1].write_bytes(ours.read_bytes())
        return run(*command)

    monkeypatch.setattr(state_disk, "run", claiming_our_values)
    with pytest.raises(StateError, match=r"(?s)tpm2_hmac failed.*policy check failed"):
        machine.open(BLANK)


def test_a_bank_that_measured_nothing_is_refused(machine):
    machine.reboot([(0, boots.IPL, b"firmware")])
    with pytest.raises(StateError, match="holds no measurement"):
        machine.open(BLANK)
    machine.tpm.run("pcrallocate", "sha256:none+sha384:all")
    machine.reset()
    with pytest.raises(StateError):
        machine.open(BLANK)


def test_no_header_that_the_host_writes_opens_or_picks_the_key(machine):
    made, dice = machine.open(BLANK), random.Random(1)
    _, version, _, salt, proof = HEADER.unpack(made.new_header)
    known = state_disk.keys_from(bytes(32))
    for forged in ((salt, known.proof), (dice.randbytes(32), proof), (bytes(32), bytes(32))):
        with pytest.raises(StateError, match="does not unseal"):
            machine.open(HEADER.pack(MAGIC, version, True, *forged))
    # Marked as holding nothing, it is formatted, and its old blocks are valid no longer.
    again = machine.open(HEADER.pack(MAGIC, version, False, salt, proof))
    assert again.new_header
    assert again.key not in (made.key, known.disk)


def test_an_image_that_does_not_seal_never_wipes_a_sealed_disk(machine):
    with pytest.raises(StateError, match="does not unseal"):
        machine.open(machine.open(BLANK).new_header, sealed=False)


def test_without_sealing_each_boot_formats_under_a_new_key():
    first = plan_opening(BLANK, sealed=False)
    second = plan_opening(first.new_header, sealed=False)
    assert second.new_header
    assert second.key != first.key


def test_a_later_format_is_left_alone():
    with pytest.raises(StateError, match="has format 2, and this image reads 1"):
        plan_opening(HEADER.pack(MAGIC, 2, False, b"", b""), sealed=False)


HEADS = {
    "blank": BLANK,
    "ours": MAGIC.ljust(HEADER_BYTES, b"\0"),
    "luks": b"LUKS\xba\xbe\0\2".ljust(HEADER_BYTES, b"\0"),
    "btrfs": (bytes(0x10040) + b"_BHRfS_M").ljust(HEADER_BYTES, b"\0"),
    "no-medium": b"",
}


def disks(folder, kinds):
    for number, kind in enumerate(kinds):
        (path := folder / f"{kind}{number}").write_bytes(HEADS[kind])
        yield path


@pytest.mark.parametrize(
    ("kinds", "chosen"),
    [
        (["luks", "blank"], "blank1"),
        (["blank", "ours", "blank"], "ours1"),
        (["luks", "btrfs", "no-medium"], None),
    ],
)
def test_only_our_own_disk_or_a_blank_one_is_taken(tmp_path, kinds, chosen):
    assert choose_disk(disks(tmp_path, kinds)) == (chosen and tmp_path / chosen)


@pytest.mark.parametrize("kind", ["blank", "ours"])
def test_two_that_could_be_it_are_refused(tmp_path, kind):
    with pytest.raises(StateError, match="Attach only one"):
        choose_disk(disks(tmp_path, [kind, kind]))
