"""Predicts, from a unified kernel image alone, what booting it adds to the event log."""

import hashlib
import struct
from typing import NamedTuple

from deploy.image.errors import BuildError
from tollhouse.attestation.policy import BootPin

# In the order in which systemd-stub measures them, whatever their order in the file.
_MEASURED = (".linux", ".osrel", ".cmdline", ".initrd", ".uname", ".sbat")
# The stub measures these too, or passes them to the kernel, and the build makes none.
_UNPREDICTED = {
    ".ucode",
    ".splash",
    ".dtb",
    ".dtbauto",
    ".hwids",
    ".pcrsig",
    ".pcrpkey",
    ".profile",
}

_PE_OFFSET, _OPTIONAL_HEADER = 0x3C, 24
_HEADERS_SIZE, _CHECKSUM, _CERTIFICATES = 60, 64, 144  # within a PE32+ optional header
_SECTION = struct.Struct("<8sI4xII16x")


class _Section(NamedTuple):
    name: str
    offset: int
    stored_size: int  # padded to the file's alignment
    size: int


def predict(uki: bytes, algorithm: str) -> BootPin:
    def digests(*items: bytes) -> tuple[str, ...]:
        return tuple(hashlib.new(algorithm, item).hexdigest() for item in items)

    parts = sections_of(uki)
    if unknown := _UNPREDICTED & parts.keys():
        raise BuildError(f"cannot predict how the section {min(unknown)} is measured")
    measured = [item for name in _MEASURED for item in (f"{name}\0".encode(), parts[name])]
    options = (parts[".cmdline"].decode().strip("\0 \n") + "\0").encode("utf-16-le")
    initrd = _padded(parts[".initrd"]) + stubs_archive(parts[".osrel"])
    return BootPin(
        programs=digests(_authenticode(uki), _authenticode(parts[".linux"])),
        sections=digests(*measured),
        kernel_inputs=digests(options, initrd),
    )


def sections_of(program: bytes) -> dict[str, bytes]:
    return {s.name: program[s.offset : s.offset + s.size] for s in _layout(program)[1]}


def _layout(program: bytes) -> tuple[int, list[_Section]]:
    """Where the optional header is, and the sections in the order of their contents."""
    (start,) = struct.unpack_from("<I", program, _PE_OFFSET)
    count, optional_size = struct.unpack_from("<6xH12xH", program, start)
    optional = start + _OPTIONAL_HEADER
    table = program[optional + optional_size :][: count * _SECTION.size]
    sections = [
        _Section(name.rstrip(b"\0").decode(), offset, stored_size, size)
        for name, size, stored_size, offset in _SECTION.iter_unpack(table)
    ]
    return optional, sorted(sections, key=lambda section: section.offset)


def _authenticode(program: bytes) -> bytes:
    """What firmware hashes: all but the checksum, the signatures and the pointer to them."""
    optional, sections = _layout(program)
    checksum, pointer = optional + _CHECKSUM, optional + _CERTIFICATES
    (headers_size,) = struct.unpack_from("<I", program, optional + _HEADERS_SIZE)
    (signatures_size,) = struct.unpack_from("<4xI", program, pointer)
    covered = headers_size + sum(section.stored_size for section in sections)
    return b"".join(
        (
            program[:checksum],
            program[checksum + 4 : pointer],
            program[pointer + 8 : headers_size],
            *(program[s.offset : s.offset + s.stored_size] for s in sections),
            program[covered : len(program) - signatures_size],
        )
    )


def stubs_archive(os_release: bytes) -> bytes:
    """The cpio that the stub appends to the initrd. Only its trailer has capital hex digits."""

    def entry(inode: int, mode: int, name: bytes, content: bytes = b"", digits: str = "x") -> bytes:
        fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
        header = "070701" + "".join(f"{field:08{digits}}" for field in fields)
        return _padded(header.encode() + name + b"\0") + _padded(content)

    return (
        entry(1, 0o040555, b".extra")
        + entry(2, 0o100444, b".extra/os-release", os_release)
        + entry(0, 0, b"TRAILER!!!", digits="X")
    )


def _padded(content: bytes) -> bytes:
    return content + bytes(-len(content) % 4)
