"""A VM under QEMU's software emulation, with a software TPM and a closed network."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.manager import eventually

FIRMWARE = Path("/usr/share/OVMF")
OUTSIDE = "10.0.2.100"  # where the guest finds the servers that are forwarded to it
BOOT_SECONDS = 600


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def empty_disk(path, size=1 << 30):
    with path.open("wb") as file:
        file.truncate(size)
    return path


class Machine:
    """What outlasts a boot: the TPM's seeds and the state disk."""

    def __init__(self, folder, forwards):
        """`forwards` maps ports of OUTSIDE to ports on loopback. The guest reaches nothing else."""
        self._folder, self._forwards, self._boots = folder, forwards, 0
        self.state = empty_disk(folder / "state.raw")

    @contextmanager
    def boot(self, disk, *more):
        """`more` goes to QEMU. Leaving the block cuts the power."""
        self._boots += 1
        folder, port = self._folder, free_port()
        console, tpm, monitor = (
            folder / f"{n}-{self._boots}" for n in ("console", "tpm", "monitor")
        )
        console.touch()
        variables = shutil.copy(FIRMWARE / "OVMF_VARS_4M.fd", folder)
        network = f"user,id=net,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:443" + "".join(
            f",guestfwd=tcp:{OUTSIDE}:{inside}-cmd:busybox nc 127.0.0.1 {outside}"
            for inside, outside in self._forwards.items()
        )
        swtpm = ("swtpm", "socket", "--tpm2", "--tpmstate", f"dir={folder}")
        qemu = (
            *("qemu-system-x86_64", "-accel", "tcg", "-machine", "q35", "-m", "2048"),
            *("-nodefaults", "-display", "none", "-no-reboot", "-serial", f"file:{console}"),
            *("-monitor", f"unix:{monitor},server,nowait", "-device", "virtio-rng-pci"),
            *("-drive", f"if=pflash,format=raw,readonly=on,file={FIRMWARE}/OVMF_CODE_4M.fd"),
            *("-drive", f"if=pflash,format=raw,file={variables}"),
            *("-drive", f"if=none,id=boot,format=raw,readonly=on,file={disk}"),
            *("-device", "virtio-blk-pci,drive=boot,bootindex=0"),
            *("-drive", f"if=virtio,format=raw,file={self.state}"),
            # A card's option ROM would be measured as a driver, which the policy refuses.
            *("-netdev", network, "-device", "virtio-net-pci,netdev=net,romfile="),
            *("-chardev", f"socket,id=tpm,path={tpm}", "-tpmdev", "emulator,id=tpm,chardev=tpm"),
            *("-device", "tpm-tis,tpmdev=tpm", *more),
        )
        with running(*swtpm, "--ctrl", f"type=unixio,path={tpm}"):
            eventually(tpm.exists, 10)
            with running(*qemu) as process:
                guest = Guest(process, console, monitor, port)
                try:
                    yield guest
                except BaseException:
                    print(guest.console[-6000:])
                    raise


class Guest:
    def __init__(self, process, console, monitor, port):
        self._process, self._console, self._monitor, self.port = process, console, monitor, port

    @property
    def console(self):
        return self._console.read_text(errors="replace")

    def await_line(self, pattern):
        def found():
            ended = self._process.poll() is not None
            match = re.search(pattern, self.console)
            assert match or not ended, f"the guest stopped before it wrote {pattern!r}"
            return match

        return eventually(found, BOOT_SECONDS)

    def await_end(self):
        self._process.wait(BOOT_SECONDS)
        return self.console

    def press_power_button(self):
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.connect(str(self._monitor))
            monitor.sendall(b"system_powerdown\n")
            return self.await_end()
