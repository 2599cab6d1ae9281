"""Has mkosi build the disk.

mkosi and every tool that it runs come from the image's own Debian release, so the result does not
depend on the machine that builds it.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from deploy.image.errors import BuildError

RELEASE, PYTHON, GLIBC_MINOR = "trixie", "3.13", 41
HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Mirrors(NamedTuple):
    main: str
    security: str

    def sources(self) -> str:
        return (
            f"deb [signed-by={KEYRING}] {self.main} {RELEASE} main\n"
            f"deb [signed-by={KEYRING}] {self.security} {RELEASE}-security main\n"
        )


def run(*command: str | Path, capture: bool = False, **environment: str) -> str:
    """Output that is not captured is progress, so it goes to stderr."""
    done = subprocess.run(
        command,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if capture else sys.stderr,
        text=True,
    )
    if done.returncode:
        raise BuildError(f"this failed: {shlex.join(map(str, command))}")
    return done.stdout or ""


def machine_mirror(label: str, option: str) -> str:
    query = ("apt-get", "indextargets", "--format", "$(REPO_URI)", f"Label: {label}")
    for url in run(*query, capture=True).split():
        if url.startswith(("http://", "https://")):  # the build's sandbox sees no local list
            return url
    raise BuildError(f"apt has no URL for {label}: run `apt-get update`, or give {option}")


def build_disk(
    files: Mapping[str, bytes], mirrors: Mirrors, work: Path, cache: Path, output: Path
) -> None:
    """Writes tollhouse.raw, tollhouse.efi and packages.txt."""
    os.umask(0o022)
    tools = _tools(mirrors, cache)
    recipe = work / "recipe"
    _stage(recipe, files, mirrors)
    _gather_wheels(recipe / "wheels", tools, work)

    # Only mkosi itself: the tree's other Python packages are for its own interpreter.
    (work / "path").mkdir()
    (work / "path/mkosi").symlink_to(tools / "usr/lib/python3/dist-packages/mkosi")
    made = work / "made"
    run(
        *(sys.executable, "-B", "-m", "mkosi", f"--directory={recipe}", f"--release={RELEASE}"),
        *(f"--tools-tree={tools}", f"--workspace-dir={work}", f"--output-dir={made}"),
        *("--incremental=yes", f"--cache-dir={cache}/root"),
        *(f"--package-cache-dir={cache}/packages", "build"),
        PYTHONPATH=str(work / "path"),
    )
    output.mkdir(parents=True, exist_ok=True)
    for name in ("tollhouse.raw", "tollhouse.efi"):
        shutil.move(made / name, output / name)
    (output / "packages.txt").write_text(_versions(made, tools, cache))


def _tools(mirrors: Mirrors, cache: Path) -> Path:
    tools, partial = cache / "tools", cache / "tools.partial"
    if not tools.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        run(
            *("mmdebstrap", "--quiet", "--variant=apt", "--include=mkosi,python3-pip-whl"),
            "--dpkgopt=force-unsafe-io",
            '--aptopt=Acquire::Check-Valid-Until "false"',  # as mkosi has it, for snapshots
            *(RELEASE, str(partial), *mirrors.sources().splitlines()),
        )
        partial.rename(tools)
    return tools


def _stage(recipe: Path, files: Mapping[str, bytes], mirrors: Mirrors) -> None:
    """Writes each file anew, so that the checkout's modes do not reach the image."""
    source = HERE / "mkosi"
    in_image = {
        "/etc/systemd/system/tollhouse.service": (HERE.parent / "tollhouse.service").read_bytes(),
        "/usr/libexec/state_disk.py": (HERE / "state_disk.py").read_bytes(),
        **files,
    }
    staged = {
        **{str(p.relative_to(source)): p.read_bytes() for p in source.rglob("*") if p.is_file()},
        **{f"mkosi.extra{name}": content for name, content in in_image.items()},
        "mkosi.sandbox/etc/apt/sources.list": mirrors.sources().encode(),
        "mkosi.sandbox/etc/apt/sources.list.d/mkosi.sources": b"",  # or mkosi adds its own
    }
    for name, content in staged.items():
        path = recipe / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o755 if path.suffix == ".chroot" else 0o644)


def _gather_wheels(wheels: Path, tools: Path, work: Path) -> None:
    """With this machine's pip, and so its settings. The image's build has no network."""
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    for lock, folder in ("requirements.txt", wheels), ("requirements-build.txt", wheels / "build"):
        (work / lock).write_text(pins_for_image((PROJECT / lock).read_text()))
        run(
            *(sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"),
            *("--require-hashes", "--no-deps", "--only-binary", ":all:"),
            *("--python-version", PYTHON, *(f"--platform={tag}_x86_64" for tag in tags)),
            *("-r", work / lock, "--dest", folder),
        )
    build = (sys.executable, "-m", "build", "-qq", "--no-isolation", "--sdist")
    run(*build, "--outdir", wheels, PROJECT)
    for wheel in tools.glob("usr/share/python-wheels/pip-*.whl"):
        shutil.copy(wheel, wheels)


def pins_for_image(lock: str) -> str:
    """Settles the lock's markers, which pip would judge by this machine's Python."""
    image = {"python_version": PYTHON, "python_full_version": f"{PYTHON}.0"}
    pins = []
    for entry in lock.replace("\\\n", "").splitlines():
        line, option, hashes = entry.strip().partition(" --hash")
        if option and ((marker := Requirement(line).marker) is None or marker.evaluate(image)):
            pins.append(f"{line.partition(';')[0]}{option}{hashes}\n")
    return "".join(pins)


def _versions(made: Path, tools: Path, cache: Path) -> str:
    manifest = json.loads((made / "tollhouse.manifest").read_text())
    image = [f"debian {p['name']} {p['version']}\n" for p in manifest["packages"]]
    frozen = (made / "python.txt").read_text().replace("==", " ")
    python = [f"python {line}" for line in frozen.splitlines(keepends=True)]
    [overlay] = cache.glob("root/*.build.cache")  # where mkosi installed the compiler
    building = _installed("build", overlay), (made / "build.txt").read_text()
    return "".join([*sorted(image), *python, *building, _installed("tool", tools)])


def _installed(kind: str, root: Path) -> str:
    query = ("dpkg-query", f"--admindir={root}/var/lib/dpkg", "--show", "--showformat")
    return run(*query, kind + " ${Package} ${Version}\n", capture=True)
