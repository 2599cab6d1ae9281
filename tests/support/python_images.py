"""An image's files for a Python service, copied from this interpreter: an engine has no index."""

import io
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

PYTHON = Path(sys.executable).resolve()
PACKAGES = sysconfig.get_path("purelib")

_LISTING = """
import sys
for name, module in list(sys.modules.items()):
    if "." not in name and (spec := module.__spec__):
        file = getattr(module, "__file__", None)
        for path in filter(None, [file, spec.cached, *(spec.submodule_search_locations or ())]):
            print(path)
"""


def root_file_system(folder, warm_up):
    """`folder` as /app, with the interpreter and each package that the code `warm_up` imports."""
    listed = subprocess.check_output([sys.executable, "-Bc", warm_up + _LISTING], cwd=folder)
    paths = {PYTHON, *map(Path, listed.decode().splitlines())}
    files = {file for path in paths for file in (path, *path.rglob("*")) if file.is_file()}
    linked = subprocess.run(
        ["ldd", PYTHON, *(file for file in files if file.suffix == ".so")], capture_output=True
    )
    files |= set(map(Path, re.findall(r"(/\S+) \(0x", linked.stdout.decode())))
    files |= set(Path(PACKAGES).glob("*.dist-info/entry_points.txt"))
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        tar.add(folder, "app")
        for file in sorted({os.path.normpath(file) for file in files}):
            if ".opt-" not in file:
                tar.add(file)
    return archive.getvalue()
