"""Keeps an app's volumes inside its own directory."""

import stat
from pathlib import Path

from tollhouse.manifest.errors import quoted
from tollhouse.proxy.config.loads import LoadError, Volume


def app_directory(state_dir: str, name: str) -> Path:
    return Path(state_dir).resolve() / "apps" / name


def volume_path(directory: Path, volume: Volume) -> Path:
    """Where the volume is. Raises LoadError if that is outside `directory`, or behind a link."""
    path = directory / volume.source
    if not path.is_relative_to(directory):
        raise _refusal(volume, f"is outside the app's own directory, {directory}")
    # The app can plant links in its volumes, so none is followed, wherever it leads today.
    for step in _steps(directory, path):
        try:
            mode = step.lstat().st_mode
        except FileNotFoundError:
            break
        except OSError as error:
            raise _refusal(volume, f"cannot be used: {error.strerror}") from error
        if stat.S_ISLNK(mode):
            raise _refusal(volume, "goes through a symbolic link")
        if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            raise _refusal(volume, "is neither a folder nor a file")
    return path


def make_volume(directory: Path, volume: Volume) -> Path:
    """Call it only while no container of the app runs, or one could plant a link afterwards."""
    path = volume_path(directory, volume)
    try:
        directory.parent.mkdir(mode=0o700, exist_ok=True)
        for step in _steps(directory, path):
            if not step.exists():
                step.mkdir()
                step.chmod(0o777)  # the image may run as any user; the parent keeps others out
    except OSError as error:
        raise _refusal(volume, f"cannot be made: {error.strerror}") from error
    return path


def _steps(directory: Path, path: Path) -> list[Path]:
    return [step for step in (*reversed(path.parents), path) if step.is_relative_to(directory)]


def _refusal(volume: Volume, why: str) -> LoadError:
    return LoadError(f"`volumes`: {quoted(str(volume.source))} {why}")
