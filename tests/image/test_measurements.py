"""The prediction, on a small program of a UKI's shape. boots.py compares it with a real boot."""

import hashlib
import random
import struct
import subprocess

import pytest

from deploy.image.errors import BuildError
from deploy.image.measurements import predict, stubs_archive
from tests.support.engine import busybox

OPTIONAL, CHECKSUM, CERTIFICATES = 0x58, 0x58 + 64, 0x58 + 144
COMMAND_LINE = (
    b"roothash=851067baacb75c939215228f8c6e5afa4c16cec965fb47522e96e50dc7797544 console=ttyS"
    b"0 quiet panic=5 net.ifnames=0 lockdown=confidentiality efi=noruntime systemd.import_cr"
    b"edentials=no module_blacklist=qemu_fw_cfg,dmi_sysfs systemd.unit=tollhouse.target\x00"
)


def program(sections, signature=b""):
    """A PE32+ file, as the specification lays it out."""
    head, body = bytearray(1024), b""
    head[:2], head[0x3C] = b"MZ", 0x40
    struct.pack_into("<4sHH12xHHH", head, 0x40, b"PE", 0x8664, len(sections), 240, 0x22, 0x20B)
    struct.pack_into("<II", head, OPTIONAL + 32, 4096, 512)
    struct.pack_into("<I", head, OPTIONAL + 60, len(head))
    struct.pack_into("<I", head, OPTIONAL + 108, 16)
    for number, (name, content) in enumerate(sections.items()):
        stored = content + bytes(-len(content) % 512)
        where = (len(content), 0x10000 * (number + 1), len(stored), len(head) + len(body))
        struct.pack_into("<8sIIII", head, OPTIONAL + 240 + 40 * number, name.encode(), *where)
        body += stored
    if signature:
        struct.pack_into("<II", head, CERTIFICATES, len(head) + len(body), len(signature))
    return bytes(head) + body + signature


KERNEL = {".text": b"a kernel"}
SECTIONS = {
    ".text": b"a stub",
    ".sbat": b"sbat,1\n",
    ".osrel": b"ID=debian\n",
    ".cmdline": COMMAND_LINE,
    ".uname": b"6.12",
    ".initrd": b"an initrd",
    ".linux": program(KERNEL),
}


def test_programs_hash_as_pesign_hashes_them():
    assert predict(program(SECTIONS), "sha256").programs == (
        "0ede52f85846ffa719887842fd143c5da64691d265e3091352bc0a0b5fd84f38",
        "610320c9f57c47c31de580a387006316ef51f4a08ae6a37c132636813b9ee287",
    )


def test_the_command_line_hashes_as_a_real_kernel_logged_it():
    logged = "e530b59436112d63bc89c895700e0cc66ac34e7ac4a4a930fd3e2b2b78704e3a"
    assert predict(program(SECTIONS), "sha256").kernel_inputs[0] == logged


@pytest.mark.parametrize("algorithm", ["sha256", "sha384"])
def test_sections_are_measured_unpadded_and_in_the_stubs_order(algorithm):
    order = (".linux", ".osrel", ".cmdline", ".initrd", ".uname", ".sbat")
    digests = predict(program(SECTIONS), algorithm).sections
    assert digests[1::2] == tuple(hashlib.new(algorithm, SECTIONS[n]).hexdigest() for n in order)
    assert digests[0] == hashlib.new(algorithm, b".linux\0").hexdigest()


def test_signing_for_secure_boot_changes_no_measurement():
    signed = bytearray(program(SECTIONS, signature=b"a signature....."))
    signed[CHECKSUM : CHECKSUM + 4] = b"sum!"
    assert predict(bytes(signed), "sha384") == predict(program(SECTIONS), "sha384")


def test_any_other_byte_changes_the_images_hash():
    uki, dice = program(SECTIONS) + b"appended", random.Random(1)
    kernel = uki.index(SECTIONS[".linux"])
    places = [*range(2, 0x3C), *range(1024, kernel), *range(kernel + 1024, len(uki))]
    for place in [len(uki) - 1, *dice.sample(places, 200)]:
        changed = uki[:place] + bytes([uki[place] ^ 1]) + uki[place + 1 :]
        assert predict(changed, "sha256").programs[0] != predict(uki, "sha256").programs[0], place


def test_the_stubs_archive_is_a_cpio_of_the_os_release(tmp_path):
    subprocess.run([busybox(), "cpio", "-i"], input=stubs_archive(b"ID=x\n"), cwd=tmp_path)
    assert (tmp_path / ".extra/os-release").read_bytes() == b"ID=x\n"


def test_a_section_whose_measurement_is_not_known_is_refused():
    with pytest.raises(BuildError, match=r"\.ucode"):
        predict(program(SECTIONS | {".ucode": b"microcode"}), "sha256")
