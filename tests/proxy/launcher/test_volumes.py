import os
from pathlib import PurePosixPath

import pytest

from tollhouse.proxy.config.loads import LoadError, Volume
from tollhouse.proxy.launcher.runtimes.volumes import app_directory, make_volume


@pytest.fixture
def directory(tmp_path):
    return app_directory(tmp_path, "browser")


def make(directory, source):
    return make_volume(directory, Volume(PurePosixPath(source), "/data", False))


def test_a_volume_is_made_for_any_user_behind_a_private_parent(directory):
    assert make(directory, "data/cache") == directory / "data" / "cache"
    assert (directory / "data" / "cache").stat().st_mode & 0o777 == 0o777
    assert directory.parent.stat().st_mode & 0o777 == 0o700


def test_an_absolute_path_must_be_inside_the_directory(directory):
    assert make(directory, directory / "data") == directory / "data"
    for outside in (directory.parent, f"{directory}-other/data", directory.parent.parent):
        with pytest.raises(LoadError, match="outside the app's own directory"):
            make(directory, outside)


@pytest.mark.parametrize("source", ["data/link", "data/link/below", "data/dangling/below"])
def test_no_link_is_followed(directory, tmp_path, source):
    (tmp_path / "elsewhere").mkdir()
    data = make(directory, "data")
    (data / "link").symlink_to(tmp_path / "elsewhere")
    (data / "dangling").symlink_to(tmp_path / "elsewhere" / "absent")
    with pytest.raises(LoadError, match="symbolic link"):
        make(directory, source)
    assert not any((tmp_path / "elsewhere").iterdir())


def test_a_file_may_be_mounted_but_not_a_pipe(directory):
    data = make(directory, "data")
    (data / "file").touch()
    os.mkfifo(data / "pipe")
    assert make(directory, "data/file") == data / "file"
    with pytest.raises(LoadError, match="neither a folder nor a file"):
        make(directory, "data/pipe")
