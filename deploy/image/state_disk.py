"""Runs in the guest at each boot: opens the state disk, and mounts it under /var/lib.

The host can write anything to the disk, so the disk chooses nothing. It has no LUKS header, which
could name a null cipher, and no sealed key, since anyone can seal a key of their own to our
measurements. The cipher is fixed here, and the TPM derives the key.
"""

import hashlib
import hmac
import os
import secrets
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Drivers; boot programs; the initrd and options; the UKI's sections; what the stub took in besides.
# Not firmware or its settings (0, 1, 7), which a cloud changes at will.
PCRS = (2, 4, 9, 11, 12, 13)
FOLDERS = ("tollhouse", "docker", "containerd")

MAGIC = b"tollhouse-state\n"
VERSION = 1
HEADER = struct.Struct("<16sI?32s32s")  # magic, version, sealed, salt, proof of the key
HEADER_BYTES = 1 << 20
SECTOR, BLOCK = 512, 4096
CIPHER = "capi:authenc(hmac(sha256),xts(aes))-random"
KEY_BYTES, TAG_BYTES = 64 + 32, 16 + 32  # XTS and HMAC keys; a random IV and an HMAC for each block
START_AFRESH = "To start afresh, attach an empty disk in its place, or zero its first MiB."


class StateError(Exception):
    """The guest must not start. The message goes to the console."""


class Keys(NamedTuple):
    disk: bytes
    proof: bytes


class Opening(NamedTuple):
    key: bytes
    new_header: bytes | None  # None: the disk holds our state, and is not to be formatted


def run(*command: str | Path, given: bytes = b"") -> bytes:
    done = subprocess.run(command, input=given, capture_output=True)
    if done.returncode:
        raise StateError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def tpm_secret(salt: bytes) -> bytes:
    """An HMAC under a key that this TPM lets only this boot's measurements use.

    A primary key derives from the TPM's seed and its own template, which includes its policy. So
    another boot gets another key, or else this one without the right to use it.
    """
    selection = "sha256:" + ",".join(map(str, PCRS))
    with tempfile.TemporaryDirectory() as folder:
        values, policy, key, text = (Path(folder, n) for n in ("values", "policy", "key", "text"))
        run("tpm2_pcrread", selection, "-o", values)
        read = values.read_bytes()
        # Any program could meet a policy over a bank that is switched off, or left unused.
        if len(read) != 32 * len(PCRS) or not any(read[32 * PCRS.index(4) :][:32]):
            raise StateError("the TPM's SHA-256 bank holds no measurement of this boot")
        run("tpm2_createpolicy", "--policy-pcr", "-l", selection, "-f", values, "-L", policy)
        attributes = "fixedtpm|fixedparent|sensitivedataorigin|adminwithpolicy|noda|sign"
        run(
            "tpm2_createprimary", "-C", "o", "-G", "hmac", "-a", attributes, "-L", policy, "-c", key
        )
        text.write_bytes(salt)  # from a pipe, the tool would need the key to take a password
        return run("tpm2_hmac", "-c", key, "-p", f"pcr:{selection}", "-g", "sha256", text)


def keys_from(secret: bytes) -> Keys:
    stream = hashlib.shake_256(MAGIC + secret).digest(KEY_BYTES + 32)
    return Keys(stream[:KEY_BYTES], stream[KEY_BYTES:])


def plan_opening(head: bytes, *, sealed: bool) -> Opening:
    """What to do with a disk that begins with `head`, which is ours or blank."""
    if head.startswith(MAGIC):
        _, version, was_sealed, salt, proof = HEADER.unpack_from(head)
        if version != VERSION:
            raise StateError(f"the state disk has format {version}, and this image reads {VERSION}")
        if was_sealed:
            keys = keys_from(tpm_secret(salt)) if sealed else None
            if keys and hmac.compare_digest(keys.proof, proof):
                return Opening(keys.disk, None)
            raise StateError(
                "the state disk does not unseal: another image, command line or TPM made it. "
                f"It is unchanged. {START_AFRESH}"
            )
    # Never the disk's own salt, which would make the blocks of an earlier state valid in this one.
    salt = secrets.token_bytes(32)
    keys = keys_from(tpm_secret(salt) if sealed else secrets.token_bytes(32))
    return Opening(keys.disk, HEADER.pack(MAGIC, VERSION, sealed, salt, keys.proof))


def read_head(disk: Path) -> bytes:
    with disk.open("rb") as file:
        return file.read(HEADER_BYTES)


def choose_disk(disks: Iterable[Path]) -> Path | None:
    heads = {disk: head for disk in disks if len(head := read_head(disk)) == HEADER_BYTES}
    ours = [disk for disk, head in heads.items() if head.startswith(MAGIC)]
    found = ours or [disk for disk, head in heads.items() if head == bytes(HEADER_BYTES)]
    if len(found) > 1:
        names = " and ".join(map(str, found))
        raise StateError(f"{names} could each be the state disk. Attach only one.")
    return found[0] if found else None


def attached_disks() -> list[Path]:
    return sorted(Path("/dev", link.parent.name) for link in Path("/sys/block").glob("*/device"))


def await_disk() -> Path:
    if not (disk := choose_disk(attached_disks())):
        print("state disk: waiting for one that is ours, or whose first MiB is all zeros")
    while not disk:
        time.sleep(1)
        disk = choose_disk(attached_disks())
    return disk


def write(device: Path, offset: int, content: bytes) -> None:
    with device.open("r+b") as file:
        file.seek(offset)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def map_device(name: str, sectors: int, target: str) -> Path:
    run("dmsetup", "create", name, given=f"0 {sectors} {target}".encode())
    return Path("/dev/mapper", name)


def map_disk(disk: Path, key: bytes, *, journal: bool) -> tuple[Path, int]:
    """dm-integrity only stores the tags. dm-crypt checks them, with each block's position."""
    mode = "J" if journal else "D"
    tags = f"integrity {disk} {HEADER_BYTES // SECTOR} {TAG_BYTES} {mode} 1 block_size:{BLOCK}"
    map_device("state-tags", BLOCK // SECTOR, tags)  # to learn how much room the tags leave
    sectors = int(run("dmsetup", "status", "state-tags").split()[4])
    run("dmsetup", "remove", "--retry", "state-tags")
    tagged = map_device("state-tags", sectors, tags)
    options = f"2 integrity:{TAG_BYTES}:aead sector_size:{BLOCK}"
    crypt = f"crypt {CIPHER} {key.hex()} 0 {tagged} 0 {options}"
    return map_device("state", sectors, crypt), sectors * SECTOR


def make_file_system(device: Path, size: int) -> None:
    """A block that was never written fails its check, but writing them all could take an hour.

    ext4 reads only what it wrote. mkfs also reads both ends, and around each spare superblock.
    """
    for offset in (0, size - HEADER_BYTES):
        write(device, offset, bytes(HEADER_BYTES))
    layout = ["-b", str(BLOCK), "-O", "sparse_super2", "-E", "num_backup_sb=0,nodiscard"]
    run("mkfs.ext4", "-q", "-F", "-m", "0", "-J", "size=32", *layout, device)


def open_state(*, sealed: bool) -> None:
    disk = await_disk()
    key, new_header = plan_opening(read_head(disk), sealed=sealed)
    if new_header:
        write(disk, HEADER_BYTES, bytes(BLOCK))  # so that dm-integrity lays the disk out anew
    device, size = map_disk(disk, key, journal=sealed)
    if new_header:
        make_file_system(device, size)
        write(disk, 0, new_header)  # last, so that an interrupted format is simply repeated
    root = Path("/var/state")
    options = "noatime,errors=panic,inode_readahead_blks=0"  # it would meet unwritten blocks
    run("mount", "--mkdir", "-t", "ext4", "-o", options, device, root)
    for name in FOLDERS:
        (root / name).mkdir(mode=0o700, exist_ok=True)
        run("mount", "--mkdir", "--bind", root / name, Path("/var/lib", name))
    kind = "sealed to this image" if sealed else "that lasts until the next boot"
    print(f"state disk: {'formatted' if new_header else 'opened'} {disk}, with a key {kind}")


if __name__ == "__main__":
    try:
        open_state(sealed={"sealed": True, "ephemeral": False}[sys.argv[1]])
    except (StateError, OSError) as error:
        sys.exit(f"state disk: {error}")
