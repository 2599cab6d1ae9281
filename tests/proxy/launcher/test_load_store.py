import shutil

import pytest
from msgspec.structs import replace

from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.launcher.load_store import LoadStore, Record, fingerprint

ENTRY = Load("browser", "registry.example/browser@sha256:" + "a" * 64, 8000)
EDITED = replace(ENTRY, port=8001)
BY_API = replace(ENTRY, port=8002)
SEEN = fingerprint(ENTRY)


@pytest.mark.parametrize(
    ("record", "entries", "expected"),
    [
        (Record(entry=SEEN), [ENTRY], [ENTRY]),
        (Record(entry=SEEN), [], []),
        (Record(BY_API), [], [BY_API]),
        (Record(BY_API), [ENTRY], [ENTRY]),
        (Record(BY_API, entry=SEEN), [ENTRY], [BY_API]),
        (Record(BY_API, entry=SEEN), [EDITED], [EDITED]),
        (Record(BY_API, entry=SEEN), [], [BY_API]),
        (Record(unloaded=True, entry=SEEN), [ENTRY], []),
        (Record(unloaded=True, entry=SEEN), [EDITED], [EDITED]),
    ],
)
async def test_the_later_of_the_api_and_the_config_wins(tmp_path, record, entries, expected):
    await LoadStore(tmp_path).replace("browser", record)
    assert LoadStore(tmp_path).reconcile(entries) == expected


async def test_an_entry_that_is_taken_out_and_put_back_wins(tmp_path):
    store = LoadStore(tmp_path)
    await store.replace("browser", Record(BY_API, entry=SEEN))
    store.reconcile([])
    assert store.reconcile([ENTRY]) == [ENTRY]


async def test_only_its_owner_can_read_the_file(tmp_path):
    await LoadStore(tmp_path).save()
    assert (tmp_path / "apps.json").stat().st_mode & 0o777 == 0o600


async def test_a_change_that_cannot_be_written_does_not_take_effect(tmp_path):
    store = LoadStore(tmp_path)
    await store.replace("browser", Record(ENTRY))
    (tmp_path / "apps.new").mkdir()
    with pytest.raises(LoadError, match="cannot write"):
        await store.replace("browser", Record(BY_API))
    assert store.reconcile([]) == LoadStore(tmp_path).reconcile([]) == [ENTRY]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b'{"version": 2, "apps": 7}', "format version 2"), (b'{"version": 1, "ap', "is damaged")],
)
def test_a_file_that_cannot_be_read_is_refused_and_kept(tmp_path, content, complaint):
    (tmp_path / "apps.json").write_bytes(content)
    with pytest.raises(LoadError, match=complaint):
        LoadStore(tmp_path)
    assert (tmp_path / "apps.json").read_bytes() == content


async def test_a_copy_of_the_state_is_another_manager(tmp_path):
    store = LoadStore(tmp_path / "state")
    await store.save()
    shutil.copytree(tmp_path / "state", tmp_path / "copy")
    assert LoadStore(tmp_path / "state").manager_id == store.manager_id
    assert LoadStore(tmp_path / "copy").manager_id != store.manager_id
